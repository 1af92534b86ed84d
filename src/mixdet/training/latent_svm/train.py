"""Mixture component learning (MCL, section 2.1): from clusters of boxes to a trained mixture."""

import logging
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import asdict, replace

import numpy as np

from mixdet.data.records import ImageRecord, collect_positives
from mixdet.features.channels import CELL_SIZE
from mixdet.features.pyramid import Pyramid, warp_box
from mixdet.features.sources import PyramidSource
from mixdet.modeling.filter_bank import MAX_FILTER_SIDE, ScoredWindows
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.templates import TemplateBank
from mixdet.modeling.windows import find_overlapping_windows
from mixdet.ops import boxes as geometry
from mixdet.ops.columns import find_group_maxima, rank_within_groups
from mixdet.training.latent_svm.config import LatentSVMConfig
from mixdet.training.latent_svm.flips import are_clusters_aligned, estimate_flips
from mixdet.training.latent_svm.mining import HardNegativeMiner
from mixdet.training.latent_svm.model import LatentPositives, LatentSVM
from mixdet.training.negatives import select_negative_records

log = logging.getLogger(__name__)

_MAX_POSITIVE_WINDOWS = 5000
_RANDOM_NEGATIVE_COUNT, _RANDOM_NEGATIVE_IMAGES = 1000, 50
_BACKGROUND_IMAGE_COUNT = 20
# Precision is close to 0 at a score that 1 in 200 background cells reach.
_BACKGROUND_QUANTILE = 0.995


def train_mixture(
    records: Sequence[ImageRecord],
    label: str,
    clusters: np.ndarray,
    pyramids: PyramidSource,
    config: LatentSVMConfig,
    rng: np.random.Generator,
) -> Mixture:
    """Return a mixture with one filter for each cluster, trained by minimising equation 1.

    `clusters` holds the cluster index of each positive of `label`, in the order of `records`.
    Positives with index -1 are used once components become latent.
    """
    return create_mixture(train_svm(records, label, clusters, pyramids, config, rng))


def train_svm(
    records: Sequence[ImageRecord],
    label: str,
    clusters: np.ndarray,
    pyramids: PyramidSource,
    config: LatentSVMConfig,
    rng: np.random.Generator,
    on_progress: Callable[[float], None] = lambda fraction: None,
    exhaustive_records: Container[ImageRecord] = (),
) -> LatentSVM:
    """Train as `train_mixture` does, but return the solver state, which allows a warm start.

    `exhaustive_records` are mined on every pyramid level, regardless of `config.level_cells`.
    """
    max_views = max(_MAX_POSITIVE_WINDOWS // (len(clusters) * config.sharing), 1)
    config = replace(config, views=min(config.views, max_views))
    svm = _initialize_svm(records, label, clusters, pyramids, config, rng)
    svm.miner = replace(svm.miner, exhaustive_records=exhaustive_records)
    schedule = _create_mining_schedule(config, len(svm.miner.records))
    for step, image_count in enumerate(schedule, start=1):
        is_latent = config.latent and step > config.fixed_rounds
        svm.set_positives(select_latent_positives(svm, records, None if is_latent else clusters))
        svm.fit_cache()
        svm.mine_images(image_count)
        on_progress(step / (len(schedule) + 1))
        message = "round %d of %d: objective %.4f, cluster sizes %s"
        log.info(message, step, len(schedule), svm.objective, svm.cluster_sizes[-1])
    svm.mine_to_convergence()
    log.info("converged: %s, objective %.4f", svm.converged, svm.objective)
    return svm


def refit_with_validation(
    svm: LatentSVM,
    train: Sequence[ImageRecord],
    val: Sequence[ImageRecord],
    rng: np.random.Generator,
) -> None:
    """Continue training `svm`, which was trained on `train`, on `train` and `val` together."""
    records, label = [*train, *val], svm.miner.label
    negative_records = select_negative_records(val, label, svm.config.negatives, rng)
    svm.extend_dataset(negative_records, len(collect_positives(records, label)))
    svm.set_positives(select_latent_positives(svm, records, None))
    svm.fit_cache()
    svm.mine_images(len(negative_records))
    svm.mine_to_convergence()


def create_mixture(svm: LatentSVM) -> Mixture:
    """Return the model of `svm`, with its training metadata."""
    metadata = {
        "settings": asdict(svm.config),
        "objective": svm.objective,
        "emphasis": svm.positive_weight_multiplier,
        "converged": svm.converged,
        "unmined_share": svm.unmined_fraction,
        "mining_passes": svm.scan_count / len(svm.miner.records),
        "cluster_sizes": svm.cluster_sizes,
        "clusters": svm.cluster_ids.tolist(),
        "members": svm.get_assignments().tolist(),
    }
    return Mixture(
        label=svm.miner.label,
        filters=svm.get_filters(),
        biases=svm.solution.biases,
        mirrored=bool(svm.config.mirrored),
        min_score=min(float(np.quantile(_score_background(svm), _BACKGROUND_QUANTILE)), -1.0),
        # Until it is calibrated on val: the score that 75% of the training objects reach.
        threshold=float(np.quantile(svm.scores[svm.get_top_positive_mask()], 0.25)),
        training=metadata,
        voting=svm.config.voting,
    )


def compute_background_spread(svm: LatentSVM) -> float:
    """Return the width of the upper tail of the background scores, where false positives lie."""
    return float(np.ptp(np.quantile(_score_background(svm), [0.95, _BACKGROUND_QUANTILE])))


def choose_filter_shape(boxes: np.ndarray, area_range: tuple[float, float]) -> tuple[int, int]:
    """Return a filter's (rows, columns) for a cluster's (n, 4) `boxes`, in first-level pixels.

    The aspect ratio is their mode, and the area their 20th percentile, clipped to `area_range`.
    """
    widths, heights = geometry.compute_sizes(boxes).T
    candidates = np.linspace(-2.5, 2.5, 251)
    distances = np.clip(np.log(heights / widths), -2.5, 2.5) - candidates[:, None]
    aspect = np.exp(candidates[np.exp(-np.square(distances / 0.4)).sum(axis=1).argmax()])
    area = np.clip(np.quantile(widths * heights, 0.2, method="lower"), *area_range)
    sides = np.sqrt([area * aspect, area / aspect]) / CELL_SIZE
    rows, columns = np.clip(np.round(sides), 2, MAX_FILTER_SIDE).astype(int).tolist()
    return rows, columns


def select_latent_positives(
    svm: LatentSVM, records: Sequence[ImageRecord], clusters: np.ndarray | None
) -> LatentPositives:
    """Return each object's top windows over position, scale, flip and component (equation 2).

    `clusters`, if given, fixes the component of each object instead; -1 excludes an object.
    """
    templates, miner = svm.create_templates(), svm.miner
    cluster_components = np.full(len(svm.cluster_sizes[0]) + 1, -1)
    cluster_components[svm.cluster_ids] = np.arange(len(svm.cluster_ids))
    batches, start = [], 0
    for record in records:
        if len(boxes := record.get_positives(miner.label)):
            pyramid, stop = miner.pyramids(record), start + len(boxes)
            components = None if clusters is None else cluster_components[clusters[start:stop]]
            objects, windows = _find_top_windows(pyramid, boxes, templates, components, svm.config)
            features = templates.extract_features(pyramid, windows, miner.feature_length)
            batches.append(
                (start + objects, templates.get_template_indices(windows), windows.scores, features)
            )
            start = stop
    return LatentPositives(*map(np.concatenate, zip(*batches, strict=True)))


def _find_top_windows(
    pyramid: Pyramid,
    boxes: np.ndarray,
    templates: TemplateBank,
    components: np.ndarray | None,
    config: LatentSVMConfig,
) -> tuple[np.ndarray, ScoredWindows]:
    """Return box indices and windows: the best of each top component, for each box and view."""
    matches = [
        find_overlapping_windows(pyramid, templates.anchor_offsets, box, config.overlap)
        for box in boxes
    ]
    objects = np.repeat(np.arange(len(boxes)), [len(cells) for cells, _ in matches])
    windows = templates.bank.score_windows(
        pyramid, *map(np.concatenate, zip(*matches, strict=True))
    )

    levels, window_components = (
        pyramid.locate_cells(windows.cells)[0],
        templates.get_template_indices(windows),
    )
    views = objects * config.views + levels % config.views
    kept = find_group_maxima(
        views * len(templates.anchor_offsets) + window_components, windows.scores
    )
    if components is not None:
        kept = kept[window_components[kept] == components[objects[kept]]]
    kept = kept[rank_within_groups(views[kept], windows.scores[kept]) < config.sharing]
    return objects[kept], windows[kept]


def _create_mining_schedule(config: LatentSVMConfig, image_count: int) -> list[int]:
    """Return the images to mine in each round: few in the first half, then all `image_count`."""
    round_count = config.fixed_rounds + config.rounds
    early_rounds, early_count = round_count // 2, min(config.round_images, image_count)
    late_count = max(math.ceil(image_count / (round_count - early_rounds)), early_count)
    return [early_count] * early_rounds + [late_count] * (round_count - early_rounds)


def _initialize_svm(
    records: Sequence[ImageRecord],
    label: str,
    clusters: np.ndarray,
    pyramids: PyramidSource,
    config: LatentSVMConfig,
    rng: np.random.Generator,
) -> LatentSVM:
    """Return an SVM fitted to each cluster's warped boxes against random negatives."""
    get_scale, channels = pyramids.settings.compute_first_scale, pyramids.settings.channels
    boxes = np.concatenate(
        [record.get_positives(label) * get_scale(record.width, record.height) for record in records]
    )
    groups = [np.flatnonzero(clusters == cluster) for cluster in range(clusters.max() + 1)]
    sizes = [choose_filter_shape(boxes[group], config.template_area) for group in groups]
    shapes = [(rows, columns, channels.channel_count) for rows, columns in sizes]
    feature_length = int(np.prod(shapes, axis=1).max())
    negative_records = select_negative_records(records, label, config.negatives, rng)
    patches = _warp_positives(records, label, clusters, sizes, pyramids)
    for cluster, (rows, columns) in enumerate(sizes):
        # Boxes smaller than the filter would be upsampled, and blur it.
        if (
            is_large := geometry.compute_areas(boxes[groups[cluster]])
            >= rows * columns * CELL_SIZE**2
        ).any():
            groups[cluster] = groups[cluster][is_large]
    stacks = [np.array([patches[index] for index in group.tolist()]) for group in groups]
    if config.mirrored is not False:
        flip_masks = [estimate_flips(stack, channels, rng) for stack in stacks]
        config = replace(config, mirrored=config.mirrored or not are_clusters_aligned(flip_masks))
        for stack, mask in zip(stacks, flip_masks if config.mirrored else (), strict=False):
            stack[mask] = channels.flip_features(stack[mask])
    features = np.zeros((len(boxes), feature_length), np.uint8)
    for group, stack in zip(groups, stacks, strict=True):
        features[group, : stack[0].size] = stack.reshape(len(group), -1)

    miner = HardNegativeMiner(negative_records, label, pyramids, config, feature_length)
    svm, used = LatentSVM(shapes, clusters, miner), np.sort(np.concatenate(groups))
    svm.set_positives(LatentPositives(used, clusters[used], np.zeros(len(used)), features[used]))
    indices = range(min(_RANDOM_NEGATIVE_IMAGES, len(negative_records)))
    templates, count = svm.create_templates(), _RANDOM_NEGATIVE_COUNT // len(indices)
    svm.fit_cache([miner.sample_random_negatives(i, templates, count, rng) for i in indices])
    return svm


def _score_background(svm: LatentSVM) -> np.ndarray:
    """Return the maximum filter score at each cell of the first negative images."""
    bank, miner, scores = svm.create_templates().bank, svm.miner, []
    for index, record in enumerate(miner.records[:_BACKGROUND_IMAGE_COUNT]):
        pyramid = miner.load_pyramid(index) if svm.config.level_cells else miner.pyramids(record)
        scores.append(
            bank.compute_scores(pyramid)[:, pyramid.get_cell_indices()].max(axis=0).max(axis=1)
        )
    return np.concatenate(scores)


def _warp_positives(
    records: Sequence[ImageRecord],
    label: str,
    clusters: np.ndarray,
    sizes: Sequence[tuple[int, int]],
    pyramids: PyramidSource,
) -> dict[int, np.ndarray]:
    """Return, by object index, each clustered positive's features at its cluster's filter size."""
    patches, start, channels = {}, 0, pyramids.settings.channels
    for record in records:
        boxes = record.get_positives(label)
        if indices := np.flatnonzero(clusters[start : start + len(boxes)] >= 0).tolist():
            image = pyramids.get_encoded_image(record)
            for index in indices:
                rows, columns = sizes[clusters[start + index]]
                patches[start + index] = warp_box(image, boxes[index], rows, columns, channels)
        start += len(boxes)
    return patches
