"""`mixdet evaluate`, with a stub detector whose results are known."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.sax.saxutils import escape

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from mixdet.cli.main import main
from mixdet.cli.pipeline import LoadedModel
from mixdet.detections import Detections

LABELS = ["a/b", "../x", "$(id)", "=1+1", "<b>", "Car", "car", "007", "traffic light"]


class BrightPatchDetector:
    """Detects the bright patch of an image once per class, with the score -0.5."""

    class_names = LABELS
    mixtures, inference, agnostic_nms = (), SimpleNamespace(backbone=None), False

    def __init__(self, labels):
        self.labels, self.thresholds = labels, dict.fromkeys(labels, -1) | {"car": 0}

    @classmethod
    def load(cls, model):
        return cls(LABELS)

    def check_options(self, *args, **kwargs):
        pass

    def resolve_thresholds(self, threshold=None, parts=True):
        if not isinstance(threshold, dict):
            threshold = {} if threshold is None else dict.fromkeys(self.labels, threshold)
        return [threshold.get(label, self.thresholds[label]) for label in self.labels]

    def fits(self, width, height):
        return width > 20

    def only(self, classes):
        return BrightPatchDetector(classes)

    def detect(self, image, threshold=None, *, classes=None, **options):
        rows, columns = np.nonzero(image[..., 0] > 128)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        is_above = not isinstance(threshold, float) or threshold <= -0.5
        labels = (classes or self.labels) if is_above else []
        return Detections(np.tile(box, (len(labels), 1)), np.full(len(labels), -0.5), labels)


@pytest.fixture(autouse=True)
def labelled_directory(tmp_path, monkeypatch):
    """Change to a directory in which data/ has three images, each with a patch of every class."""
    monkeypatch.setitem(
        sys.modules, "mixdet.detector", SimpleNamespace(Detector=BrightPatchDetector)
    )
    loaded_model = LoadedModel(BrightPatchDetector(LABELS), digest="")
    monkeypatch.setattr(LoadedModel, "load", lambda model: loaded_model)
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for left, name in [(0, "007"), (20, "=1+1"), (40, "é b")]:
        image = Image.new("RGB", (80, 60))
        image.paste("white", (left, 10, left + 30, 50))
        image.save(f"data/{name}.png")
        box = f"<xmin>{left + 1}</xmin><ymin>11</ymin><xmax>{left + 30}</xmax><ymax>50</ymax>"
        objects = "".join(
            f"<object><name>{escape(label)}</name><bndbox>{box}</bndbox></object>"
            for label in LABELS
        )
        text = f"<annotation><filename>{name}.png</filename>{objects}</annotation>"
        Path(f"data/{name}.xml").write_text(text, encoding="utf-8")


def run_mixdet(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("output", ["out.csv", "new directory/out.JSON"])
def test_evaluate_preserves_names_from_detect(output):
    arguments = ["--threshold=-inf", "--no-parts", "-o", output]
    assert run_mixdet("detect", "model", "data", *arguments).exit_code == 0
    summary = json.loads(run_mixdet("evaluate", "data", output, "--json").stdout)
    assert summary["ap_11_point"] == summary["ap_all_points"] == dict.fromkeys(LABELS, 1)
    lines = run_mixdet("evaluate", "data", output).stdout.splitlines()
    assert [line.split()[0] for line in lines[-10:-8]] == ["$(id)", "../x"]
    assert lines[-1].split() == ["mean", *["1.000"] * 5]


def test_evaluate_empty_detections():
    run_mixdet("detect", "model", "data", "--threshold", "0", "-o", "out.csv")
    assert Path("out.csv").read_text() == "image,label,score,xmin,ymin,xmax,ymax\n"
    assert (
        json.loads(run_mixdet("evaluate", "data", "out.csv", "--json").stdout)["mean_ap_11_point"]
        == 0
    )


def test_evaluate_unknown_images():
    Image.new("RGB", (9, 9), "white").save("other.png")
    run_mixdet("detect", "model", "data", "other.png", "-o", "out.csv")
    failure = run_mixdet("evaluate", "data", "out.csv")
    assert failure.exit_code == 1
    assert "other.png: not in the dataset" in failure.stderr
    skipped = run_mixdet("evaluate", "data", "out.csv", "--skip-unknown")
    assert skipped.exit_code == 0
    assert "Not scored: 9 detections in unknown images" in skipped.stderr


def test_evaluate_broken_annotation():
    run_mixdet("detect", "model", "data/007.png", "-o", "out.csv")
    Path("data/é b.xml").write_text("<annotation>")
    failure = run_mixdet("evaluate", "data", "out.csv")
    assert failure.exit_code == 1
    assert "é b.xml" in failure.stderr
    assert run_mixdet("evaluate", "data", "out.csv", "--skip-broken").exit_code == 0


def test_evaluate_runs_model_without_threshold():
    for _ in range(2):
        result = run_mixdet("evaluate", "data", "model.h5", "--json", "-o", "page.html")
        summary = json.loads(result.stdout)
        assert summary["ap_coco"] == dict.fromkeys(LABELS, 1)
        assert summary["recall"] == summary["precision"] == dict.fromkeys(LABELS, 1) | {"car": 0}
    assert "not test images" in result.stderr


@pytest.mark.parametrize(
    ("minimum", "exit_code", "line"),
    [
        ("0.66", 0, "PASSED: mAP50 0.667 reaches --min-map50 0.66."),
        ("0.667", 1, "FAILED: mAP50 0.666666667 is below --min-map50 0.667."),
        ("0.7", 1, "FAILED: mAP50 0.667 is below --min-map50 0.7."),
    ],
)
def test_evaluate_min_map50_ignores_iou_and_writes_outputs(minimum, exit_code, line):
    rows = [
        f"{name},{label},0.9,{left},10,{left + 20},50\n"  # The IoU is 2/3.
        for left, name in [(0, "007.png"), (40, "é b.png")]
        for label in LABELS
    ]
    Path("out.csv").write_text("image,label,score,xmin,ymin,xmax,ymax\n" + "".join(rows), "utf-8")
    command = ["evaluate", "data", "out.csv", "--iou", "0.75", "--min-map50", minimum]
    result = run_mixdet(*command, "--json", "-o", "page.html")
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (exit_code, line)
    summary = json.loads(result.stdout)
    assert (summary["iou"], summary["mean_ap_all_points"]) == (0.75, 0)
    assert (summary["map50"], summary["passed"]) == (pytest.approx(2 / 3), not exit_code)
    page = Path("page.html").read_text("utf-8")
    for text in (line, "matrix at IoU 0.75", "<th>mAP75</th><th>mAP50</th>"):
        assert text in page


@pytest.mark.parametrize(("threshold", "flagged", "rate"), [("-1", 1, 9), ("0", 0, 0)])
def test_evaluate_reports_images_without_objects(threshold, flagged, rate):
    Path("data/007.xml").write_text("<annotation><filename>007.png</filename></annotation>")
    result = run_mixdet("evaluate", "data", "model", "--threshold", threshold, "-o", "page.html")
    for text in (result.stdout, Path("page.html").read_text("utf-8")):
        assert f"{flagged} of 1 flagged at the score threshold, {rate}.000 false positives" in text


@pytest.mark.parametrize("source", ["model", "out.csv"])
def test_evaluate_thresholds_by_class(source):
    run_mixdet("detect", "model", "data", "-o", "out.csv")
    result = run_mixdet("evaluate", "data", source, "--conf", "-1,=1+1=0", "--json")
    assert json.loads(result.stdout)["recall"] == dict.fromkeys(LABELS, 1) | {"=1+1": 0}


def test_evaluate_notes_truncation_only_when_detected():
    for images, expected in (("data", False), ("data/007.png", True)):
        run_mixdet("detect", "model", images, "-o", "out.csv")
        result = run_mixdet("evaluate", "data", "out.csv", "--json")
        assert json.loads(result.stdout)["appears_truncated"] == expected
        assert ("lower bound" in result.stderr) == ("=-inf" in result.stderr) == expected


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("detect model data -o labels.json", "labels.json"),
        ("detect model data -o labels.csv", "labels.csv"),
        ("detect model data --draw .", "007.boxes.jpg"),
        ("evaluate data model -o index.html", "index.html"),
        ("check data --sheet photo.jpg", "photo.jpg"),
    ],
)
def test_commands_do_not_overwrite_user_files(command, name):
    Path(name).write_text("mine")
    result = run_mixdet(*command.split())
    assert (result.exit_code, Path(name).read_text()) == (1, "mine")
    assert f"{name}: exists" in result.stderr
    Path(name).unlink()
    for _ in range(2):
        assert "exists" not in run_mixdet(*command.split()).stderr
        assert Path(name).exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("detect model data --classes car,bus", "no class 'bus'"),
        ("evaluate data out.csv --iou 0", "iou must be above 0 and at most 1, got 0"),
        ("evaluate data out.csv --min-map50 nan", "min_map50 must be from 0 to 1, got nan"),
        ("evaluate data out.csv --min-map50 50", "min_map50 must be from 0 to 1, got 50"),
        ("evaluate data out.csv --agnostic-nms", "need a model, got a detections file"),
        ("evaluate data big.csv", "big.csv: is unfinished"),
        ("evaluate out.csv data", "give the labels first"),
        ("evaluate data missing.csv", "missing.csv: no such file"),
    ],
)
def test_commands_explain_invalid_arguments(command, message):
    Path("big.csv.partial").touch()
    run_mixdet("detect", "model", "data", "-o", "out.csv")
    result = run_mixdet(*command.split())
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize("output", ["out.csv", "out.json"])
def test_evaluate_does_not_score_later_pages(output):
    first = Image.open("data/007.png").copy()
    first.save("data/007.png", save_all=True, append_images=[first.rotate(180)])
    assert run_mixdet("detect", "model", "data", "-o", output, "--draw", "drawn").exit_code == 0
    assert Path("drawn/007.boxes/1.boxes.jpg").exists()
    assert "007.png (frame 1)" in run_mixdet("evaluate", "data", output).stderr
    summary = json.loads(run_mixdet("evaluate", "data", output, "--json", "--skip-unknown").stdout)
    assert summary["precision"] == dict.fromkeys(LABELS, 1)
