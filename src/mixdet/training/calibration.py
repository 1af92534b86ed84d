"""From trained mixtures to a detector: box refinement on train, confidences on val."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mixdet.data.records import ImageRecord, collect_positives, sample_stratified
from mixdet.evaluate.ap import MatchStatus, precision_recall
from mixdet.evaluate.table import DetectionTable
from mixdet.features.projection import select_fitting_records
from mixdet.features.pyramid import build_pyramid
from mixdet.features.tiling import get_native_zoom, get_tile_settings
from mixdet.modeling.inference import generate_candidates, select_detections
from mixdet.modeling.mixture import (
    CANDIDATE_NMS_IOU,
    MIN_WINDOW_FILL,
    NO_HEAD,
    BoxRefiner,
    Mixture,
    Refinement,
    Thresholds,
)
from mixdet.modeling.postprocessing import are_classes_exclusive
from mixdet.modeling.proposals import MixtureBank, Proposals
from mixdet.modeling.refinement import RefinedCandidates, bound_confidences
from mixdet.modeling.refinement_features import EdgeFeatureExtractor
from mixdet.modeling.sliced_inference import SMALL_OBJECT_FACTOR
from mixdet.ops import boxes as geometry
from mixdet.ops.nms import apply_nms, find_unique_objects
from mixdet.training.class_training import ClassModels
from mixdet.training.confidences import WeightPrior, fit_confidences
from mixdet.training.executor import ProgressExecutor
from mixdet.training.feature_cache import FeatureCache
from mixdet.training.refinement import BoxSamples, fit_box_refiner
from mixdet.training.scanner_plan import ScannerPlan
from mixdet.training.thresholds import compute_val_metrics, select_thresholds
from mixdet.utils import seeding

type _CandidatesByImage = Mapping[ImageRecord, RefinedCandidates]

_VAL_SAMPLE_SIZE, _TRAIN_PROPOSALS_PER_IMAGE = 400, 60
# The candidates that are worth refining. Beyond them, precision is close to 0.
_CANDIDATES_PER_IMAGE, _CANDIDATES_PER_OBJECT = 3, 3
_MIN_USEFUL_IOU = 0.45
_STEP_FRACTIONS = (0.0, 0.5, 1.0)
# For scores from 0 at the minimum to 1 on a typical object. No feature may lower a confidence.
CALIBRATION_PRIOR = WeightPrior(
    mean=np.array([4.0, 0.0, 4.0, 1.0, 4.0, 3.0, 3.0, 2.0, -4.0, 4.0, 2.0]),
    model_std=np.array([4.0, 4.0, 4.0, 2.0, 3.0, 3.0, 3.0, 3.0, 6.0, 3.0, 3.0]),
    class_std=np.array([1.5, 1.0, 1.5, 3.0, 1.5, 1.0, 1.0, 1.0, 1.5, 1.5, 1.5]),
    minimum=np.array([0.2, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -np.inf, 0.0, 0.0]),
)


def calibrate_mixtures(
    plan: ScannerPlan,
    cache: FeatureCache,
    classes: Sequence[ClassModels],
    executor: ProgressExecutor,
) -> tuple[list[Mixture], DetectionTable]:
    """Return the refitted mixtures of `classes` with their refinement and threshold, and the
    detections on the val samples by the mixtures that were trained on train alone."""
    mixtures, val = [models.train_model for models in classes], plan.get_samples("val")
    bank = MixtureBank(mixtures, plan.features.channels)
    refiner = _train_refinement(plan, cache, bank, executor)

    def propose_boxes(record: ImageRecord) -> list[Proposals]:
        return bank.propose_boxes(
            build_pyramid(cache.encoded_images(record), get_tile_settings(plan.features))
        )

    sample = sample_stratified(val, [mixture.label for mixture in mixtures], _VAL_SAMPLE_SIZE)
    proposals = dict(
        zip(sample, executor.map_items("Scanning val", propose_boxes, sample), strict=True)
    )
    # The mixtures without parts, and then with them. Zero weights prune no candidate.
    stages: list[list[Mixture]] = [[], []] if plan.config.parts else [[]]
    for i, mixture in enumerate(mixtures):
        small_size = plan.small_object_sizes[mixture.label] * get_native_zoom(plan.features)
        min_score = _select_min_proposal_score(mixture, {r: p[i] for r, p in proposals.items()})
        weights = np.zeros((2, len(CALIBRATION_PRIOR.mean)))
        refinement = Refinement(refiner, NO_HEAD, small_size, min_score, 1, weights)
        for stage, rescorer in zip(stages, (None, mixture.part_rescorer), strict=False):
            stage.append(replace(mixture, refinement=refinement, part_rescorer=rescorer))

    def refine_proposals(record: ImageRecord) -> dict[Mixture, Any]:
        extractor = EdgeFeatureExtractor(cache.encoded_images(record))
        by_class = proposals.get(record) or propose_boxes(record)
        return {
            m: generate_candidates(m, extractor, class_proposals, Thresholds.from_mixture(m))
            for stage in stages
            for m, class_proposals in zip(stage, by_class, strict=True)
        }

    refined = dict(zip(val, executor.map_items("Calibrating", refine_proposals, val), strict=True))
    candidates: dict[Mixture, _CandidatesByImage]
    candidates = {m: {r: refined[r][m] for r in val} for stage in stages for m in stage}
    steps = [select_step_fraction(mixture.label, candidates[mixture]) for mixture in stages[-1]]
    # A mosaic counts as one image, although it has the objects of four.
    image_weights = np.array([1 / len(record.placements) for record in val])
    weights = np.stack([_calibrate_stage(s, candidates, steps, image_weights) for s in stages], 1)

    labels, negatives = [mixture.label for mixture in mixtures], plan.get_negative_tiles("val")
    agnostic_nms, stage_metrics = are_classes_exclusive(plan.records, labels), []
    for stage, stage_weights in zip(stages, weights.swapaxes(0, 1), strict=True):
        tables = [
            _detect_on_val(mixture, candidates[mixture], step, class_weights)[0]
            for mixture, step, class_weights in zip(stage, steps, stage_weights, strict=True)
        ]
        thresholds, table = select_thresholds(
            val, negatives, DetectionTable.concatenate(tables), labels, agnostic_nms=agnostic_nms
        )
        stage_metrics.append(
            [compute_val_metrics(val, negatives, table, name, thresholds[name]) for name in labels]
        )

    calibrated, reference = [], compute_reference_megapixels(plan)
    for i, (_, refitted) in enumerate(classes):
        object_count = len(collect_positives(plan.records, refitted.label))
        training = refitted.training | {
            "reference_megapixels": reference,
            "agnostic_nms": agnostic_nms,
            "held_out": stage_metrics[-1][i] | {"ap_without_parts": stage_metrics[0][i]["ap"]},
            "data": {"pictures": len(plan.records), "objects": object_count},
        }
        refinement = _update_refinement(stages[0][i], steps[i], weights[i])
        mixture = replace(refitted, refinement=refinement, training=training)
        calibrated.append(replace(mixture, threshold=thresholds[refitted.label]))
    return calibrated, table


def compute_reference_megapixels(plan: ScannerPlan) -> float:
    """Return the image size at which detection scans an image that exceeds `max_megapixels`.

    It is the median size of the training images, up to one tile, or else the larger size at which
    95% of their objects are no longer small for their filters or have their full resolution.
    """
    scale, needed_areas = plan.features.scale, []
    for record in plan.records:
        for label in plan.labels:
            small_side = SMALL_OBJECT_FACTOR * MIN_WINDOW_FILL * plan.window_sizes[label] / scale
            fractions = small_side**2 / geometry.compute_areas(record.get_positives(label)).clip(
                small_side**2
            )
            needed_areas += (record.width * record.height * fractions).tolist()
    median = np.median([record.width * record.height for record in plan.budgeted_records])
    untiled = min(float(median) / 1e6, plan.features.max_megapixels / scale**2)
    return max(untiled, float(np.quantile(needed_areas, 0.95)) / 1e6)


def _train_refinement(
    plan: ScannerPlan, cache: FeatureCache, bank: MixtureBank, executor: ProgressExecutor
) -> BoxRefiner:
    """Return the box refiner that all classes share."""
    labels = [mixture.label for mixture in bank.mixtures]
    records = select_fitting_records(plan.get_samples("train"), labels)

    def propose_boxes(record: ImageRecord) -> list[tuple[np.ndarray, np.ndarray]]:
        by_class = []
        for p in bank.propose_boxes(cache.pyramids(record)):
            kept = apply_nms(p.boxes, p.scores, metric="iou", threshold=CANDIDATE_NMS_IOU)
            top = p[kept[:_TRAIN_PROPOSALS_PER_IMAGE]]
            by_class.append((top.boxes, top.scores))
        return by_class

    by_image = executor.map_items("Training box refinement", propose_boxes, records)
    proposals = BoxSamples.from_lists(by_image)
    rng = seeding.create_rng(plan.config.seed, "edges")
    return fit_box_refiner(records, labels, cache.encoded_images, proposals, rng)


def _select_min_proposal_score(
    mixture: Mixture, proposals: Mapping[ImageRecord, Proposals]
) -> float:
    """Return the score that keeps a few of the val `proposals` per image and per object."""
    scores = [p.scores[find_unique_objects(p.boxes, p.scores)] for p in proposals.values()]
    ranked = np.sort(np.concatenate([[], *scores]))[::-1]
    object_count = sum(len(record.get_positives(mixture.label)) for record in proposals)
    count = _CANDIDATES_PER_IMAGE * len(proposals) + _CANDIDATES_PER_OBJECT * object_count
    return float(ranked[count]) if count < len(ranked) else mixture.min_score


def select_step_fraction(label: str, candidates: _CandidatesByImage) -> float:
    """Return the fraction of the edge offsets that gives the tightest boxes on val; 0 in a tie."""

    def sum_ious(step_fraction: float) -> float:
        total = 0.0
        for record, refined in candidates.items():
            boxes = refined.interpolate_boxes(step_fraction)
            boxes = boxes[find_unique_objects(boxes, refined.mixture_scores)]
            ious, _ = geometry.find_best_overlaps(record.get_positives(label), boxes)
            total += np.maximum(ious - _MIN_USEFUL_IOU, 0).sum()
        return total

    return max(_STEP_FRACTIONS, key=sum_ious)


def _update_refinement(mixture: Mixture, step_fraction: float, weights: np.ndarray) -> Refinement:
    assert mixture.refinement
    return replace(mixture.refinement, step_fraction=step_fraction, calibration_weights=weights)


def _detect_on_val(
    mixture: Mixture,
    candidates: _CandidatesByImage,
    step_fraction: float,
    weights: np.ndarray,
    *,
    prune: bool = True,
) -> tuple[DetectionTable, np.ndarray]:
    """Return the detections that inference gives with the (11,) calibration `weights`, and their
    calibration features. `prune` drops the candidates that it would not have refined."""
    refinement = _update_refinement(mixture, step_fraction, np.stack([weights, weights]))
    mixture = replace(mixture, refinement=refinement)
    thresholds, by_image = Thresholds.from_mixture(mixture), []
    features = [np.zeros((0, len(weights)))]
    for record, refined in candidates.items():
        bounds = bound_confidences(refined, refined.initial_penalties, weights)
        plausible = refined[bounds > thresholds.plausible_confidence] if prune else refined
        detections, image_features = select_detections(mixture, plausible, thresholds)
        by_image.append((record.name, detections))
        features.append(image_features)
    return DetectionTable.from_detections(by_image), np.concatenate(features)


def _calibrate_stage(
    mixtures: Sequence[Mixture],
    candidates: Mapping[Mixture, _CandidatesByImage],
    step_fractions: Sequence[float],
    image_weights: np.ndarray,
) -> np.ndarray:
    """Return (classes, 11) calibration weights. They decide pruning and NMS, so they are fitted
    twice: first on all candidates, and then on those that inference keeps."""
    # The classes share a prior, so their scores are normalised to a common scale.
    normalisers = np.tile(np.eye(len(CALIBRATION_PRIOR.mean)), (len(mixtures), 1, 1))
    for matrix, mixture in zip(normalisers, mixtures, strict=True):
        votes = math.sqrt(mixture.flip_count * len(mixture.filters)) / 2
        unit = max(mixture.threshold - mixture.min_score, 1e-3) * votes
        matrix[[0, 1, -3], [0, 1, 0]] = np.array([1, 1, -mixture.min_score]) / unit
    weights = normalisers @ CALIBRATION_PRIOR.mean
    for prune in (False, True):
        features, targets, sample_weights = [], [], []
        for i, mixture in enumerate(mixtures):
            refined, step = candidates[mixture], step_fractions[i]
            table, rows = _detect_on_val(mixture, refined, step, weights[i], prune=prune)
            curve = precision_recall(list(refined), table, mixture.label)
            is_counted = curve.outcomes != MatchStatus.IGNORED
            features.append(rows[curve.rows[is_counted]] @ normalisers[i])
            targets.append(curve.outcomes[is_counted] == MatchStatus.TRUE_POSITIVE)
            sample_weights.append(image_weights[curve.image_indices[is_counted]])
        fitted = fit_confidences(features, targets, sample_weights, CALIBRATION_PRIOR)
        weights = (normalisers @ fitted[..., None])[..., 0]
    return weights
