"""COCO's AP against pycocotools, and crowds in every score."""

from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mixdet.data.read import read_dataset
from mixdet.evaluate.ap import MatchStatus, precision_recall
from mixdet.evaluate.summary import summarise
from mixdet.evaluate.table import DetectionTable
from mixdet.ops.boxes import compute_sizes


def compute_reference_aps(records, table):
    labels = sorted({label for record in records for label in record.labels})
    image_ids = {record.name: i for i, record in enumerate(records)}

    def create_annotation(image, label, box, **extra):
        ids = {"image_id": image_ids[image], "category_id": labels.index(label)}
        return (
            ids
            | {"bbox": [*box[:2], *compute_sizes(box)], "area": compute_sizes(box).prod()}
            | extra
        )

    objects = [
        create_annotation(item.name, label, box, iscrowd=int(crowd))
        for item in records
        for label, box, crowd in zip(item.labels, item.boxes, item.crowd, strict=True)
    ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "images": [{"id": i} for i in image_ids.values()],
        "categories": [{"id": i} for i in range(len(labels))],
        "annotations": [item | {"id": i} for i, item in enumerate(objects, start=1)],
    }
    ground_truth.createIndex()
    rows = zip(table.images, table.labels, table.boxes, table.scores, strict=True)
    scorer = COCOeval(
        ground_truth,
        ground_truth.loadRes([create_annotation(*row, score=s) for *row, s in rows]),
        "bbox",
    )
    scorer.params.areaRng, scorer.params.maxDets = scorer.params.areaRng[:1], [100]
    scorer.evaluate()
    scorer.accumulate()
    return dict(zip(labels, scorer.eval["precision"].mean(axis=(0, 1, 3, 4)), strict=True))


def jitter_boxes(rng, records, per_object):
    """Return detections with integer corners and rounded scores, so that ties are common."""
    rows = [
        (item.name, label, np.round(box + rng.normal(0, 0.08, 4) * np.tile(compute_sizes(box), 2)))
        for item in records
        for label, box in zip(item.labels, item.boxes, strict=True)
        for _ in range(rng.integers(per_object))
    ]
    images, labels, boxes = zip(*rows, strict=True)
    table = DetectionTable.from_columns(images, labels, rng.random(len(rows)).round(1), boxes)
    return table[rng.permutation(len(table))]


@pytest.mark.parametrize("seed", range(6))
def test_compute_coco_aps_with_crowds_ties_and_detection_limit(seed, make_record):
    rng, records = np.random.default_rng(seed), []
    for i, count in enumerate([0, 1, 3, 8, 20, 120]):
        corners, crowd = rng.integers(0, 40, (count, 2)), rng.random(count) < 0.1
        sizes = rng.integers(8, 14, (count, 2)) + 15 * crowd[:, None]
        labels = rng.choice(["cat", "dog"], count).tolist()
        record = make_record(str(i), np.hstack([corners, corners + sizes]), labels=labels)
        records.append(replace(record, crowd=crowd, difficult=crowd))
    table = jitter_boxes(rng, records, 6)
    assert summarise(records, table).ap_coco == pytest.approx(compute_reference_aps(records, table))


def test_compute_coco_aps_on_real_labels(shared):
    records = read_dataset(shared / "data/bccd", need_images=False).pictures[:100]
    records = [replace(item, difficult=item.crowd) for item in records]
    table = jitter_boxes(np.random.default_rng(0), records, 3)
    assert summarise(records, table, "all").ap_coco == pytest.approx(
        compute_reference_aps(records, table)
    )


def test_precision_recall_ignores_detections_in_crowd(make_record):
    crowd, single, inside, straddling = (
        [0, 0, 60, 60],
        [0, 0, 50, 50],
        [50, 50, 60, 60],
        [56, 0, 66, 9],
    )
    record = make_record("a", [crowd, single], difficult=[True, False])
    record = replace(record, crowd=record.difficult)
    boxes = [inside, inside, crowd, straddling, inside]
    table = DetectionTable.from_columns(["a"] * 5, ["cat"] * 4 + ["dog"], np.zeros(5), boxes)
    outcomes = precision_recall([record], table, "cat").outcomes
    assert outcomes.tolist() == [
        MatchStatus.IGNORED,
        MatchStatus.IGNORED,
        MatchStatus.TRUE_POSITIVE,
        MatchStatus.FALSE_POSITIVE,
    ]
    assert precision_recall([record], table, "dog").outcomes.tolist() == [
        MatchStatus.FALSE_POSITIVE
    ]
