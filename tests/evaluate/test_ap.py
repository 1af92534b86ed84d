import csv
import math
from xml.etree import ElementTree

import numpy as np
import pytest

from mixdet.errors import InputError
from mixdet.evaluate.ap import MatchStatus, precision_recall
from mixdet.evaluate.devkit import read_results
from mixdet.evaluate.table import DetectionTable
from mixdet.ops.boxes import compute_iou, from_voc

TP, FP, IGNORED = MatchStatus.TRUE_POSITIVE, MatchStatus.FALSE_POSITIVE, MatchStatus.IGNORED
BOX, OTHER_BOX = [0, 0, 10, 10], [50, 50, 60, 60]


def create_table(*boxes, image="a"):
    """Return cat detections in one image, with descending scores."""
    count = len(boxes)
    return DetectionTable.from_columns([image] * count, ["cat"] * count, -np.arange(count), boxes)


def test_precision_recall_matches_devkit(shared, make_record):
    voc, oracle = shared / "data/voc-mini", shared / "oracle/ap"
    records = []
    for name in (voc / "ImageSets/Main/test.txt").read_text().split():
        objects = ElementTree.parse(voc / f"Annotations/{name}.xml").findall("object")
        corners = [
            [float(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")]
            for element in objects
        ]
        labels = [element.findtext("name") for element in objects]
        difficult = [element.findtext("difficult") == "1" for element in objects]
        records.append(
            make_record(name, from_voc(np.array(corners)), labels=labels, difficult=difficult)
        )
    expected = list(csv.DictReader((oracle / "expected.csv").read_text().splitlines()))
    assert len(expected) == 4
    for row in expected:
        label = row["class"]
        table = read_results(oracle / f"comp3_det_test_{label}.txt", label)
        curve = precision_recall(records, table, label)
        assert curve.ap_11_point == pytest.approx(float(row["ap_11_point"]), abs=1e-6)
        assert curve.ap_all_points == pytest.approx(float(row["ap_all_points"]), abs=1e-6)


def test_precision_recall_duplicates_and_difficult_objects(make_record):
    record = make_record("a", [BOX, OTHER_BOX], difficult=[False, True])
    curve = precision_recall([record], create_table(OTHER_BOX, BOX, BOX, OTHER_BOX), "cat")
    assert curve.outcomes.tolist() == [IGNORED, TP, FP, IGNORED]
    assert curve.precision.tolist() == [0, 1, 0.5, 0.5]
    assert curve.recall.tolist() == [0, 1, 1, 1]
    assert curve.object_scores.tolist() == [-1]


def test_precision_recall_matches_highest_iou_only(make_record):
    record = make_record("a", [BOX, [1, 0, 11, 10]])
    curve = precision_recall([record], create_table(BOX, BOX), "cat")
    assert curve.outcomes.tolist() == [TP, FP]
    assert curve.object_boxes[~curve.is_detected].tolist() == [[1, 0, 11, 10]]


def test_precision_recall_iou_of_exactly_half(make_record):
    curve = precision_recall(
        [make_record("a", [BOX])], create_table([0, 0, 4.9, 10], [0, 0, 5, 10]), "cat"
    )
    assert curve.outcomes.tolist() == [FP, TP]


def test_ap_11_point_recall_of_exactly_three_tenths(make_record):
    boxes = [[10 * i, 0, 10 * i + 10, 10] for i in range(10)]
    curve = precision_recall([make_record("a", boxes)], create_table(*boxes[:3]), "cat")
    assert curve.ap_11_point == pytest.approx(4 / 11)
    assert curve.ap_all_points == pytest.approx(0.3)


def test_precision_recall_without_detections_or_objects(make_record):
    missed = precision_recall([make_record("a", [BOX])], create_table(), "cat")
    assert (missed.ap_11_point, missed.ap_all_points) == (0, 0)
    absent = precision_recall([make_record("a")], create_table(BOX), "cat")
    assert math.isnan(absent.ap_11_point)
    assert math.isnan(absent.ap_all_points)


def test_precision_recall_unknown_image(make_record):
    with pytest.raises(InputError, match="'b'"):
        precision_recall([make_record("a")], create_table(BOX, image="b"), "cat")


@pytest.mark.parametrize("seed", range(10))
def test_precision_recall_matches_sequential_reference(seed, make_record):
    rng = np.random.default_rng(seed)

    def sample_boxes(count):
        return rng.integers(0, 5, (count, 4)) + np.array([0, 0, 8, 8])

    records = [
        make_record(str(i), sample_boxes(count), difficult=list(rng.random(count) < 0.3))
        for i, count in enumerate(rng.integers(0, 4, 8))
    ]
    table = DetectionTable.from_columns(
        rng.integers(0, 8, 80).astype(str),
        rng.choice(["cat", "Cat"], 80),
        rng.integers(0, 9, 80),  # many ties
        sample_boxes(80),
    )
    rows = sorted(np.flatnonzero(table.labels == "cat"), key=lambda row: -table.scores[row])
    matched, expected = set(), []
    for row in rows:
        record = records[int(table.images[row])]
        ious = compute_iou(table.boxes[[row]], record.boxes)[0]
        if ious.max(initial=0) < 0.5:
            expected.append(FP)
        elif record.difficult[ious.argmax()]:
            expected.append(IGNORED)
        else:
            target = (record.name, ious.argmax())
            expected.append(FP if target in matched else TP)
            matched.add(target)

    curve = precision_recall(records, table, "cat")
    assert curve.rows.tolist() == rows
    assert curve.outcomes.tolist() == expected
    assert curve.is_detected.sum() == len(matched)
    assert curve.image_indices.tolist() == [int(name) for name in table.images[rows]]
