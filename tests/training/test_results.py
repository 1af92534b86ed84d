from dataclasses import replace

import numpy as np
import pytest

from mixdet.modeling.mixture import Mixture
from mixdet.training.config import TrainingConfig
from mixdet.training.report import ClassResult, format_notes
from mixdet.training.scanner_plan import ScannerPlan


@pytest.fixture
def result(make_record):
    """Four cats. The first has no positive window, and is below the minimum size."""
    boxes = [(0, 0, 20, 12), (0, 0, 24, 12), (0, 0, 40, 40), (0, 0, 50, 50)]
    plan = ScannerPlan(
        [make_record("a", boxes, split="train")], ["cat"], TrainingConfig("hog", mosaics=0)
    )
    training = {"held_out": {"ap": None}, "converged": False, "members": [-1, 1, 0, 0]}
    filters = np.zeros((8, 8, 32)), np.zeros((4, 8, 32))
    return ClassResult(Mixture("cat", filters, np.zeros(2), True, -1, 0, training), 16, plan)


def test_format_row_reports_boxes_below_min_size(result):
    assert (result.format_row()["min size"], result.format_row()["smaller boxes"]) == ("16", "25%")


def test_get_members_excludes_mosaic_boxes(result):
    plan = replace(result.plan, config=TrainingConfig("hog", mosaics=1))
    assert len(plan.mosaics[0].get_positives("cat"))
    result.mixture.training["members"] += [-1] * len(plan.mosaics[0].get_positives("cat"))
    ((record, box),) = replace(result, plan=plan).get_members(-1)
    assert (record.name, box.tolist()) == ("a", [0, 0, 20, 12])


def test_format_notes_includes_every_warning(result):
    text = "\n".join(format_notes([result], {}))
    assert "Val mAP50" not in text
    assert "has no box in val" in text
    assert "1 of 4 boxes were not used in training" in text
    assert "mining did not converge" in text
