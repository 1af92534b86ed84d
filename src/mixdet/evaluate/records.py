"""The image records of an evaluation: name matching, EXIF and training images."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Protocol

from mixdet.data.paths import PathParts, PathSuffixIndex, compare_images, split_path
from mixdet.data.records import ImageRecord
from mixdet.errors import InputError
from mixdet.io.images import read_image_metadata
from mixdet.modeling.mixture import Mixture
from mixdet.ops.boxes import flip_boxes

_MAX_LISTED_ERRORS = 10
# Each EXIF orientation is a subset of these three operations, in this order.
_FLIPS_X, _FLIPS_Y, _SWAPS_AXES = {2, 3, 7, 8}, {3, 4, 6, 7}, {5, 6, 7, 8}
_TRANSPOSED = [1, 0, 3, 2]


class _NamedImage(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def path(self) -> Path: ...


def match_image_names[T: _NamedImage](
    names: Iterable[str],
    records: Sequence[T],
    *,
    skip_unknown: bool = False,
    hint: str = "--skip-unknown omits it",
) -> dict[str, T]:
    """Return the record of each of `names`, which are paths, file names or stems.

    Ambiguous names, two names for one record and, without `skip_unknown`, unknown names raise one
    InputError. `hint` is the remedy that it gives for an unknown name.
    """

    @cache
    def index_real_paths() -> dict[str, list[T]]:
        index = defaultdict(list)
        for record in records:
            index[os.path.realpath(record.path)].append(record)
        return index

    @cache
    def index_suffixes() -> PathSuffixIndex[T]:
        return PathSuffixIndex((record, _list_aliases(record)) for record in records)

    def find_candidates(name: str) -> list[T]:
        is_file = os.path.isfile(name)  # noqa: PTH113 - Path.is_file raises on over-long names
        if is_file and (same_file := index_real_paths().get(os.path.realpath(name))):
            return same_file
        # Suffixes survive moving the dataset. An existing file must also have the same content.
        return [
            record
            for record in index_suffixes().find_matches(split_path(name))
            if not (is_file and record.path.is_file()) or compare_images(Path(name), record.path)
        ]

    matched: dict[T, str] = {}
    errors = []
    for name in dict.fromkeys(names):
        match find_candidates(name):
            case [] if not skip_unknown:
                errors.append(f"{name}: not in the dataset ({hint})")
            case [record] if record in matched:
                errors.append(f"{name}: matches {record.path}, as {matched[record]} does")
            case [record]:
                matched[record] = name
            case [first, second, *_]:
                errors.append(f"{name}: could be {first.path} or {second.path}; add its directory")
    if errors:
        heading = f"{len(errors)} of the images cannot be matched to the labels:"
        ellipsis = ["..."] if len(errors) > _MAX_LISTED_ERRORS else []
        raise InputError("\n  ".join([heading, *errors[:_MAX_LISTED_ERRORS], *ellipsis]))
    return {name: record for record, name in matched.items()}


def _list_aliases(record: _NamedImage) -> list[PathParts]:
    """Return the path of `record`, the same without its extension, and its name."""
    path = split_path(record.path.absolute())
    return [path, (*path[:-1], path[-1].removesuffix(record.path.suffix)), split_path(record.name)]


def apply_exif_orientation(record: ImageRecord) -> ImageRecord:
    """Return `record` with its boxes and size in the EXIF orientation that a detector sees."""
    if record.exif_applied:
        return record
    orientation = read_image_metadata(record.path, decode=False).orientation
    boxes, width, height = record.boxes, record.width, record.height
    if orientation in _FLIPS_X:
        boxes = flip_boxes(boxes, width)
    if orientation in _FLIPS_Y:
        boxes = flip_boxes(boxes[:, _TRANSPOSED], height)[:, _TRANSPOSED]
    if orientation in _SWAPS_AXES:
        boxes, width, height = boxes[:, _TRANSPOSED], height, width
    return replace(record, boxes=boxes, width=width, height=height, exif_applied=True)


_DIGEST_LENGTH = 12


def encode_image_digests(records: Iterable[ImageRecord]) -> str:
    """Return the value of `Mixture.training["image_digests"]` for the training `records`."""
    return " ".join(sorted({record.digest[:_DIGEST_LENGTH] for record in records}))


def find_training_images(
    mixtures: Sequence[Mixture], records: Sequence[ImageRecord]
) -> set[ImageRecord] | None:
    """Return the `records` that the model `mixtures` was trained on, or None if that is unknown.

    Images are matched by content. A model without digests stores only the size of its training
    set: it counts as trained on train and val if these have the same box count in every class.
    """
    metadata = [mixture.training for mixture in mixtures]
    if digests := set(" ".join(item.get("image_digests", "") for item in metadata).split()):
        return {record for record in records if record.digest[:_DIGEST_LENGTH] in digests}
    trainval = {record for record in records if record.split != "test"}
    box_counts = Counter(
        label for record in trainval for label in compress(record.labels, ~record.difficult)
    )
    size_matches = (
        (size := mixture.training.get("data"))
        and size["objects"] == box_counts[mixture.label]
        and size["pictures"] >= len(trainval)  # `--negatives` adds images without boxes.
        for mixture in mixtures
    )
    return trainval if mixtures and all(size_matches) else None
