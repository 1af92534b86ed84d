"""Split assignment: split list files, leakage removal, a stratified val split and k folds."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from mixdet.data.duplicates import DuplicatePair, group_duplicates, near_duplicates
from mixdet.data.parsing import ParseResult, RawRecord, ValidationIssue
from mixdet.data.paths import (
    SPLIT_NAMES,
    DatasetDirectory,
    PathParts,
    PathSuffixIndex,
    cache_by_path,
    normalise_name,
    parse_split_name,
    split_path,
)
from mixdet.data.records import ImageRecord
from mixdet.io.files import FileError, read_lines
from mixdet.io.images import is_image

VAL_FRACTION = 0.25
_MIN_VAL_FRACTION = 0.1
"""If fewer records than this lie outside the largest duplicate group, that group is divided."""
_LIST_DIRECTORIES = ("ImageSets/Main", "ImageSets", "splits", ".")
# A list's second column may hold the annotation's path, or a flag for a class.
_SECOND_COLUMNS = re.compile(r"(?<=\.\w{3})\s+\S+\.xml$"), re.compile(r"\s+-?[01]$")


def resolve_split_conflict(splits: Collection[str | None]) -> str | None:
    """Return the one of an image's `splits` that avoids leakage: test, then train, then val."""
    return next((split for split in ("test", "train", "val", "trainval") if split in splits), None)


def assign_splits(
    records: Sequence[ImageRecord], seed: int, dataset_path: Path
) -> tuple[list[ImageRecord], list[ValidationIssue]]:
    """Return `records` with a val split and without leakage, and warnings. Test is unchanged."""
    pairs = near_duplicates(records)
    records, test_issues = _remove_test_duplicates(records, pairs, dataset_path)
    records, val_issues = _move_val_duplicates(records, pairs)
    if not any(record.split == "val" for record in records):
        records = create_validation_split(records, seed, pairs)
        splits = {record.name: record.split for record in records}
        spans = ({splits.get(p.first), splits.get(p.second)} for p in pairs if p.certain)
        if any(span == {"train", "val"} for span in spans):
            message = "its images are so similar that val resembles train; test on another scene"
            val_issues.append(ValidationIssue(dataset_path, message))
    return records, test_issues + val_issues


def create_validation_split(
    records: Sequence[ImageRecord], seed: int, pairs: Sequence[DuplicatePair] = ()
) -> list[ImageRecord]:
    """Return `records` with a quarter of each class moved to val, keeping `pairs` together."""
    train = [record for record in records if record.split == "train"]
    random.Random(seed).shuffle(train)
    clusters = group_duplicates(train, pairs)
    sizes = [sum(bool(record.labels) for record in cluster) for cluster in clusters]
    if max(sizes, default=0) > (1 - _MIN_VAL_FRACTION) * sum(sizes):  # One video or static scene.
        clusters = group_duplicates(train, pairs, max_fraction=1 - VAL_FRACTION)
    counts = [_count_classes(cluster) for cluster in clusters]
    by_class = _index_by_class(counts)
    train_counts = {label: len(indices) for label, indices in by_class}
    is_val: dict[int, bool] = {}

    def assign_cluster(i: int, *, prefer_val: bool) -> bool:
        is_val[i] = prefer_val and all(train_counts[label] > 1 for label in counts[i] if label)
        for label in counts[i]:
            train_counts[label] -= is_val[i]
        return is_val[i]

    for label, indices in by_class:
        size = {i: counts[i][label] for i in indices}
        target = max(1, round(VAL_FRACTION * sum(size.values()))) if len(indices) > 1 else 0
        deficit = target - sum(size[i] for i in indices if is_val.get(i))
        unassigned = [i for i in indices if i not in is_val]
        for i in unassigned:
            deficit -= size[i] * assign_cluster(i, prefer_val=size[i] < 2 * deficit)
        if deficit == target > 0 and unassigned:  # Every cluster is too large.
            assign_cluster(min(unassigned, key=size.__getitem__), prefer_val=True)
    val = {record for i, cluster in enumerate(clusters) if is_val[i] for record in cluster}
    return [replace(record, split="val") if record in val else record for record in records]


def folds(
    records: Sequence[ImageRecord],
    count: int,
    seed: int = 0,
    pairs: Sequence[DuplicatePair] | None = None,
) -> list[list[ImageRecord]]:
    """Return `count` stratified folds of `records` that keep near-duplicates together.

    `pairs` is the result of `near_duplicates`, if known. With few records, a fold may be empty.
    """
    shuffled = random.Random(seed).sample(list(records), len(records))
    pairs = near_duplicates(records) if pairs is None else pairs
    clusters = sorted(
        group_duplicates(shuffled, pairs, max_fraction=1 / count), key=len, reverse=True
    )
    counts = [_count_classes(cluster) for cluster in clusters]
    fold_ids: dict[ImageRecord, int] = {}
    fold_counts: list[Counter[str]] = [Counter() for _ in range(count)]
    for label, indices in _index_by_class(counts):
        for i in indices:
            if clusters[i][0] not in fold_ids:
                _, _, fold = min((c[label], c.total(), k) for k, c in enumerate(fold_counts))
                fold_counts[fold] += counts[i]
                fold_ids |= dict.fromkeys(clusters[i], fold)
    return [[record for record in records if fold_ids[record] == fold] for fold in range(count)]


def _count_classes(records: list[ImageRecord]) -> Counter[str]:
    """Return the number of records with a non-difficult box of each class, or of none ("")."""
    label_sets = (sorted(set(compress(r.labels, ~r.difficult))) or [""] for r in records)
    return Counter(label for labels in label_sets for label in labels)


def _index_by_class(counts: Iterable[Counter[str]]) -> list[tuple[str, list[int]]]:
    """Return each class with the indices of the `counts` that have it, the rarest class first."""
    indices = defaultdict(list)
    for i, labels in enumerate(counts):
        for label in labels:
            indices[label].append(i)
    return sorted(indices.items(), key=lambda item: len(item[1]))


def _remove_test_duplicates(
    records: Sequence[ImageRecord], pairs: Sequence[DuplicatePair], dataset_path: Path
) -> tuple[list[ImageRecord], list[ValidationIssue]]:
    """Return `records` without the train and val near-duplicates of test images, and warnings."""
    test = {record.name: record for record in records if record.split == "test"}
    matches: dict[str, tuple[ImageRecord, float]] = {}
    for pair in pairs:
        for name, other in (pair.first, pair.second), (pair.second, pair.first):
            if pair.certain and other in test and name not in test:
                matches.setdefault(name, (test[other], pair.similarity))
    kept, issues = [], []
    if len(matches) > (len(records) - len(test)) / 2:
        identical = {name: match for name, match in matches.items() if match[1] == 1}
        if len(identical) < len(matches):
            message = "most training images resemble a test image, so test scores are optimistic"
            issues.append(ValidationIssue(dataset_path, message))
        matches = identical
    # Of identical files only the first has pairs with other images, so match by digest.
    by_digest = {r.digest or r.name: matches[r.name][0] for r in records if r.name in matches}
    for record in records:
        if record.name not in test and (duplicate := by_digest.get(record.digest or record.name)):
            message = f"a near-duplicate of the test image '{duplicate.path}'; excluded"
            issues.append(ValidationIssue(record.path, message))
        else:
            kept.append(record)
    return kept, issues


def _move_val_duplicates(
    records: Sequence[ImageRecord], pairs: Sequence[DuplicatePair]
) -> tuple[list[ImageRecord], list[ValidationIssue]]:
    """Move val's near-duplicates of train images to train, or all of val if over 2/3 are such."""
    trainval = [record for record in records if record.split != "test"]
    val = [record for record in trainval if record.split == "val"]
    messages: dict[ImageRecord, str] = {}
    for cluster in group_duplicates(trainval, [pair for pair in pairs if pair.certain]):
        if duplicate := next((record for record in cluster if record.split == "train"), None):
            message = f"a near-duplicate of the train image '{duplicate.path}'; moved to train"
            messages |= {record: message for record in cluster if record.split == "val"}
    if len(messages) > 2 / 3 * len(val):
        messages = dict.fromkeys(
            val, "in a val split that mostly duplicates train; val is resampled"
        )
    moved = [replace(r, split="train") if r in messages else r for r in records]
    return moved, [ValidationIssue(record.path, message) for record, message in messages.items()]


def apply_split_lists(
    results: list[ParseResult], directory: DatasetDirectory
) -> Iterator[ParseResult]:
    """Yield `results` with splits from the nearest lists, such as ImageSets/Main/test.txt."""

    @cache_by_path
    def find_nearest_lists(parent: Path) -> tuple[Path, ...]:
        is_near = len(parent.parts) > len(directory.root.parts) - 2 and parent != parent.parent
        lists = _find_split_lists(parent, directory)
        return lists or (find_nearest_lists(parent.parent) if is_near else ())

    by_lists = defaultdict(list)
    for result in results:
        if isinstance(result, RawRecord) and (lists := find_nearest_lists(result.source.parent)):
            by_lists[lists].append(result)
        else:
            yield result
    invalid = {_split_id(r.file)[-1] for r in results if isinstance(r, ValidationIssue) and r.fatal}
    for lists, records in by_lists.items():
        is_final = all(record.split_is_final for record in records)
        yield from records if is_final else _match_split_lists(lists, records, invalid, directory)


def _find_split_lists(parent: Path, directory: DatasetDirectory) -> tuple[Path, ...]:
    # Above the root only a devkit's lists count, for a data set that is a part of a devkit.
    for name in _LIST_DIRECTORIES[: None if parent.is_relative_to(directory.root) else 2]:
        path = directory.resolve_case_insensitive(parent / name)
        texts = (
            (f for f in directory.list_children(path) if f.suffix.lower() == ".txt") if path else ()
        )
        files = [
            f for f in texts if parse_split_name(f.stem) and not directory.has_image(None, f.stem)
        ]
        exact = [f for f in files if f.stem.lower() in SPLIT_NAMES]  # Excludes VOC's cat_train.txt.
        if files:
            return tuple(exact if exact and name == _LIST_DIRECTORIES[0] else files)
    return ()


def _match_split_lists(
    lists: Sequence[Path],
    records: list[RawRecord],
    invalid_stems: set[str],
    directory: DatasetDirectory,
) -> Iterator[ParseResult]:
    """Yield `records` with the splits of `lists`, and the issues of unmatched lines and records."""
    index = PathSuffixIndex(enumerate([_split_id(r.image), _split_id(r.source)] for r in records))
    listed_splits, has_train_list = defaultdict(set), False

    is_separate = [directory.is_in_other_batch(record.source, lists[0]) for record in records]

    def match_line(line: str, split: str) -> list[int]:
        """Return the best indices by path suffix, then by batch, directory split and depth."""
        candidates = (index.find_matches(_split_id(c.sub("", line))) for c in _SECOND_COLUMNS)
        costs = {
            i: (
                is_separate[i] or records[i].split_is_final,
                records[i].split not in (None, split),
                len(records[i].image.parts),
            )
            for i in next(filter(None, candidates), [])
        }
        min_cost = min(costs.values(), default=None)
        return [i for i, cost in costs.items() if cost == min_cost]

    for file in lists:
        split = str(parse_split_name(file.stem))
        try:
            matches = {line: match_line(line, split) for line in read_lines(file) if line}
        except FileError as error:
            yield ValidationIssue.from_error(error)
            continue
        for i in (i for indices in matches.values() for i in indices):
            listed_splits[i].add(split)
        has_train_list |= split.startswith("train") and any(matches.values())
        if file.is_relative_to(directory.input_directory) and not directory.is_single_file:
            unmatched = [line for line, indices in matches.items() if not indices]
            unknown = [line for line in unmatched if _split_id(line)[-1] not in invalid_stems]
            yield from _report_unknown_lines(file, len(matches), unknown)

    for i, record in enumerate(records):
        splits = set() if record.split_is_final else listed_splits[i]
        if "test" in splits and len(splits) > 1:
            yield ValidationIssue(
                record.source, "listed for both training and test; used for test only"
            )
        is_exempt = record.split_is_final or is_separate[i] or record.split in ("val", "test")
        if splits or is_exempt or not has_train_list:
            yield replace(record, split=resolve_split_conflict(splits) or record.split)
        else:
            file = record.source if record.source.stem == record.image.stem else record.image
            yield ValidationIssue(file, f"in none of the lists in '{lists[0].parent}'; excluded")


def _report_unknown_lines(
    file: Path, line_count: int, unknown: list[str]
) -> Iterator[ValidationIssue]:
    is_devkit = "imagesets" in map(str.lower, file.parts[-3:])
    if not line_count:
        yield ValidationIssue(file, "lists no images")
    elif len(unknown) < line_count:
        reason = "which has no annotation file" + ("" if is_devkit else "; excluded")
        yield from (
            ValidationIssue(file, f"lists {line!r}, {reason}", is_devkit) for line in unknown
        )
    # A file such as test_notes.txt need not be a list.
    elif is_devkit or file.stem.lower() in SPLIT_NAMES or is_image(Path(unknown[0])):
        message = f"none of its lines, such as {unknown[0][:80]!r}, names an annotated image"
        yield ValidationIssue(file, message, fatal=True)


def _split_id(stated: str | Path) -> PathParts:
    """Return the normalised components of an id or a path, without a known file extension."""
    *parents, name = split_path(str(stated).strip('"')) or [""]
    has_extension = is_image(path := Path(name)) or path.suffix.lower() in (".xml", ".json", ".txt")
    return tuple(map(normalise_name, (*parents, path.stem if has_extension else name)))
