"""Label errors that rules find without a model: repeated boxes, duplicates and misspellings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import partial

import numpy as np

from mixdet.audit.findings import Finding, FindingKind, get_image_box
from mixdet.data.duplicates import DuplicatePair, group_duplicates
from mixdet.data.records import ImageRecord
from mixdet.ops import boxes as geometry

# From the IoU that two distinct objects rarely reach, to one that they never do.
_REPEAT_IOU_RANGE = 0.6, 0.9
# One wrong letter in four is a typo; one in three, as in cat and car, is another word.
_MIN_NAME_SIMILARITY = 0.75
_MIN_FREQUENCY_RATIO = 4
_MISSPELLING_SCORE = 0.9


def find_repeated_boxes(record: ImageRecord) -> Iterator[Finding]:
    """Yield the boxes that overlap an earlier one. Pairs of different classes score lower."""
    boxes, labels = record.boxes, record.labels
    later, earlier, _, ious, _ = geometry.find_overlaps(boxes, boxes)
    is_repeat = (later > earlier) & (ious > _REPEAT_IOU_RANGE[0])
    is_repeat &= record.crowd[later] == record.crowd[earlier]
    originals = {index: (index, 1.0) for index in record.repeated_indices}
    for pair_index in np.flatnonzero(is_repeat)[np.argsort(-ious[is_repeat])]:
        originals.setdefault(later[pair_index], (earlier[pair_index], ious[pair_index]))
    for i, (j, iou) in originals.items():
        score = np.interp(iou, _REPEAT_IOU_RANGE, [0, 1 if labels[i] == labels[j] else 0.7])
        reason = f"This “{labels[i]}” overlaps a box of “{labels[j]}” (IoU {iou:.2f})."
        yield Finding(
            FindingKind.REPEATED_BOX, record, boxes[i], labels[i], score, reason, other_box=boxes[j]
        )


def find_duplicate_images(
    records: Sequence[ImageRecord], pairs: Sequence[DuplicatePair]
) -> Iterator[Finding]:
    """Yield one finding per group of near-duplicate `pairs`, for its highest-scoring pair."""
    for first, *others in group_duplicates(records, [pair for pair in pairs if pair.certain]):
        if others:
            other = max(others, key=partial(_score_duplicate, first))
            score, detail = _score_duplicate(first, other)
            reason = f"One of {1 + len(others)} images that are nearly the same{detail}."
            kind, box = FindingKind.NEAR_DUPLICATE, get_image_box(other)
            yield Finding(kind, other, box, None, score, reason, other_record=first)


def _score_duplicate(first: ImageRecord, second: ImageRecord) -> tuple[float, str]:
    """Return the score of a duplicate pair, and a clause that explains it."""
    if Counter(first.labels) != Counter(second.labels):
        return 0.8, ", but have different labels"
    if first.split != second.split:
        return 0.6, f", in both {first.split} and {second.split}"
    return 0.4, ""


def suggest_corrections(records: Sequence[ImageRecord], distinct: Container[str]) -> dict[str, str]:
    """Return {misspelt class name: the more frequent name that it resembles}.

    A name in `distinct` is corrected only if it differs in nothing but case and separators.
    """
    counts = Counter(label for record in records for label in record.labels)
    corrections = {}
    labels_by_key: dict[str, str] = {}
    for label, count in counts.most_common():
        key = re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", label).casefold())
        candidates = [
            other_key
            for other_key, other_label in labels_by_key.items()
            if counts[other_label] >= _MIN_FREQUENCY_RATIO * count
            and re.findall(r"\d+", other_key) == re.findall(r"\d+", key)
        ]
        similar_keys = get_close_matches(key, candidates, 1, _MIN_NAME_SIMILARITY)
        if key in labels_by_key:
            corrections[label] = labels_by_key[key]
        elif similar_keys and label not in distinct:
            corrections[label] = labels_by_key[similar_keys[0]]
        else:
            labels_by_key[key] = label
    return corrections


def find_misspelt_classes(
    records: Sequence[ImageRecord], corrections: Mapping[str, str]
) -> Iterator[Finding]:
    """Yield one finding for each of `corrections`, at the first box with the misspelt name."""
    for label, correction in corrections.items():
        first = next(record for record in records if label in record.labels)
        box_count = sum(record.labels.count(label) for record in records)
        reason = f"“{label}” may be a misspelling of “{correction}”. Boxes with it: {box_count}."
        kind, box = FindingKind.MISSPELT_CLASS, first.get_boxes(label)[0]
        yield Finding(kind, first, box, label, _MISSPELLING_SCORE, reason, correction)
