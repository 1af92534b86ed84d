"""Object orientation: aligning positives, and deciding whether flip augmentation is valid."""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtrc

from mixdet.data.records import ImageRecord
from mixdet.features.channels import ChannelLayout
from mixdet.features.hog import HOG
from mixdet.features.pyramid import warp_box
from mixdet.features.sources import ImageEncoder
from mixdet.utils import seeding

_RESTART_COUNT = 25
_MIN_COMPARISONS, _MAX_MINORITY_FRACTION = 10, 0.05
_MAX_OBJECTS_PER_CLASS = 30
_PATCH_CELLS = 6
# By chance, 8 objects of a flip-invariant class share one orientation with probability 1 / 128.
_MIN_UNANIMOUS_OBJECTS = 8
# Of a class's mean HOG with its flip: 0.2 for arrows, 0.3 to 0.55 for asymmetric letters.
_MAX_FLIP_CORRELATION = 0.6
# The fraction of a flip-invariant class's objects that may change class by chance; the p-value.
_CHANCE_RATE, _SIGNIFICANCE = 1 / 3, 0.01


def estimate_flips(
    patches: np.ndarray, channels: ChannelLayout, rng: np.random.Generator
) -> np.ndarray:
    """Return (n,) bool: the (n, rows, columns, channels) `patches` to flip so that all align.

    This is 2-means with each patch and its flip in opposite clusters, which is equivalent to
    maximising ‖Σ s_i (x_i − flip(x_i))‖² over the signs s.
    """
    differences = (patches.astype(np.float32) - channels.flip_features(patches)).reshape(
        len(patches), -1
    )
    agreement = differences @ differences.T
    np.fill_diagonal(agreement, 0)
    references = rng.integers(len(patches), size=_RESTART_COUNT)
    signs = np.where(agreement[:, references] >= 0, np.float32(1), np.float32(-1))
    for _ in range(10):
        for index in rng.permutation(len(patches)):
            signs[index] = np.where(agreement[index] @ signs >= 0, 1, -1)
    return signs[:, (signs * (agreement @ signs)).sum(axis=0).argmax()] <= 0


def are_clusters_aligned(flip_masks: Sequence[np.ndarray]) -> bool:
    """Return whether each cluster's `estimate_flips` shows one orientation, and not by chance."""
    minority_count = sum(min(mask.sum(), np.sum(~mask)) for mask in flip_masks)
    comparisons = sum(len(mask) - 1 for mask in flip_masks)
    is_aligned = minority_count <= _MAX_MINORITY_FRACTION * comparisons
    return comparisons >= _MIN_COMPARISONS and is_aligned


def find_oriented_classes(
    records: Sequence[ImageRecord], images: ImageEncoder, seed: int
) -> list[str]:
    """Return the classes of `records` that must be trained without flip augmentation.

    Such a class is the mirror image of another, trained or not, or is small and has one orientation
    only. `are_clusters_aligned` tests the orientation of larger classes.
    """
    rng = seeding.create_rng(seed, "flips")
    patches, labels = _sample_patches(records, images, rng)
    changes_class = _test_class_change(patches, labels)
    oriented = []
    for label in np.unique(labels).tolist():
        mask = labels == label
        count, changed_count = mask.sum(), changes_class[mask].sum()
        has_mirror_class = (
            changed_count > count / 2
            and bdtrc(changed_count - 1, count, _CHANCE_RATE) < _SIGNIFICANCE
        )
        if has_mirror_class or _has_one_orientation(patches[mask], rng):
            oriented.append(label)
    return oriented


def _has_one_orientation(patches: np.ndarray, rng: np.random.Generator) -> bool:
    """Return whether a small class's `patches` are asymmetric, and all in the same direction."""
    if not _MIN_UNANIMOUS_OBJECTS <= len(patches) < _MAX_OBJECTS_PER_CLASS:
        return False
    mean = patches.mean(axis=0)
    is_asymmetric = mean.std() > 0 and (
        np.corrcoef(mean.ravel(), HOG.flip_features(mean).ravel())[0, 1] < _MAX_FLIP_CORRELATION
    )
    return bool(is_asymmetric and np.ptp(estimate_flips(patches, HOG, rng).astype(int)) == 0)


def _sample_patches(
    records: Sequence[ImageRecord], images: ImageEncoder, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, rows, columns, channels) HOG of some boxes of each class, and the labels."""
    patches: dict[str, list[np.ndarray]] = {}
    for record in (records[index] for index in rng.permutation(len(records))):
        image = None
        for index in np.flatnonzero(~record.difficult):
            class_patches = patches.setdefault(record.labels[index], [])
            if len(class_patches) < _MAX_OBJECTS_PER_CLASS:
                image = image or images(record)
                box = record.boxes[index]
                class_patches.append(warp_box(image, box, _PATCH_CELLS, _PATCH_CELLS, HOG))
    labels = np.array([label for label, stack in patches.items() for _ in stack])
    return np.concatenate(list(patches.values())), labels


def _test_class_change(patches: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (n,) bool: whether a patch matches its own class, and another class once flipped.

    Both nearest neighbours must be closer than the converse ones: the flipped patch's in its own
    class, and the unflipped patch's in other classes. The measure is the correlation.
    """
    vectors = np.stack([patches, HOG.flip_features(patches)]).reshape(2, len(patches), -1)
    vectors = vectors - vectors.mean(axis=(0, 1), dtype=np.float32)
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True) + 1e-6
    similarities = vectors @ vectors[0].T
    same_class = labels[:, None] == labels
    within_class = similarities.max(
        2, where=same_class & ~np.eye(len(labels), dtype=bool), initial=-1
    )
    other_class = similarities.max(2, where=~same_class, initial=-1)
    return np.minimum(within_class[0], other_class[1]) > np.maximum(within_class[1], other_class[0])
