"""Training one class: clustering (MCI), the latent SVM on train (MCL), and a refit with val."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixdet.data.records import ImageRecord, collect_positives
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.proposals import MixtureBank
from mixdet.training.clustering.exemplars import extract_exemplars, fit_lda_filters
from mixdet.training.clustering.measures import compute_affinities
from mixdet.training.clustering.responses import approximate_responses
from mixdet.training.clustering.spectral import (
    cluster_by_aspect_ratio,
    cluster_spectrally,
    compute_laplacian_spectrum,
)
from mixdet.training.feature_cache import FeatureCache
from mixdet.training.latent_svm.config import LatentSVMConfig
from mixdet.training.latent_svm.model import NoPositivesError
from mixdet.training.latent_svm.train import (
    compute_background_spread,
    create_mixture,
    refit_with_validation,
    train_svm,
)
from mixdet.training.parts.kernel_svm import train_part_rescorer
from mixdet.training.parts.linear_svm import PartConfig
from mixdet.training.scanner_plan import MINED_CELLS, ScannerPlan
from mixdet.utils import seeding

_DEFAULT_PRESET = LatentSVMConfig(
    views=2,
    voting=True,
    negatives="all",
    fixed_rounds=1,
    rounds=2,
    round_images=25,
    tolerance=0.01,
    unmined=0.05,
    new_negatives=1000,
    checked_images=60,
    level_cells=600,
    mining_stride=1,
)
_LARGE_DATASET_PRESET = replace(
    _DEFAULT_PRESET,
    views=3,
    sharing=2,
    fixed_rounds=2,
    rounds=4,
    round_images=100,
    level_cells=12_000,
)
_OBJECT_COUNT_RANGE = (40, 1000)
_POSITIVE_WEIGHT_RANGE = (1, 4)
_PROGRESS_BEFORE_REFIT = 0.7
_CLUSTERED_OBJECT_COUNT, _EXEMPLAR_COUNT = 200, 32
_CALIBRATION_IMAGE_COUNT = 6
_WHITENING_STEPS = 12


class ClassModels(NamedTuple):
    """The mixture trained on train, which val calibrates, and its refit on train and val."""

    train_model: Mixture
    refit_model: Mixture


def train_class(
    plan: ScannerPlan,
    cache: FeatureCache,
    label: str,
    on_progress: Callable[[float], None] = lambda fraction: None,
    *,
    refit: bool = True,
) -> ClassModels | None:
    """Return the models of class `label`, or None if no window reaches the IoU of a positive.

    Without `refit`, or without a val split, both models are the same.
    """
    config, pyramids = plan.config, cache.pyramids
    train, val = plan.get_samples("train"), plan.get_samples("val")
    rng = seeding.create_rng(config.seed, "learn", label)
    object_count = sum(
        len(tile.get_positives(label)) for tile in plan.tiles if tile.split == "train"
    )
    component_count = config.get_component_count(object_count)
    clusters = cluster_objects(train, label, cache, component_count, config.measure, rng)
    svm_config = create_svm_config(plan, label, len(clusters))
    if config.flip == "auto" and label in cache.oriented_classes:
        svm_config = replace(svm_config, mirrored=False)

    def add_parts(mixture: Mixture, samples: Sequence[ImageRecord]) -> Mixture:
        if not config.parts:
            return mixture
        channels = plan.features.channels
        bank = MixtureBank([mixture], channels)
        proposals = [bank.propose_boxes(pyramids(sample))[0] for sample in samples]
        rescorer = train_part_rescorer(
            samples, proposals, mixture, channels, PartConfig(config.parts), config.kernel, rng
        )
        return replace(mixture, part_rescorer=rescorer)

    def report_progress(fraction: float) -> None:
        on_progress(_PROGRESS_BEFORE_REFIT * fraction)

    try:
        svm = train_svm(
            train,
            label,
            clusters,
            pyramids,
            svm_config,
            rng,
            report_progress,
            plan.exhaustive_tiles,
        )
    except NoPositivesError:
        return None
    train_model = add_parts(create_mixture(svm), train)
    if not (refit and val):
        return ClassModels(train_model, train_model)
    report_progress(1)
    spread = compute_background_spread(svm) if plan.is_large_dataset else None
    refit_with_validation(svm, train, val, rng)
    mixture = create_mixture(svm)
    if spread:
        # More data moves a difficult class's scores towards -1; restore the calibrated scale.
        mixture = mixture.rescale_scores(
            spread / compute_background_spread(svm), train_model.min_score
        )
    return ClassModels(train_model, add_parts(mixture, [*train, *val]))


def cluster_objects(
    records: Sequence[ImageRecord],
    label: str,
    cache: FeatureCache,
    cluster_count: int,
    measure: str,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the cluster of each positive of `label`, or -1 outside a random sample of them.

    This is a fast MCI, with a few closed-form LDA exemplars and the similarity `measure`.
    """
    boxes, pyramids = collect_positives(records, label), cache.pyramids
    objects = rng.permutation(len(boxes))[: max(_CLUSTERED_OBJECT_COUNT, 10 * cluster_count)]
    clusters = np.full(len(boxes), -1)
    if cluster_count == 1 or measure == "ar":
        clusters[objects] = cluster_by_aspect_ratio(boxes[objects], cluster_count)
        return clusters
    exemplars = extract_exemplars(records, label, objects[:_EXEMPLAR_COUNT], pyramids)
    exemplars = fit_lda_filters(exemplars, cache.background, _WHITENING_STEPS)
    sample = [records[i] for i in rng.permutation(len(records))[:_CALIBRATION_IMAGE_COUNT]]
    objects.sort()
    responses = approximate_responses(exemplars, records, label, objects, pyramids, sample)
    _, eigenvectors = compute_laplacian_spectrum(compute_affinities(responses, measure))
    clusters[objects] = cluster_spectrally(eigenvectors, cluster_count, rng)
    return clusters


def create_svm_config(plan: ScannerPlan, label: str, object_count: int) -> LatentSVMConfig:
    """Return the latent SVM's hyperparameters for class `label` with `object_count` positives."""
    config, window_size = plan.config, plan.window_sizes[label]
    preset = _LARGE_DATASET_PRESET if plan.is_large_dataset else _DEFAULT_PRESET
    scan_count = len(plan.labels) * (len(plan.samples) - len(plan.exhaustive_tiles))
    # Each component that shares an object receives its full cost.
    cost = preset.sharing * config.total_cost / np.clip(object_count, *_OBJECT_COUNT_RANGE)
    weight = np.clip(config.total_weight / object_count, *_POSITIVE_WEIGHT_RANGE)
    return replace(
        preset,
        c=float(cost / weight),
        positive_weight=float(weight),
        overlap=config.positive_iou_threshold,
        mirrored=None if config.flip == "auto" else config.flip == "horizontal",
        template_area=(window_size**2, window_size**2),
        level_cells=max(round(MINED_CELLS / scan_count), preset.level_cells or 0),
    )
