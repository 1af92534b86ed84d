"""Ranking findings, from synthetic detections."""

from dataclasses import replace

import numpy as np
import pytest

from mixdet.audit.findings import FindingKind
from mixdet.audit.pipeline import rank_findings
from mixdet.audit.rule_issues import suggest_corrections
from mixdet.data.duplicates import DuplicatePair
from mixdet.detections import Detections

LEFT, RIGHT, BELOW = [10, 10, 40, 50], [60, 10, 90, 50], [30, 60, 60, 95]
NO_DETECTIONS = Detections(np.zeros((0, 4)), np.zeros(0), [])


@pytest.fixture
def audit(make_record):
    """Audit 30 images of a cat and a dog, the first of which is labelled as given."""

    def run_audit(boxes, labels, **fields):
        rng = np.random.default_rng(0)
        records = [make_record(str(i), [LEFT, RIGHT], labels=["cat", "dog"]) for i in range(30)]
        records[0] = replace(make_record("0", boxes, labels=labels), **fields)
        predictions = [
            Detections(
                np.array([LEFT, RIGHT, BELOW, BELOW]) + rng.normal(0, 0.5, (4, 4)),
                np.array([0.8, 0.8, 0.1, 0.1]) + rng.uniform(0, 0.1, 4) + (i == 0) / 20,
                ["cat", "dog"] * 2,
                classes=["cat", "dog"],
            )
            for i in range(30)
        ]
        return [item for item in rank_findings(records, predictions) if item.score > 0.25]

    return run_audit


def test_rank_findings_correct_labels(audit):
    assert not audit([LEFT, RIGHT], ["cat", "dog"])


@pytest.mark.parametrize(
    ("boxes", "labels", "kind", "box", "suggested"),
    [
        ([LEFT], ["cat"], FindingKind.MISSING_BOX, RIGHT, None),
        ([LEFT, RIGHT], ["cat", "cat"], FindingKind.WRONG_CLASS, RIGHT, "dog"),
        ([[10, 10, 22, 50], RIGHT], ["cat", "dog"], FindingKind.LOOSE_BOX, [10, 10, 22, 50], None),
        ([[0, 0, 55, 59], RIGHT], ["cat", "dog"], FindingKind.LOOSE_BOX, [0, 0, 55, 59], None),
        (
            [LEFT, RIGHT, [0, 70, 9, 99]],
            ["cat", "dog", "dog"],
            FindingKind.MISPLACED_BOX,
            [0, 70, 9, 99],
            None,
        ),
        (
            [LEFT, RIGHT, [11, 10, 40, 50]],
            ["cat", "dog", "cat"],
            FindingKind.REPEATED_BOX,
            LEFT,
            None,
        ),
        ([LEFT, RIGHT], ["cat", "dogg"], FindingKind.MISSPELT_CLASS, RIGHT, "dog"),
    ],
)
def test_rank_findings_one_per_error(audit, boxes, labels, kind, box, suggested):
    (finding,) = audit(boxes, labels)
    assert (finding.record.name, finding.kind, finding.suggested_label) == ("0", kind, suggested)
    assert finding.box == pytest.approx(box, abs=2)


def test_rank_findings_ignores_difficult_crowd_and_ignore_regions(audit):
    second = np.array([False, True])
    assert not audit([LEFT, RIGHT], ["cat", "cat"], difficult=second)
    assert not audit([LEFT, [50, 0, 100, 100]], ["cat", "dog"], difficult=second, crowd=second)
    assert not audit([LEFT], ["cat"], ignore_regions=np.array([[50.0, 0, 100, 100]]))


def test_rank_findings_ignores_detection_inside_other_object(audit):
    assert not audit([LEFT, [45, 0, 100, 100]], ["cat", "kennel"])


def test_rank_findings_scores_only_empty_image_higher(audit):
    all_missing, (one_missing,) = audit([], []), audit([LEFT], ["cat"])
    assert all_missing[0].score > one_missing.score


def test_rank_findings_without_detections(make_record):
    assert not rank_findings([make_record("a", [LEFT]), make_record("b")], [NO_DETECTIONS] * 2)


@pytest.mark.parametrize(
    ("common", "rare", "is_misspelt"),
    [
        ("kangaroo", "kangarro", True),
        ("bird", "brid", True),
        ("white-pawn", "White Pawn", True),
        ("caf\u00e9", "cafe\u0301", True),
        ("cat", "car", False),
        ("class1", "class2", False),
        ("white-king", "white-pawn", False),
    ],
)
def test_suggest_corrections_by_similarity(make_record, common, rare, is_misspelt):
    records = [make_record("a", [LEFT] * 9, labels=[rare] + [common] * 8)]
    assert suggest_corrections(records, distinct=()) == ({rare: common} if is_misspelt else {})


def test_suggest_corrections_keeps_distinct_class(make_record):
    records = [make_record("a", [LEFT] * 10, labels=["cart", "Car"] + ["car"] * 8)]
    assert suggest_corrections(records, distinct={"cart", "Car"}) == {"Car": "car"}


def test_rank_findings_groups_near_duplicates(make_record):
    splits = {"a": "train", "b": "train", "c": "train", "d": "train", "e": "test", "f": "train"}
    records = [make_record(name, [LEFT], split=split) for name, split in splits.items()]
    pairs = [
        DuplicatePair(*names, 0.9, certain=names != "af") for names in ("ab", "cd", "de", "af")
    ]
    findings = rank_findings(records, [NO_DETECTIONS] * 6, pairs)
    assert {item.kind for item in findings} == {FindingKind.NEAR_DUPLICATE}
    assert [item.other_record.name + item.record.name for item in findings] == ["ce", "ab"]
