"""`mixdet label`, with a stub detector so that every box is known."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageOps

from mixdet.cli.main import main
from mixdet.data.read import read_dataset
from mixdet.detections import Detections
from mixdet.detector import Detector
from mixdet.features.settings import FeatureSettings
from mixdet.io.images import read_image
from mixdet.modeling.mixture import Mixture

CLASSES = ["no", "<b> & é", "007"]
CLASS_NAMES = ["untrained", *CLASSES]
BOX = [10, 20, 50, 70]


class BrightPatchDetector:
    """Detects the bright patch of an image, if there is one, once for each class."""

    def __init__(self, detector):
        self._detector = detector

    def __getattr__(self, name):
        return getattr(self._detector, name)

    def fits(self, width, height):
        return True

    def detect(self, image, threshold=None, *, classes=None, **options):
        box = Image.fromarray(image[..., 0] > 128).getbbox()
        labels = (classes or self.labels) if box else []
        return Detections(np.reshape([box] * len(labels), (-1, 4)), np.ones(len(labels)), labels)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    filters, training = (np.zeros((4, 4, 32), np.float32),), {"class_names": CLASS_NAMES}
    mixtures = [Mixture(name, filters, np.zeros(1), False, 0, 0, training) for name in CLASSES]
    detector = BrightPatchDetector(Detector(mixtures, FeatureSettings()))
    monkeypatch.setattr(Detector, "load", lambda model: detector)
    monkeypatch.chdir(tmp_path)
    Path("photos/day 2").mkdir(parents=True)
    empty, image = Image.new("L", (100, 80)), Image.new("L", (100, 80))
    image.paste(255, BOX)
    exif = Image.Exif()
    exif[0x0112] = 2
    image.save("photos/a.png"), image.save("photos/A.bmp"), image.save("photos/day 2/a.jpg")
    ImageOps.mirror(image).save("photos/turned.jpg", exif=exif)
    empty.save("photos/pages.tif", save_all=True, append_images=[image.copy()])


def run_label(*options, output="out"):
    arguments = ["label", "model", "photos", "-o", output, *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def read_files(directory):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


@pytest.mark.parametrize("format", ["yolo", "voc", "coco"])
def test_label_round_trip_after_move(format):
    assert run_label("--format", format).exit_code == 0
    Path("photos").rename("gone")
    dataset = read_dataset(Path("out").rename("moved"))
    assert [problem for problem in dataset.issues if problem.file != dataset.root] == []
    records = {record.name: record for record in dataset.pictures}
    assert list(records) == ["A", "a-2", "day 2_a", "pages_0", "pages_1", "turned"]
    assert records.pop("pages_0").labels == ()
    for record in records.values():
        assert record.labels == tuple(CLASSES)
        np.testing.assert_allclose(record.boxes, [BOX] * 3, atol=1e-3)
        stored = read_image(record.path, apply_exif=False)
        assert list(Image.fromarray(stored[..., 0] > 128).getbbox()) == BOX


def test_label_classes_option_keeps_training_ids():
    run_label("--classes", "007")
    assert Path("out/classes.txt").read_text().splitlines() == CLASS_NAMES
    assert Path("out/labels/train/A.txt").read_text().split()[::5] == ["3"]
    run_label("--classes", "007", "--format", "coco", output="coco")
    document = json.loads(Path("coco/annotations/instances_default.json").read_text())
    assert [category["name"] for category in document["categories"]] == CLASS_NAMES
    assert {annotation["category_id"] for annotation in document["annotations"]} == {4}


@pytest.mark.parametrize("output", ["out", "photos", "photos/more", "photos/a.png"])
def test_label_never_modifies_existing_labels(output):
    run_label()
    Path("photos/labels.csv").write_text("a.png,1,1,30,30,cat")
    before = read_files(".")
    result = run_label("--format", "coco", output=output)
    assert result.exit_code == 1
    assert output in result.stderr
    assert read_files(".") == before


def test_label_output_inside_unlabelled_directory():
    assert run_label(output="photos/out").exit_code == 0
    assert len(read_dataset(Path("photos/out")).pictures) == 6


def test_label_broken_image_does_not_stop_others():
    Path("photos/broken.jpg").write_text("no image")
    result = run_label()
    assert result.exit_code == 1
    assert "broken.jpg" in result.stderr
    assert len(read_dataset(Path("out")).pictures) == 6


def test_label_failure_leaves_no_output():
    assert run_label("--classes", "unicorn").exit_code == 1
    assert not Path("out").exists()


def test_label_sigterm_leaves_no_output(monkeypatch):
    monkeypatch.setattr("shutil.copyfile", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run_label(output="new/out").exit_code == 143
    assert not Path("new").exists()


def test_label_reruns_after_sigkill():
    stale_directory = Path("photos/out/.partial-0123abcd/images")
    stale_directory.mkdir(parents=True)
    Image.new("L", (100, 80)).save(stale_directory / "stale.png")
    assert run_label(output="photos/out").exit_code == 0
    assert len(read_dataset(Path("photos/out")).pictures) == 6
    assert not stale_directory.parent.exists()


def test_label_zip_is_never_overwritten():
    assert run_label("--classes", "unicorn", output="out.zip").exit_code == 1
    assert list(Path().iterdir()) == [Path("photos")]
    assert run_label(output="out.zip").exit_code == 0
    assert len(read_dataset(Path("out.zip")).pictures) == 6
    before = read_files(".")
    assert "out.zip: exists" in run_label("--format", "voc", output="out.zip").stderr
    assert read_files(".") == before


def test_label_passes_postprocessing_options(monkeypatch):
    detect, calls = BrightPatchDetector.detect, []

    def record_call(self, image, **options):
        calls.append(options)
        return detect(self, image, **options)

    monkeypatch.setattr(BrightPatchDetector, "detect", record_call)
    options = "--threshold no=0.2,007=0.7 --iou 0.3 --agnostic-nms --max-detections 4"
    assert run_label(*options.split(), "--classes", "007").exit_code == 0
    expected = {"iou": 0.3, "agnostic_nms": True, "max_detections": 4}
    assert {key: calls[0][key] for key in expected} == expected
    assert calls[0]["threshold"]["007"] == 0.7
