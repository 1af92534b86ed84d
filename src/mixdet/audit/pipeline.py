"""The audit of a dataset: cross-validated detection, then ranking of the findings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mixdet.audit import rule_issues
from mixdet.audit.calibration import calibrate_predictions
from mixdet.audit.findings import AuditResult, Finding
from mixdet.audit.prediction_issues import find_prediction_issues, scale_odds
from mixdet.data.duplicates import DuplicatePair, near_duplicates
from mixdet.data.read import Dataset
from mixdet.data.records import ImageRecord
from mixdet.data.splits import folds
from mixdet.detections import Detections
from mixdet.training.config import TrainingConfig
from mixdet.training.executor import ProgressExecutor
from mixdet.training.fit import detect_cross_validated

FOLD_COUNT = 3

_MIN_SCORE = 0.1
_MAX_EMPTY_IMAGE_ODDS = 10
_NO_DETECTIONS = Detections(np.zeros((0, 4)), np.zeros(0), [])


def audit_dataset(
    dataset: Dataset, config: TrainingConfig, executor: ProgressExecutor
) -> AuditResult:
    """Return the findings for all splits of `dataset`, test included. The models are discarded."""
    records = dataset.original_records
    pairs = near_duplicates(records)
    fold_records = [fold for fold in folds(records, FOLD_COUNT, config.seed, pairs) if fold]
    by_record = dict(detect_cross_validated(fold_records, config, executor))
    predictions = [by_record.get(record, _NO_DETECTIONS) for record in records]
    labels = {label for record in records for label in record.labels}
    unchecked = labels.difference(*(detections.classes for detections in predictions))
    return AuditResult(dataset, rank_findings(records, predictions, pairs), sorted(unchecked))


def rank_findings(
    records: Sequence[ImageRecord],
    predictions: Sequence[Detections],
    pairs: Sequence[DuplicatePair] = (),
) -> list[Finding]:
    """Return the findings for `records`, by decreasing score.

    `predictions` has each image's unthresholded detections, from a model that was not trained on
    it. `pairs` are the near-duplicate images.
    """
    probabilities, profiles = calibrate_predictions(records, predictions)
    high_recall = {label for label, profile in profiles.items() if profile.recall > 0.5}
    corrections = rule_issues.suggest_corrections(records, distinct=high_recall)
    findings = [
        *rule_issues.find_misspelt_classes(records, corrections),
        *rule_issues.find_duplicate_images(records, pairs),
    ]

    def correct_labels(labels: Sequence[str]) -> list[str]:
        return [corrections.get(label, label) for label in labels]

    if corrections:  # Otherwise each misspelt box would also be reported as a wrong class.
        records = [replace(item, labels=tuple(correct_labels(item.labels))) for item in records]
        predictions = [replace(item, labels=correct_labels(item.labels)) for item in predictions]
        probabilities, profiles = calibrate_predictions(records, predictions)
    # If nearly every image has a box, an image without one has probably lost its labels.
    empty_count = sum(not record.labels for record in records)
    empty_odds = min(max(len(records) / (2 * empty_count + 1), 1), _MAX_EMPTY_IMAGE_ODDS)
    for record, detections, estimates in zip(records, predictions, probabilities, strict=True):
        findings += rule_issues.find_repeated_boxes(record)
        issues = find_prediction_issues(record, detections, estimates, profiles)
        if issues and not record.labels:
            issues[0] = replace(issues[0], score=scale_odds(issues[0].score, empty_odds))
        findings += issues
    findings = [finding for finding in findings if finding.score >= _MIN_SCORE]
    return sorted(findings, key=lambda finding: -finding.score)
