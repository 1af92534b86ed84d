"""The second stage's samples: selecting proposals and windows, and storing them between jobs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.features.patches import Patch, PatchExtractor
from mixdet.features.pyramid import Pyramid
from mixdet.features.sources import read_record_image
from mixdet.modeling.filter_bank import ScoredWindows
from mixdet.modeling.part_models import StructureKernel
from mixdet.modeling.proposals import Proposals
from mixdet.modeling.templates import TemplateBank
from mixdet.modeling.windows import compute_window_boxes, find_best_windows
from mixdet.ops import boxes as geometry
from mixdet.ops.boxes import MATCH_IOU_THRESHOLD
from mixdet.ops.columns import ColumnTable, rank_within_groups
from mixdet.training.negatives import is_background
from mixdet.utils import hdf5

BACKGROUND = -1

# These bound memory, at about 65 kB per patch.
MAX_NEGATIVES = 20_000
_MAX_POSITIVES = 10_000

_MIN_NESTED_FRACTION = 0.7
_MAX_MISLOCALISED_IOU = 0.4


@dataclass(frozen=True, eq=False)
class ProposalSamples(ColumnTable):
    """n proposals, each either background or matched to an object, in image order."""

    proposals: Proposals
    image_indices: np.ndarray
    object_ids: np.ndarray
    """(n,) the object's index among the positives of the class, or BACKGROUND."""
    ious: np.ndarray
    """(n,) IoU with that object."""
    box_offsets: np.ndarray
    """(n, 4) the object's box minus the proposal's box."""


@dataclass(frozen=True, eq=False)
class PlacedSamples(ColumnTable):
    """The n samples of one component, with parts placed: negatives and candidate positives."""

    features: np.ndarray
    """(n, length) object vectors."""
    object_ids: np.ndarray
    """(n,) as in `ProposalSamples`."""
    scores: np.ndarray
    """(n,) scores of the linear part model."""

    @property
    def background_rows(self) -> np.ndarray:
        return np.flatnonzero(self.object_ids == BACKGROUND)


def select_samples(
    records: Sequence[ImageRecord],
    proposals: Sequence[Proposals],
    label: str,
    negative_names: set[str],
    max_proposals: int,
) -> ProposalSamples:
    """Return the hard negatives and matches among the top `max_proposals` of each record."""
    id_offsets = np.cumsum([0, *(len(record.get_positives(label)) for record in records)])
    selected, columns = [], []
    for index, (record, image_proposals) in enumerate(zip(records, proposals, strict=True)):
        top = image_proposals[:max_proposals]
        boxes = geometry.clip_boxes(top.windows, record.width, record.height)
        # An extra empty box keeps argmax defined for an image without objects.
        targets = np.vstack([record.get_positives(label), np.zeros(4)])
        ious = geometry.compute_iou(boxes, targets)
        nearest, best_ious = ious.argmax(axis=1), ious.max(axis=1)
        is_matched = best_ious >= geometry.MATCH_IOU_THRESHOLD
        is_negative = is_background(boxes, record, label) & (record.name in negative_names)
        is_used = is_matched | is_negative | _is_mislocalised(boxes, record, label)
        object_ids = np.where(is_matched, id_offsets[index] + nearest, BACKGROUND)
        selected.append(top[is_used])
        row = np.full(len(boxes), index), object_ids, best_ious, targets[nearest] - top.boxes
        columns.append([column[is_used] for column in row])
    samples = ProposalSamples(
        Proposals.concatenate_rows(selected), *map(np.concatenate, zip(*columns, strict=True))
    )
    return samples[_limit_samples(samples)]


def extract_patches(
    records: Sequence[ImageRecord],
    samples: ProposalSamples,
    shapes: Sequence[tuple[int, ...]],
    read_image: Callable[[ImageRecord], np.ndarray] = read_record_image,
    *,
    multiscale: bool,
) -> list[Patch]:
    """Return the feature patch of each sample. `shapes` are those of the root filters."""
    patches = []
    for index in np.unique(samples.image_indices):
        extractor = PatchExtractor(read_image(records[index]), multiscale=multiscale)
        proposals = samples.proposals[samples.image_indices == index]
        rows = zip(proposals.windows, proposals.components, proposals.mirrored, strict=True)
        patches += [
            extractor(window, shapes[component], mirrored) for window, component, mirrored in rows
        ]
    return patches


def _is_mislocalised(boxes: np.ndarray, record: ImageRecord, label: str) -> np.ndarray:
    """Return a mask of the `boxes` that contain or lie inside an object but match none.

    Such a box is a false positive even in an image that is not exhaustively labelled.
    """
    objects = record.get_positives(label)
    min_areas = np.minimum(geometry.compute_areas(boxes)[:, None], geometry.compute_areas(objects))
    is_nested = geometry.compute_intersections(boxes, objects) > _MIN_NESTED_FRACTION * min_areas
    is_matched = geometry.compute_iou(boxes, record.get_boxes(label)) > _MAX_MISLOCALISED_IOU
    return is_nested.any(axis=1) & ~is_matched.any(axis=1)


def _limit_samples(samples: ProposalSamples) -> np.ndarray:
    """Return the indices of the hardest negatives, and of the positives by per-object IoU rank."""
    negatives = np.flatnonzero(samples.object_ids == BACKGROUND)
    hardest = np.argsort(-samples.proposals.scores[negatives], kind="stable")[:MAX_NEGATIVES]
    positives = np.flatnonzero(samples.object_ids != BACKGROUND)
    iou_ranks = rank_within_groups(samples.object_ids, samples.ious)[positives]
    closest = np.argsort(iou_ranks, kind="stable")[:_MAX_POSITIVES]
    return np.sort(np.concatenate([negatives[hardest], positives[closest]]))


def select_classification_windows(
    record: ImageRecord,
    label: str,
    pyramid: Pyramid,
    templates: TemplateBank,
    rng: np.random.Generator,
) -> Proposals:
    """Return the fixed windows for window AP: one per object, or a random one if there is none.

    A random window that falls on an ignore region is dropped.
    """
    if label in record.labels:
        windows = _match_windows(record.get_positives(label), pyramid, templates)
    else:
        windows = _sample_window(pyramid, templates, rng)
        boxes = compute_window_boxes(
            pyramid, windows.cells, templates.anchor_offsets[windows.filters]
        )
        windows = windows[is_background(boxes, record, label)]
    return Proposals.from_windows(pyramid, windows, templates.anchor_offsets, templates.flip_count)


def _match_windows(boxes: np.ndarray, pyramid: Pyramid, templates: TemplateBank) -> ScoredWindows:
    """Return the top-scoring window that matches each of `boxes` by IoU, where one exists."""
    scores = templates.bank.compute_scores(pyramid)
    windows = ScoredWindows(
        np.zeros(len(boxes), int), np.zeros(len(boxes), int), np.zeros(len(boxes))
    )
    for i, box in enumerate(boxes):
        best, cells = find_best_windows(
            pyramid, scores, templates.anchor_offsets, box, MATCH_IOU_THRESHOLD
        )
        index = best.argmax()
        windows.cells[i], windows.filters[i], windows.scores[i] = cells[index], index, best[index]
    return windows[windows.scores > -np.inf]


def _sample_window(
    pyramid: Pyramid, templates: TemplateBank, rng: np.random.Generator
) -> ScoredWindows:
    """Return the top-scoring filter at a cell drawn uniformly from `pyramid`."""
    cells = rng.integers(1, len(pyramid.cells), 1)
    levels, _, _ = pyramid.locate_cells(cells)
    scores = templates.bank.compute_scores(pyramid.select_levels(levels))[:, cells].ravel()
    return ScoredWindows(cells, scores.argmax(0, keepdims=True), scores.max(keepdims=True))


def save_proposals(path: Path, proposals: Sequence[Proposals]) -> None:
    columns = vars(Proposals.concatenate_rows(proposals)) if proposals else {}
    hdf5.save_artifact(
        path, "proposals", {"counts": [len(item.scores) for item in proposals], **columns}
    )


def load_proposals(path: Path) -> list[Proposals]:
    """Return the proposals of each image of a split, in the order of the dataset index."""
    columns = hdf5.load_artifact(path, "proposals")
    bounds = np.cumsum([0, *columns.pop("counts")])
    return [Proposals(**columns)[slice(*ends)] for ends in pairwise(bounds)]


def save_placed_samples(path: Path, by_component: Mapping[int, PlacedSamples]) -> None:
    hdf5.save_artifact(
        path, "objects", {key: vars(samples) for key, samples in by_component.items()}
    )


def load_placed_samples(path: Path) -> dict[int, PlacedSamples]:
    return {
        int(key): PlacedSamples(**item) for key, item in hdf5.load_artifact(path, "objects").items()
    }


def save_kernels(path: Path, by_component: Mapping[int, StructureKernel]) -> None:
    hdf5.save_artifact(path, "kernels", {key: vars(kernel) for key, kernel in by_component.items()})


def load_kernels(path: Path) -> dict[int, StructureKernel]:
    return {
        int(key): StructureKernel(**item)
        for key, item in hdf5.load_artifact(path, "kernels").items()
    }
