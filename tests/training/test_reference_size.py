from dataclasses import replace

import pytest

from mixdet.training.calibration import compute_reference_megapixels
from mixdet.training.config import TrainingConfig
from mixdet.training.scanner_plan import ScannerPlan


@pytest.mark.parametrize(
    ("image_side", "object_side", "expected"),
    [pytest.param(500, 100, 0.25, id="one tile"), pytest.param(4000, 30, 16, id="needs tiles")],
)
def test_compute_reference_megapixels(make_record, image_side, object_side, expected):
    record = make_record("a", [[0, 0, object_side, object_side]], split="train")
    records = [replace(record, width=image_side, height=image_side)] * 10
    plan = ScannerPlan(records, ["cat"], TrainingConfig(features="hog"))
    assert compute_reference_megapixels(plan) == pytest.approx(expected, rel=0.05)
