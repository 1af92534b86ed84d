"""Near-duplicate detection: copies of an image, augmented versions and adjacent video frames.

Two images are near-duplicates if their thumbnails correlate after alignment and their boxes
overlap. A shared background alone, as from a fixed camera, is not enough.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from mixdet.data.paths import SPLIT_NAMES
from mixdet.data.records import ImageRecord
from mixdet.ops import boxes
from mixdet.ops.columns import rank_within_groups

_MIN_CORRELATION, _CERTAIN_CORRELATION = 0.6, 0.85
_MIN_MEAN_IOU, _CERTAIN_IOU = 0.3, 0.6
_MIN_DESCRIPTOR_SIMILARITY = 0.5
_REENCODING_TOLERANCE, _NOISE_LEVEL = 5, 3.0  # In grey levels of a thumbnail.
_DCT_SIZE = 8
_DCT_WEIGHTS = np.sqrt(np.hypot(*np.indices((_DCT_SIZE, _DCT_SIZE), np.float32)))
_PAIR_BATCH_SIZE = 10_000
_NEIGHBOUR_COUNT, _LEAF_SIZE, _TREE_COUNT = 3, 512, 4
_AUGMENTATION_SUFFIX = re.compile(
    r"(?i)\.rf\.[0-9a-f]{32}.*|([_-](aug(mented)?|[hv]?flip(ped)?|rot(ated?)?)[_-]?\d*)+$"
)


@dataclass(frozen=True)
class DuplicatePair:
    """The names of two near-duplicate records."""

    first: str
    second: str
    similarity: float
    """At most 1, and exactly 1 only for byte-identical files."""
    certain: bool
    """Whether training on one image and evaluating on the other would be data leakage."""


def near_duplicates(records: Sequence[ImageRecord]) -> list[DuplicatePair]:
    """Return the near-duplicate pairs among `records`, by descending similarity.

    Each record is compared with a few others only; `group_duplicates` joins the pairs transitively.
    """
    pairs = []
    originals: dict[str, ImageRecord] = {}
    for record in sorted(records, key=lambda record: record.split != "test"):
        original = originals.setdefault(record.digest or record.name, record)
        if original is not record:
            pairs.append(DuplicatePair(original.name, record.name, 1.0, certain=True))
    pairs += _find_augmented_copies(originals.values())
    decoded = sorted((r for r in originals.values() if r.thumbnail.size), key=lambda r: r.name)
    for i, j, is_flipped in _find_candidate_pairs(decoded):
        if pair := _compare_records(decoded[i], decoded[j], is_flipped):
            pairs.append(pair)
    return sorted(pairs, key=lambda pair: -pair.similarity)


def group_duplicates(
    records: Sequence[ImageRecord], pairs: Sequence[DuplicatePair], *, max_fraction: float = 1.0
) -> list[list[ImageRecord]]:
    """Return the connected components of `records` under `pairs` (union-find), in input order.

    Except through identical files, no component exceeds `max_fraction` of the records with objects.
    Pairs are merged in order, so a long video is divided where its frames differ most.
    """
    parents = {record.name: record.name for record in records}
    sizes = {record.name: int(bool(record.labels)) for record in records}
    max_size = max_fraction * sum(sizes.values())

    def find_root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    for pair in pairs:
        if pair.first in parents and pair.second in parents:
            a, b = find_root(pair.first), find_root(pair.second)
            if a != b and (sizes[a] + sizes[b] <= max_size or pair.similarity == 1):
                parents[b], sizes[a] = a, sizes[a] + sizes[b]
    components = defaultdict(list)
    for record in records:
        components[find_root(record.name)].append(record)
    return list(components.values())


def _find_augmented_copies(records: Iterable[ImageRecord]) -> Iterator[DuplicatePair]:
    """Yield pairs that share a source image by name: `a_jpg.rf.HASH`, or `a_flip` beside `a`."""
    by_source = defaultdict(list)
    for record in records:
        export = tuple(part for part in record.path.parent.parts if part not in SPLIT_NAMES)
        by_source[export, _AUGMENTATION_SUFFIX.sub("", record.path.stem)].append(record)
    for (_, source), copies in by_source.items():
        stems = [record.path.stem for record in copies]
        # Splits may reuse one numbering, so an unmodified name must be unique.
        if stems.count(source) == 1 or all(".rf." in stem for stem in stems):
            yield from (
                DuplicatePair(copies[0].name, copy.name, 0.999, certain=True) for copy in copies[1:]
            )


def _find_candidate_pairs(records: Sequence[ImageRecord]) -> Iterator[tuple[int, int, bool]]:
    """Yield (i, j, is_flipped) for records that are adjacent or have similar DCT descriptors."""
    if (count := len(records)) < 2:
        return
    descriptors = np.array([_compute_dct_descriptor(record.thumbnail) for record in records])
    is_odd = np.arange(descriptors.shape[1]) % 2 == 1  # A horizontal flip negates these terms.
    _, split_ids = np.unique([record.split for record in records], return_inverse=True)
    adjacent = np.arange(count - 1) + np.array([[0], [1]])
    nearest = _find_nearest_neighbours(np.where(is_odd, abs(descriptors), descriptors), split_ids)
    edges = np.sort(np.hstack([adjacent, nearest]), 0)
    pairs = np.divmod(np.unique(edges[0] * count + edges[1]), count)
    for start in range(0, len(pairs[0]), _PAIR_BATCH_SIZE):
        i, j = (indices[start : start + _PAIR_BATCH_SIZE] for indices in pairs)
        products = descriptors[i] * descriptors[j]
        odd_sums = products[:, is_odd].sum(axis=1)
        similarities = products.sum(axis=1) + abs(odd_sums) - odd_sums
        keep, is_flipped = (i != j) & (similarities > _MIN_DESCRIPTOR_SIMILARITY), odd_sums < 0
        yield from zip(i[keep].tolist(), j[keep].tolist(), is_flipped[keep].tolist(), strict=True)


def _find_nearest_neighbours(points: np.ndarray, split_ids: np.ndarray) -> np.ndarray:
    """Return (2, k) indices that pair each point with its approximate neighbours in each split."""
    matches = []
    for leaf in _generate_leaves(points):
        for split_id in np.unique(split_ids[leaf]):
            others = leaf[split_ids[leaf] == split_id]
            similarities = points[leaf] @ points[others].T
            similarities[leaf[:, None] == others] = -1
            for _ in range(_NEIGHBOUR_COUNT):
                best = np.arange(len(leaf)), similarities.argmax(axis=1)
                matches.append((leaf, others[best[1]], similarities[best]))
                similarities[best] = -1
    i, j, similarities = map(np.concatenate, zip(*matches, strict=True))
    _, unique = np.unique(i * len(points) + j, return_index=True)
    positions = rank_within_groups(
        i[unique] * len(points) + split_ids[j[unique]], similarities[unique]
    )
    return np.array([i, j])[:, unique[positions < _NEIGHBOUR_COUNT]]


def _compute_dct_descriptor(thumbnail: np.ndarray) -> np.ndarray:
    """Return the lowest DCT terms as a unit vector, weighted by the root of their frequency."""
    terms = (cv2.dct(thumbnail.astype(np.float32))[:_DCT_SIZE, :_DCT_SIZE] * _DCT_WEIGHTS).ravel()
    return terms / max(float(np.linalg.norm(terms)), 1e-3)


def _generate_leaves(points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of `points` in each leaf of a seeded random projection forest."""
    rng = np.random.default_rng(0)
    nodes = [np.arange(len(points))] * (1 if len(points) <= _LEAF_SIZE else _TREE_COUNT)
    while nodes:
        if len(node := nodes.pop()) <= _LEAF_SIZE:
            yield node
        else:
            a, b = points[rng.choice(node, 2, replace=False)]
            nodes += np.array_split(node[np.argsort(points[node] @ (a - b), kind="stable")], 2)


def _compare_records(a: ImageRecord, b: ImageRecord, is_flipped: bool) -> DuplicatePair | None:
    """Return the pair if `a` and `b`, flipped if `is_flipped`, match in pixels and in boxes."""
    size, shares_class = len(a.thumbnail), not set(a.labels).isdisjoint(b.labels)
    b_thumbnail = cv2.flip(b.thumbnail, 1) if is_flipped else b.thumbnail
    max_difference = cv2.norm(a.thumbnail, b_thumbnail, cv2.NORM_INF)
    is_reencoded = max_difference <= _REENCODING_TOLERANCE < a.thumbnail.std()
    if (a.labels or b.labels) and not (shares_class or is_reencoded):
        return None
    a_boxes, b_boxes = (r.boxes * size / ([r.width, r.height] * 2) for r in (a, b))
    b_boxes = boxes.flip_boxes(b_boxes, size) if is_flipped else b_boxes
    # A copy may be labelled differently, but thumbnails cannot show that tiny objects are equal.
    if is_reencoded and boxes.compute_areas(np.vstack([a_boxes, b_boxes])).min(initial=np.inf) >= 4:
        return DuplicatePair(a.name, b.name, 0.999, certain=True)

    a_detail, b_detail = _normalise_contrast(a.thumbnail), _normalise_contrast(b_thumbnail)
    # On a uniform background, alignment would match any two objects of one class.
    is_textured = np.mean(np.abs(a_detail) > 0.25) > 0.4
    (dx, dy), _ = cv2.phaseCorrelate(b_detail, a_detail) if is_textured else ((0, 0), 0)
    if max(abs(dx), abs(dy)) > size / 4:
        return None
    b_detail[:] = cv2.warpAffine(b_detail, np.array([[1, 0, dx], [0, 1, dy]], float), (size, size))
    valid = b_detail != 0
    correlation = _compute_correlation(a_detail[valid], b_detail[valid])
    if correlation < _MIN_CORRELATION:
        return None
    if not (a.labels or b.labels):
        return DuplicatePair(
            a.name, b.name, min(correlation, 0.998), correlation >= _CERTAIN_CORRELATION
        )

    margin = np.array([-0.5, -0.5, 0.5, 0.5])  # The precision of the alignment.
    a_boxes, b_boxes = a_boxes + margin, b_boxes + margin + [dx, dy, dx, dy]
    ious = _compute_best_ious(a_boxes, b_boxes, a.labels + b.labels, size)
    if ious.mean() < _MIN_MEAN_IOU:
        return None
    foreground = np.zeros_like(valid)
    for left, top, right, bottom in np.round(a_boxes).clip(0).astype(int):
        foreground[top:bottom, left:right] = valid[top:bottom, left:right]
    worst = min(correlation, _compute_correlation(a_detail[foreground], b_detail[foreground]))
    certain = worst >= _CERTAIN_CORRELATION and ious.min() >= _CERTAIN_IOU
    return DuplicatePair(
        a.name, b.name, min(correlation * float(ious.mean()), 0.998), bool(certain)
    )


def _normalise_contrast(thumbnail: np.ndarray) -> np.ndarray:
    """Return the difference of Gaussians of `thumbnail`, divided by its local RMS."""
    grey = thumbnail.astype(np.float32)
    fine, coarse = _create_blur_matrix(len(grey), 0.6), _create_blur_matrix(len(grey), 2)
    detail = fine @ grey @ fine.T - coarse @ grey @ coarse.T
    return detail / np.sqrt(coarse @ (detail * detail) @ coarse.T + _NOISE_LEVEL**2)


@cache
def _create_blur_matrix(size: int, sigma: float) -> np.ndarray:
    """Return the matrix that blurs columns, which at this size is faster than a convolution."""
    return cv2.GaussianBlur(np.eye(size, dtype=np.float32), (1, 0), sigmaX=sigma, sigmaY=sigma)


def _compute_correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-3))


def _compute_best_ious(
    a: np.ndarray, b: np.ndarray, labels: Sequence[str], size: int
) -> np.ndarray:
    """Return each box's best IoU with a box of its class in the other set, for `a` then `b`."""
    _, class_ids = np.unique(labels, return_inverse=True)
    shifted = np.vstack([a, b]) + 2 * size * class_ids[:, None]  # Classes cannot overlap.
    i, j, _, ious, _ = boxes.find_overlaps(shifted[: len(a)], shifted[len(a) :])
    best = np.zeros(len(shifted))
    np.maximum.at(best, np.append(i, j + len(a)), np.tile(ious, 2))
    return best
