"""Finding the overlapping pairs of detections and objects, the input of every metric."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.errors import InputError
from mixdet.evaluate.table import DetectionTable
from mixdet.ops import boxes as geometry

_MAX_DENSE_OBJECTS = 24
"""Groups with at most this many objects are compared exhaustively, vectorised across groups."""

type IndexPairs = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Detection indices, object indices, and one value per pair."""


@dataclass(frozen=True, eq=False)
class GroupedBoxes:
    """n boxes, sorted by class. A group is the boxes of one class in one image."""

    class_indices: np.ndarray
    image_indices: np.ndarray
    boxes: np.ndarray

    @property
    def group_ids(self) -> np.ndarray:
        """(n,) ids that sort by class, then by image."""
        return self.class_indices.astype(np.int64) << 32 | self.image_indices

    def get_class_slice(self, class_index: int) -> slice:
        return slice(*np.searchsorted(self.class_indices, [class_index, class_index + 1]))


@dataclass(frozen=True, eq=False)
class MatchCandidates:
    """n detections sorted by class and descending score; m objects sorted by class and image."""

    labels: Sequence[str]
    detections: GroupedBoxes
    rows: np.ndarray
    """(n,) each detection's row in the table."""
    scores: np.ndarray
    objects: GroupedBoxes
    difficult: np.ndarray
    """(m,) bool, including crowds."""
    crowd: np.ndarray
    pairs: IndexPairs
    """The result of `find_candidate_pairs`."""


def find_match_candidates(
    records: Sequence[ImageRecord],
    table: DetectionTable,
    labels: Sequence[str],
    min_iou: float = geometry.MATCH_IOU_THRESHOLD,
) -> MatchCandidates:
    """Return the candidates for `labels`, for matching at an IoU of `min_iou` or more.

    A detection outside `records` raises an InputError.
    """
    label_indices = {label: i for i, label in enumerate(labels)}
    classes = np.array([label_indices.get(label, -1) for label in table.labels], dtype=int)
    rows = _sort_by_class(classes, -table.scores)
    name_indices = {record.name: i for i, record in enumerate(records)}
    images = np.array([name_indices.get(name, -1) for name in table.images[rows].tolist()], int)
    if (images < 0).any():
        name = table.images[rows[images.argmin()]]
        raise InputError(f"image {name!r} has detections but is not among those evaluated")
    detections = GroupedBoxes(classes[rows], images, table.boxes[rows])

    object_labels = chain.from_iterable(record.labels for record in records)
    classes = np.array([label_indices.get(label, -1) for label in object_labels], dtype=int)
    images = np.repeat(np.arange(len(records)), [len(record.labels) for record in records])
    order = _sort_by_class(classes, images)
    boxes = np.concatenate([np.zeros((0, 4)), *(record.boxes for record in records)])[order]
    difficult = np.concatenate([[], *(record.difficult for record in records)])[order].astype(bool)
    crowd = np.concatenate([[], *(record.crowd for record in records)])[order].astype(bool)
    objects = GroupedBoxes(classes[order], images[order], boxes)

    pairs, scores = find_candidate_pairs(detections, objects, crowd, min_iou), table.scores[rows]
    difficult |= crowd
    return MatchCandidates(labels, detections, rows, scores, objects, difficult, crowd, pairs)


def find_candidate_pairs(
    detections: GroupedBoxes, objects: GroupedBoxes, crowd: np.ndarray, min_iou: float
) -> IndexPairs:
    """Return each group's pairs that overlap by `min_iou` or more, unordered, with that overlap.

    The overlap is the IoU or, for a `crowd` object, the intersection over the detection's area.
    """
    areas, object_areas = (
        geometry.compute_areas(detections.boxes),
        geometry.compute_areas(objects.boxes),
    )
    batches = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for i, j, intersections in _iterate_intersections(detections, objects):
        unions = areas[i] + object_areas[j] - intersections
        overlaps = intersections / np.where(crowd[j], areas[i], unions)
        mask = overlaps >= min_iou
        batches.append((i[mask], j[mask], overlaps[mask]))
    i, j, overlaps = map(np.concatenate, zip(*batches, strict=True))
    return i, j, overlaps


def _iterate_intersections(detections: GroupedBoxes, objects: GroupedBoxes) -> Iterator[IndexPairs]:
    """Yield batches of the intersecting pairs within each group, with their intersection areas."""
    group_ids, object_group_ids = detections.group_ids, objects.group_ids
    unique_ids, inverse = np.unique(group_ids, return_inverse=True)  # Sorted keys search faster.
    starts, stops = (np.searchsorted(object_group_ids, unique_ids + k)[inverse] for k in (0, 1))
    is_dense = stops - starts <= _MAX_DENSE_OBJECTS
    i = np.flatnonzero(is_dense)
    for offset in range(_MAX_DENSE_OBJECTS):
        i = i[starts[i] + offset < stops[i]]
        j = starts[i] + offset
        a, b = detections.boxes[i], objects.boxes[j]
        areas = geometry.compute_areas(
            np.hstack([np.maximum(a, b)[:, :2], np.minimum(a, b)[:, 2:]])
        )
        yield i[areas > 0], j[areas > 0], areas[areas > 0]

    sparse = np.flatnonzero(~is_dense)
    sparse = sparse[np.argsort(group_ids[sparse], kind="stable")]
    for group in np.split(sparse, np.unique(group_ids[sparse], return_index=True)[1])[1:]:
        start, stop = starts[group[0]], stops[group[0]]
        pairs = geometry.find_overlaps(detections.boxes[group], objects.boxes[start:stop])
        yield group[pairs.a_indices], start + pairs.b_indices, pairs.intersection_area


def _sort_by_class(class_indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the indices where `class_indices` >= 0, stably sorted by class and then by `keys`."""
    indices = np.flatnonzero(class_indices >= 0)
    return indices[np.lexsort((keys[indices], class_indices[indices]))]
