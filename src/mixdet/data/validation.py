"""Validation: merging the raw records of one image, and checking them against its file."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mixdet.data.parsing import RawRecord, ValidationIssue
from mixdet.data.paths import normalise_name
from mixdet.data.records import SPLITS, ImageRecord
from mixdet.data.splits import resolve_split_conflict
from mixdet.io.files import FileError
from mixdet.io.images import ImageMetadata, read_image_metadata
from mixdet.ops import boxes

MIN_BOX_SIZE = 2
_CLIP_TOLERANCE = 2
"""Pixels by which tools' conventions differ. Clipping up to this is not reported."""
_SAME_OBJECT_IOU = 0.5
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def merge_records(
    raw_records: Sequence[RawRecord], errors: Sequence[ValidationIssue]
) -> tuple[list[RawRecord], list[ValidationIssue]]:
    """Return one record per image, with the union of its boxes, and the issues of merging."""
    by_image, merged, issues = defaultdict(list), [], []
    for record in raw_records:
        by_image[record.image].append(record)
    image_counts = Counter(record.source for record in raw_records)
    # An invalid file with an image's stem may hold more of its boxes, such as another class's.
    invalid_stems = {normalise_name(error.file.stem) for error in errors}
    for image, (union, *others) in by_image.items():
        for record in others:
            if message := _find_conflict(union, record, is_list=image_counts[record.source] > 1):
                issues.append(ValidationIssue(record.source, message, fatal=True))
                break
            split = resolve_split_conflict([union.split, record.split])
            if union.split != record.split or _get_common_labels(union, record):
                message = f"{image.name!r} is also listed in '{union.source}'; used once, for"
                issues.append(
                    ValidationIssue(record.source, f"{message} {split or 'train'}, with all boxes")
                )
            known = {(a.label, a.box) for a in union.annotations}
            added = [a for a in record.annotations if (a.label, a.box) not in known]
            union = replace(union, split=split, annotations=union.annotations + added)
        else:
            incomplete = any(record.incomplete for record in by_image[image])
            merged.append(
                replace(union, incomplete=incomplete or normalise_name(image.stem) in invalid_stems)
            )
    return merged, issues


def _get_common_labels(first: RawRecord, second: RawRecord) -> set[str]:
    return {a.label for a in first.annotations} & {a.label for a in second.annotations}


def _find_conflict(first: RawRecord, second: RawRecord, *, is_list: bool) -> str | None:
    """Return an error message if the records are of two images, or two versions of the labels."""
    name = first.image.name
    first_set, second_set = ({(a.label, a.box) for a in r.annotations} for r in (first, second))
    if first.source == second.source:
        if first.key == second.key or first_set == second_set:
            return None
        message = f"{first.key} and {second.key} both name the file {name!r}, with different boxes"
        return f"{message}; if they are two images, give each a distinct path"
    differences = first_set - second_set, second_set - first_set
    for label in _get_common_labels(first, second):
        a, b = (np.nan_to_num([box for key, box in items if key == label]) for items in differences)
        # Multi-image files may each hold some of an image's boxes, but of different objects.
        if (
            len(a)
            and len(b)
            and (not is_list or boxes.find_best_overlaps(a, b)[0].max() > _SAME_OBJECT_IOU)
        ):
            return f"gives {name!r} other boxes than '{first.source}' does; keep the correct file"
    return None


def validate_record(
    raw: RawRecord, name: str, *, need_image: bool, decode: bool
) -> tuple[ImageRecord, list[ValidationIssue]]:
    """Return the record `name` with the valid boxes of `raw`, and a warning for each repair.

    Raises FileError if the image is not of the declared size or, with `need_image`, unreadable.
    """
    if CONTROL_CHARACTER.search(str(raw.image)):
        raise FileError(raw.image, "its path is not UTF-8, or has a control character; rename it")
    metadata = _read_metadata(raw, need_image, decode)
    exif_applied, issues = _infer_exif_applied(raw, metadata)
    width, height = metadata.display_size if exif_applied else metadata.stored_size
    if metadata.page_count > 1:
        message = f"has {metadata.page_count} pages or frames; its labels are applied to the first"
        issues.append(ValidationIssue(raw.image, message))

    corners = np.array([a.box for a in raw.annotations], dtype=float).reshape(-1, 2, 2)
    corners[[a.normalised for a in raw.annotations]] *= [width, height]
    unclipped = np.sort(corners, axis=1).reshape(-1, 4)  # A box may be dragged from any corner.
    clipped = boxes.clip_boxes(unclipped, width, height)

    image_box = np.array([0.0, 0.0, width, height])
    ignore_regions, repeated = [image_box] if raw.incomplete else [], set()
    kept: dict[tuple[object, ...], int] = {}
    # On four numbers, Python floats are ten times faster than numpy.
    rows = zip(raw.annotations, unclipped.tolist(), clipped.tolist(), strict=True)
    for i, (annotation, box, clipped_box) in enumerate(rows):
        label = annotation.label.strip()
        key = (label, annotation.difficult, *clipped_box)
        subject = f"{annotation.location} ({label!r})" if label else annotation.location
        if error := annotation.error or _find_box_error(label, box, clipped_box):
            ignore_regions.append(_compute_ignore_region(unclipped[i], image_box))
        if error or key in kept:
            message = f"{subject} {error or 'repeats an earlier box'}; skipped"
            issues.append(ValidationIssue(raw.source, message, skipped_box=True))
            repeated.add(key)
            continue
        kept[key] = i
        if box != clipped_box and np.abs(unclipped[i] - clipped[i]).max() > _CLIP_TOLERANCE:
            message = f"{subject} extends outside the {width}x{height} image; clipped"
            issues.append(ValidationIssue(raw.source, message))

    annotations = [raw.annotations[i] for i in kept.values()]
    record = ImageRecord(
        name=name,
        path=raw.image,
        split=raw.split if raw.split in SPLITS else "train",
        width=width,
        height=height,
        exif_applied=exif_applied,
        digest=metadata.digest,
        boxes=clipped[list(kept.values())],
        labels=tuple(annotation.label.strip() for annotation in annotations),
        difficult=np.array([annotation.difficult for annotation in annotations], dtype=bool),
        truncated=np.array([annotation.truncated for annotation in annotations], dtype=bool),
        crowd=np.array([annotation.crowd for annotation in annotations], dtype=bool),
        ignore_regions=np.reshape(ignore_regions, (-1, 4)),
        thumbnail=metadata.thumbnail,
        repeated_indices=np.flatnonzero([key in repeated for key in kept]),
    )
    return record, issues


def _compute_ignore_region(box: np.ndarray, image_box: np.ndarray) -> np.ndarray:
    """Return the skipped `box` padded, or `image_box` if it is NaN, outside or in fractions."""
    region = boxes.clip_boxes(box + MIN_BOX_SIZE * np.array([-1, -1, 1, 1]), *image_box[2:])
    return (
        region
        if boxes.compute_areas(region) > 0 and 1 < np.abs(box).max() < math.inf
        else image_box
    )


def _read_metadata(raw: RawRecord, need_image: bool, decode: bool) -> ImageMetadata:
    """Return the image's metadata. Without `need_image`, fall back on the annotation's size."""
    try:
        if not raw.image.exists(follow_symlinks=False):
            raise FileError(raw.source, f"its image {raw.image.name!r} was not found")
        return read_image_metadata(raw.image, decode=decode)
    except FileError:
        if decode and not need_image:
            return _read_metadata(raw, need_image, decode=False)
        is_normalised = any(annotation.normalised for annotation in raw.annotations)
        if need_image or (is_normalised and not _get_declared_size(raw)):
            raise
    corners = [a.box[2:] for a in raw.annotations if np.isfinite(a.box).all()]
    width, height = _get_declared_size(raw) or map(math.ceil, np.max([(1, 1), *corners], axis=0))
    return ImageMetadata((width, height), orientation=1, digest="")


def _get_declared_size(raw: RawRecord) -> tuple[int, int] | None:
    if raw.size is None or not all(1 <= side < math.inf for side in raw.size):
        return None
    return round(raw.size[0]), round(raw.size[1])


def _infer_exif_applied(
    raw: RawRecord, metadata: ImageMetadata
) -> tuple[bool, list[ValidationIssue]]:
    """Return whether the boxes were drawn after EXIF rotation, by the declared size, and issues."""
    declared, issues = _get_declared_size(raw), []
    if declared and declared not in (metadata.display_size, metadata.stored_size):
        template = "declares {}x{} pixels, but {!r} has {}x{}; was it resized or rotated since?"
        raise FileError(
            raw.source, template.format(*declared, raw.image.name, *metadata.display_size)
        )
    if raw.size is not None and 0 in raw.size:
        message = f"declares the size of {raw.image.name!r} as 0; read from the image"
        issues.append(ValidationIssue(raw.source, message))
    if declared and metadata.display_size != metadata.stored_size:
        return raw.exif_applied or declared == metadata.display_size, issues
    if metadata.orientation != 1 and raw.annotations and not raw.exif_applied:
        message = "has an EXIF rotation, and its annotation does not show whether the boxes were"
        issues.append(
            ValidationIssue(raw.image, f"{message} drawn before or after it; assuming after")
        )
    return True, issues


def _find_box_error(label: str, box: list[float], clipped_box: list[float]) -> str | None:
    if not label:
        return "has no class name"
    if CONTROL_CHARACTER.search(label):
        return "has a class name with a line break or another control character"
    if not all(map(math.isfinite, box)):
        return "has a coordinate that is missing or not a number (such as 12 or 12.5)"
    if min(box[2] - box[0], box[3] - box[1]) < MIN_BOX_SIZE:
        return f"is under {MIN_BOX_SIZE} pixels wide or high"
    if min(clipped_box[2] - clipped_box[0], clipped_box[3] - clipped_box[1]) < MIN_BOX_SIZE:
        return "lies outside the image"
    return None
