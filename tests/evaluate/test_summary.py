from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from mixdet import Detector
from mixdet.errors import InputError
from mixdet.evaluate.summary import Evaluation, score_detector, summarise
from mixdet.evaluate.table import DetectionTable
from mixdet.features.settings import FeatureSettings
from mixdet.io.images import read_image
from mixdet.modeling.mixture import Mixture

BOX = [10, 5, 30, 20]


def create_table(*rows, box=BOX):
    images, labels = zip(*rows, strict=True)
    return DetectionTable.from_columns(images, labels, np.zeros(len(rows)), [box] * len(rows))


@pytest.fixture
def dataset(make_record):
    return [
        make_record("a", [BOX, BOX], labels=["Car", "car"]),
        make_record("empty"),
        make_record("b", [BOX], labels=["car"], split="train"),
    ]


def test_summarise_counts_unscored_rows(dataset):
    table = create_table(("empty", "car"), ("a", "car"), ("a", "bus"), ("b", "car"), ("c", "car"))
    summary = summarise(dataset, table, skip_unknown=True)
    assert summary.ap_all_points == {"Car": 0, "car": 0.5}
    assert summary.mean_ap_all_points == 0.25
    assert summary.detections == {"Car": 0, "car": 2}
    assert summary.unscored_by_class == {"bus": 1}
    assert summary.unscored_by_split == {"train": 1, "unknown": 1}


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.9, 0.4], True),
        ([0.9, 0.002], False),
        ([1.5, 0.002], True),
        ([0.2, -0.5], True),
        ([0.2, -1.01], False),
    ],
)
def test_summarise_truncation_depends_on_lowest_score(dataset, scores, expected):
    table = DetectionTable.from_columns(["a", "empty"], ["car", "car"], scores, [BOX, BOX])
    assert summarise(dataset, table).appears_truncated == expected


def test_summarise_defaults_to_all_without_test_split(dataset):
    summary = summarise(dataset[2:], create_table(("b.jpg", "car")))
    assert (summary.split, summary.ap_11_point) == ("all", {"car": 1})


@pytest.mark.parametrize(
    ("row", "split", "message"),
    [
        (("c", "car"), None, "c: not in the dataset"),
        (("b", "car"), None, "all detections are in train images"),
        (("a", "CAR"), None, r"no detected class \(CAR\)"),
        (("a", "car"), "val", "no images in split val; choose from test, train, all"),
    ],
)
def test_summarise_rejects_unrelated_detections(dataset, row, split, message):
    with pytest.raises(InputError, match=message):
        summarise(dataset, create_table(row), split)


@pytest.mark.parametrize(("iou", "expected_ap"), [(0.3, 1), (0.5, 4 / 9), (0.75, 1 / 9)])
def test_summarise_iou_changes_neither_map50_nor_coco_ap(make_record, iou, expected_ap):
    records = [make_record(name, [[0, 0, 10, 10]]) for name in "abc"]
    boxes = [[0, 0, 10, height] for height in (4, 6, 10)]  # The IoU is a tenth of the height.
    table = DetectionTable.from_columns(list("abc"), ["cat"] * 3, [3, 2, 1], boxes)
    summary = summarise(records, table, iou=iou, min_map50=0.4)
    assert (summary.iou, summary.mean_ap_all_points) == (iou, pytest.approx(expected_ap))
    assert summary.precision == summary.recall == {"cat": pytest.approx(expected_ap**0.5)}
    assert (summary.map50, summary.passed) == (pytest.approx(4 / 9), True)
    assert summary.ap_coco == summarise(records, table).ap_coco


def test_summarise_passes_perfect_detections_despite_rounding(make_record):
    for count in range(1, 30):
        records = [make_record(str(i), [BOX]) for i in range(count)]
        table = create_table(*((record.name, "cat") for record in records))
        assert summarise(records, table, min_map50=1).passed


def test_summary_counts_false_positives_in_negative_images(make_record):
    records = [
        make_record("object", [BOX]),
        make_record("difficult", [BOX], difficult=[True]),
        make_record("unread", ignore_regions=[BOX]),
        *map(make_record, ["flagged", "below threshold", "clean", "also clean"]),
    ]
    images = ["object", "difficult", "unread", "below threshold", *["flagged"] * 3]
    labels, scores = [*["cat"] * 6, "dog"], [0.9, 0.9, 0.9, 0.5, 0.9, 0.6, 0.3]
    table = DetectionTable.from_columns(images, labels, scores, [BOX] * 7)
    summary = Evaluation("test", records, table, {"cat": 0.5, "dog": 0.2}).summary
    assert (summary.negative_images, summary.flagged_negative_images) == (4, 1)
    assert summary.negative_false_positives == {"cat": 2, "dog": 1}
    assert summary.false_positives_per_negative_image == 3 / 4


@pytest.mark.parametrize(
    "options",
    [{}, {"agnostic_nms": True}, {"max_detections": 2}, {"nms_iou": 0}, {"threshold": {"dog": 9}}],
)
def test_score_detector_counts_what_detect_reports(tmp_path, make_record, noise, options):
    Image.fromarray(noise(100, 100, 0)).save(path := tmp_path / "a.png")
    weights = np.random.default_rng(0).normal(0, 0.05, (2, 6, 6, 32)).astype(np.float32)
    mixtures = [
        Mixture(label, (filter_weights,), np.array([0.5]), False, -1.0, 0.0, {})
        for label, filter_weights in zip(["cat", "dog"], weights, strict=True)
    ]
    detector = Detector(mixtures, FeatureSettings(levels_per_octave=1))
    records = [make_record("cat", [BOX], path=path), make_record("negative", path=path)]
    default = Counter(detector.detect(path).labels)
    summary = score_detector(detector, records, cores=1, **options)
    keywords = {name.removeprefix("nms_"): value for name, value in options.items()}
    assert summary.negative_false_positives == Counter(detector.detect(path, **keywords).labels)
    assert (summary.negative_false_positives == default) == (not options)
    assert default == Counter(detector.detect(path).labels)
    assert default.keys() == {"cat", "dog"}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_summarise_applies_exif_orientation_to_labels(tmp_path, make_record, orientation):
    image, exif = Image.new("L", (100, 60)), Image.Exif()
    image.paste(255, BOX)
    exif[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.jpg", exif=exif)
    rows, columns = np.nonzero(read_image(tmp_path / "a.jpg")[..., 0] > 128)
    oriented_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]

    record = replace(
        make_record("a", [BOX], path=tmp_path / "a.jpg"), height=60, exif_applied=False
    )
    assert summarise([record], create_table(("a", "cat"), box=oriented_box)).ap_11_point == {
        "cat": 1
    }
