import math
from pathlib import Path

import numpy as np
import pytest

from mixdet import Detector
from mixdet.data.read import read_dataset
from mixdet.modeling.proposals import MixtureBank
from mixdet.training.class_training import train_class
from mixdet.training.config import TrainingConfig
from mixdet.training.executor import ProgressExecutor
from mixdet.training.feature_cache import build_feature_cache
from mixdet.training.scanner_plan import ScannerPlan


def test_train_class_large_dataset_refit_keeps_score_scale(small_dataset, monkeypatch):
    monkeypatch.setattr(ScannerPlan, "is_large_dataset", True)
    records = [record for record in read_dataset(small_dataset).pictures if record.split != "test"]
    plan = ScannerPlan(records, ["boat"], TrainingConfig("hog"))
    cache = build_feature_cache(plan, Path("work"), ProgressExecutor(1, None))
    train_model, refit_model = train_class(plan, cache, "boat")
    assert refit_model.min_score == train_model.min_score

    def compute_spread(mixture):
        bank = MixtureBank([mixture], plan.features.channels).bank
        pyramids = map(cache.pyramids, plan.get_samples("train"))
        max_scores = [bank.compute_scores(pyramid)[:, 1:].max(axis=(0, 2)) for pyramid in pyramids]
        return np.ptp(np.quantile(np.concatenate(max_scores), [0.95, 0.995]))

    assert compute_spread(refit_model) == pytest.approx(compute_spread(train_model), rel=0.1)

    original, doubled = (
        Detector([mixture], plan.features).detect(records[0].path, -math.inf)[:3]
        for mixture in (refit_model, refit_model.rescale_scores(2, -3))
    )
    assert len(original)
    np.testing.assert_allclose(doubled.boxes, original.boxes, atol=0.1)
    np.testing.assert_allclose(
        doubled.scores + 3, 2 * (original.scores - refit_model.min_score), atol=1e-2
    )
