"""Fitting a detector on the backbone: the network, the mixtures on its boxes, and calibration."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mixdet.backbone.weights import get_default_weights
from mixdet.box_head.descriptors import DESCRIPTOR_LENGTH, HOG_SPAN
from mixdet.box_head.model import BoxHead, Classifier
from mixdet.box_head.parts import rescore_with_parts, select_windows
from mixdet.box_head.scoring import BoxCandidates
from mixdet.data.records import ImageRecord, collect_positives, sample_stratified
from mixdet.detector import find_model_file
from mixdet.evaluate.table import DetectionTable
from mixdet.features.hog import HOG, HOG_CHANNELS
from mixdet.model_file import read_model
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.postprocessing import are_classes_exclusive
from mixdet.training.box_head.calibration import calibrate_classes, compute_uncalibrated_map
from mixdet.training.box_head.examples import BoxExamples, collect_examples, fit_projection
from mixdet.training.box_head.mixtures import train_mixture
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.box_head.view_cache import ViewCache
from mixdet.training.executor import ProgressExecutor
from mixdet.training.parts.kernel_svm import train_part_rescorer
from mixdet.training.parts.linear_svm import PartConfig
from mixdet.training.thresholds import compute_val_metrics, select_thresholds
from mixdet.utils import seeding

TRAINING_STEP, STEP_FRACTION_BEFORE_REFIT = "Training the box head", 0.65

_PRETRAINED_MODELS = ("voc2007", "voc2007-fast")
_STEP_FRACTIONS, _STEP_SAMPLE_SIZE = (0.5, 1.0, 0.0), 400


def fit_box_head(
    plan: BoxHeadPlan,
    views: ViewCache,
    directory: Path,
    executor: ProgressExecutor,
    *,
    refit: bool = True,
) -> tuple[list[Mixture], BoxHead, DetectionTable]:
    """Return the mixtures, their head, and the val detections of the model of train alone.

    With `refit`, the last steps of the network and the final mixtures use val too. The network's
    checkpoints are kept in `directory`.
    """
    from mixdet.training.box_head.optimisation import NetworkTrainer  # JAX is slow to import.

    refit = refit and bool(plan.get_samples("val"))
    trainer = NetworkTrainer(plan, views, load_pretrained_parameters(plan), directory, executor)
    stop = round(plan.step_count * (STEP_FRACTION_BEFORE_REFIT if refit else 1))
    parameters = trainer.train_until(stop, plan.get_samples("train"), TRAINING_STEP)
    projection = fit_projection(plan, views)
    head = create_head(plan, parameters | projection)
    examples = collect_examples(plan, views, head, executor, refit=refit)
    mixtures = train_mixtures(plan, views, examples, ["train"], "Training classifiers", executor)
    mixtures, val_detections = calibrate_on_val(plan, views, examples, mixtures, executor)
    if refit:
        parameters = trainer.train_until(plan.step_count, plan.samples, "Refitting the box head")
        refitted = train_mixtures(
            plan, views, examples, ["train", "val"], "Refitting classifiers", executor
        )
        mixtures = [
            replace(
                _scale_offsets(new, old.training["step_fraction"]),
                threshold=old.threshold,
                box_calibration=old.box_calibration,
                training=old.training | new.training,
            )
            for old, new in zip(mixtures, refitted, strict=True)
        ]
    return mixtures, create_head(plan, parameters | projection), val_detections


def load_pretrained_parameters(plan: BoxHeadPlan) -> dict[str, np.ndarray] | None:
    """Return the network of the shipped model with the config's backbone, if it asks for one."""
    for name in _PRETRAINED_MODELS if plan.config.pretrained else ():
        _, head = read_model(find_model_file(name, shipped_only=True))
        if (head.weights, tuple(head.layers)) == (get_default_weights(), plan.config.layers):
            return head.parameters
    return None


def create_head(plan: BoxHeadPlan, parameters: dict[str, np.ndarray]) -> BoxHead:
    """Return the head of `parameters`, less the layer that only the training loss uses."""
    return BoxHead(
        get_default_weights(),
        np.array(plan.config.layers),
        plan.token_count,
        plan.zoom,
        plan.image_side,
        plan.config.colour,
        {name: array for name, array in parameters.items() if not name.startswith("classes.")},
        np.zeros((0, DESCRIPTOR_LENGTH + 1), np.float32),
        plan.config.refinement_count,
        plan.config.unlikely_count,
        plan.config.flip_averaging and not plan.oriented_classes and not plan.config.parts,
    )


def train_mixtures(
    plan: BoxHeadPlan,
    views: ViewCache,
    examples: Sequence[BoxExamples],
    splits: Sequence[str],
    step: str,
    executor: ProgressExecutor,
) -> list[Mixture]:
    """Return each class's mixture, with any parts, trained on the `examples` of `splits`."""
    selected = [item for split in splits for item in examples if item.view.split == split]

    def train_class(label: str) -> Mixture:
        mixture = train_mixture(plan, selected, label)
        return _add_parts(plan, views, selected, mixture) if plan.config.parts else mixture

    return executor.map_items(step, train_class, plan.labels)


def _add_parts(
    plan: BoxHeadPlan, views: ViewCache, examples: Sequence[BoxExamples], mixture: Mixture
) -> Mixture:
    """Return `mixture` with the second paper's part rescorer, trained on its proposals."""
    classifier = Classifier.from_mixtures([mixture])
    proposals = [select_windows(item.find_candidates(classifier), 0)[1] for item in examples]
    # Parts are anchored, and components are grouped, by the templates' HOG weights.
    padding = [(0, 0), (0, 0), (0, HOG_CHANNELS - HOG_SPAN.stop)]
    roots = replace(
        mixture, filters=tuple(np.pad(f[..., HOG_SPAN], padding) for f in mixture.filters)
    )
    rng = seeding.create_rng(plan.config.seed, "parts", mixture.label)
    records, config = [item.view for item in examples], PartConfig(plan.config.parts)
    rescorer = train_part_rescorer(
        records, proposals, roots, HOG, config, plan.config.kernel, rng, views.read_pixels
    )
    return replace(mixture, part_rescorer=rescorer)


def calibrate_on_val(
    plan: BoxHeadPlan,
    views: ViewCache,
    examples: Sequence[BoxExamples],
    mixtures: Sequence[Mixture],
    executor: ProgressExecutor,
) -> tuple[list[Mixture], DetectionTable]:
    """Return `mixtures` with their calibration, threshold and val metrics, and their detections."""
    val, negatives = plan.get_validation_samples(), plan.get_negative_tiles("val")
    agnostic_nms, labels = are_classes_exclusive(plan.records, plan.labels), plan.labels
    by_view: dict[ImageRecord, BoxExamples] = {item.view: item for item in examples}
    classifier = Classifier.from_mixtures(mixtures)
    found = executor.map_items(
        "Calibrating", lambda view: by_view[view].find_candidates(classifier), val
    )
    found_by_view: dict[ImageRecord, BoxCandidates] = dict(zip(val, found, strict=True))

    def scale_candidates(view: ImageRecord, step_fraction: float) -> BoxCandidates:
        return found_by_view[view]._replace(offsets=step_fraction * found_by_view[view].offsets)

    def compute_map(step_fraction: float) -> float:
        sample = sample_stratified(val, labels, _STEP_SAMPLE_SIZE)
        candidates = [scale_candidates(view, step_fraction) for view in sample]
        return compute_uncalibrated_map(sample, labels, candidates)

    def rescore_view(view: ImageRecord) -> BoxCandidates:
        candidates = scale_candidates(view, step_fraction)
        return rescore_with_parts(candidates, mixtures, views.read_pixels(view))[0]

    step_fraction = max(_STEP_FRACTIONS, key=compute_map)
    mixtures = [_scale_offsets(mixture, step_fraction) for mixture in mixtures]
    stages = [[scale_candidates(view, step_fraction) for view in val]]
    if plan.config.parts:
        stages.append(executor.map_items("Calibrating parts", rescore_view, val))
    stage_weights, stage_metrics = [], []
    for candidates in stages:
        weights, table = calibrate_classes(val, labels, candidates)
        thresholds, table = select_thresholds(
            val, negatives, table, labels, agnostic_nms=agnostic_nms
        )
        stage_weights.append(weights)
        stage_metrics.append(
            [compute_val_metrics(val, negatives, table, name, thresholds[name]) for name in labels]
        )

    calibrated = []
    for i, mixture in enumerate(mixtures):
        object_count = len(collect_positives(plan.records, mixture.label))
        training = mixture.training | {
            "agnostic_nms": agnostic_nms,
            "held_out": stage_metrics[-1][i] | {"ap_without_parts": stage_metrics[0][i]["ap"]},
            "data": {"pictures": len(plan.records), "objects": object_count},
        }
        weights, threshold = np.array(stage_weights)[:, i], thresholds[mixture.label]
        calibrated.append(
            replace(mixture, threshold=threshold, box_calibration=weights, training=training)
        )
    return calibrated, table


def _scale_offsets(mixture: Mixture, step_fraction: float) -> Mixture:
    """Return `mixture` with only `step_fraction` of its regressed offsets."""
    assert mixture.box_weights is not None
    training = mixture.training | {"step_fraction": step_fraction}
    return replace(mixture, box_weights=step_fraction * mixture.box_weights, training=training)
