"""Loading a data set: format detection, parsing, validation and split assignment."""

import math
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from lxml import etree

from mixdet.data.archive import locate_path, skip_top_directory
from mixdet.data.formats import (
    coco,
    csv_table,
    cvat,
    imglab,
    label_studio,
    labelme,
    pascal,
    voc,
    yolo,
)
from mixdet.data.parsing import ClassList, ParseResult, RawRecord, ValidationIssue, parse_number
from mixdet.data.paths import DatasetDirectory, compare_images
from mixdet.data.records import ImageRecord
from mixdet.data.splits import apply_split_lists, assign_splits
from mixdet.data.validation import CONTROL_CHARACTER, merge_records, validate_record
from mixdet.errors import InputError
from mixdet.io.files import FileError, read_json, read_xml, read_yaml
from mixdet.io.images import is_unsupported_image
from mixdet.utils.files import OutputKind, is_output


@dataclass(frozen=True)
class Dataset:
    """The valid records of the data set in the directory `root`, and its validation issues."""

    root: Path
    format: str
    pictures: list[ImageRecord]
    """Sorted by name, with absolute paths."""
    issues: list[ValidationIssue]
    image_ids: dict[str, int | str] = field(default_factory=dict)
    """For COCO JSON, each record's id in its annotation file, by record name."""
    category_ids: dict[str, int | str] = field(default_factory=dict)
    original_records: list[ImageRecord] = field(default_factory=list)
    """The records before val was created and near-duplicates were moved or excluded."""
    class_names: list[str] = field(default_factory=list)
    """The declared classes in id order, with or without boxes, then all other labels, sorted."""

    def contains_path(self, path: Path) -> bool:
        """Return whether `path` is inside `root`, where nothing may be written."""
        return path.resolve().is_relative_to(self.root.resolve())

    def raise_if_broken(self) -> None:
        """Raise one InputError that lists all fatal issues, if there are any."""
        if errors := [f"  {issue}" for issue in self.issues if issue.fatal]:
            heading = "Some files cannot be used. Fix them, or exclude them with --skip-broken:"
            raise InputError("\n".join([heading, *errors]))


def read_dataset(
    path: Path,
    *,
    seed: int = 0,
    skip_broken: bool = False,
    need_images: bool = True,
    only_test: bool = False,
) -> Dataset:
    """Return the data set at `path`, a directory, ZIP or annotation file. Raises if there is none.

    An invalid file is excluded and reported as an error, or with `skip_broken` as a warning. `seed`
    selects the val split if there is none. Without `need_images`, an image may be missing if its
    boxes are in pixels. With `only_test` as well, no image is decoded, so only the test split is
    guaranteed to equal that of `train`.
    """
    absolute_path = os.path.abspath(path)  # noqa: PTH100 (unlike resolve, it preserves symlinks)
    path = skip_top_directory(locate_path(absolute_path))
    if not path.exists():
        raise FileError(path, "no such file or directory")
    directory = DatasetDirectory(path)
    format_name, results = read_annotations(path, directory)
    issues = [result for result in results if isinstance(result, ValidationIssue)]
    raw_records = [result for result in results if isinstance(result, RawRecord)]
    class_lists = [result for result in results if isinstance(result, ClassList)]
    merged, conflicts = merge_records(raw_records, [issue for issue in issues if issue.fatal])
    issues += conflicts
    # An invalid file may be the one that annotates the remaining images.
    if path == directory.root and (skip_broken or not any(issue.fatal for issue in issues)):
        issues += _find_unannotated_images(directory, raw_records, issues)

    records, image_ids, decode = [], {}, need_images or not only_test
    for name, raw_record in sorted(zip(_create_record_names(merged), merged, strict=True)):
        try:
            record, warnings = validate_record(
                raw_record, name, need_image=need_images, decode=decode
            )
        except FileError as error:
            issues.append(ValidationIssue.from_error(error))
            continue
        records.append(record)
        issues += warnings
        if raw_record.image_id is not None:
            image_ids[name] = raw_record.image_id

    assigned, split_issues = assign_splits(records, seed, path)
    labels = sorted({label for record in records for label in record.labels})
    issues += split_issues + _find_similar_labels(path, labels)
    if skip_broken:
        issues = [
            ValidationIssue(i.file, f"{i.message}; skipped") if i.fatal else i for i in issues
        ]
    declared = [name.strip() for class_list in class_lists for name in class_list.names]
    declared = [name for name in declared if name and not CONTROL_CHARACTER.search(name)]
    return Dataset(
        root=directory.root,
        format=format_name,
        pictures=assigned,
        issues=sorted(issues, key=lambda issue: (not issue.fatal, issue.file)),
        image_ids=image_ids,
        category_ids=dict(item for c in class_lists for item in c.category_ids.items()),
        original_records=records,
        class_names=list(dict.fromkeys(declared + labels)),
    )


def _find_unannotated_images(
    directory: DatasetDirectory, raw_records: list[RawRecord], issues: list[ValidationIssue]
) -> list[ValidationIssue]:
    """Return a warning for each image without a record. It may show objects, so is no negative."""
    reported = {issue.file.stem for issue in issues}
    annotated = {record.image for record in raw_records}
    return [
        ValidationIssue(image, "has no annotation; excluded")
        for image in directory.images
        if image not in annotated and image.stem not in reported
    ] + [
        ValidationIssue(file, "has an unsupported image format; excluded. Export it as PNG or JPEG")
        for file in filter(is_unsupported_image, directory.files)
        if not directory.has_image(None, file.stem) and file not in annotated
    ]


def _create_record_names(raw_records: list[RawRecord]) -> list[str]:
    """Return the images' stems if they are unique, or else their paths from the common parent."""
    stems = [record.image.stem for record in raw_records]
    if len(set(stems)) == len(stems):
        return stems
    common = os.path.commonpath([record.image for record in raw_records])
    return [record.image.relative_to(common).as_posix() for record in raw_records]


def _find_similar_labels(path: Path, labels: list[str]) -> list[ValidationIssue]:
    """Return warnings for `labels` that differ only in case, spacing or Unicode normalisation."""
    by_key = defaultdict(list)
    for label in labels:
        by_key[*unicodedata.normalize("NFKC", label).casefold().split()].append(label)
    names = [" and ".join(map(ascii, group)) for group in by_key.values() if len(group) > 1]
    return [
        ValidationIssue(path, f"the classes {text} have similar names; not merged")
        for text in names
    ]


class AnnotationFormat(Protocol):
    """The interface of each module in `formats`."""

    NAME: str

    @property
    def SUFFIXES(self) -> tuple[str, ...]: ...

    def matches_content(self, content: Any) -> bool:
        """Return whether `content`, as loaded by `_LOADERS`, is in this format."""

    def read_files(self, files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
        """Yield the raw records, class lists and validation issues of `files`."""


FORMATS: tuple[AnnotationFormat, ...] = (
    *(voc, coco, yolo, imglab, pascal),
    *(cvat, labelme, label_studio, csv_table),
)
"""In order of precedence, for an image that is annotated in several formats."""

_LOADERS: dict[str, Callable[[Path], Any]] = {
    ".xml": read_xml,
    ".json": read_json,
    ".txt": pascal.load_text,
    **dict.fromkeys((".yaml", ".yml"), read_yaml),
    **dict.fromkeys(csv_table.SUFFIXES, csv_table.load_table),
}
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_IS_ARCHIVE = "is an archive, which must be extracted first"
_HOLDS_DETECTIONS = "holds detections with scores, not labels"


def read_annotations(path: Path, directory: DatasetDirectory) -> tuple[str, list[ParseResult]]:
    """Return the names of the formats at `path`, a file or a directory, and the parser output."""
    files = [path] if directory.is_single_file else directory.files
    if directory.is_single_file and yolo.NAMES_FILE.fullmatch(path.name):
        files = [file for file in directory.files if file.suffix.lower() == ".txt"]
    by_format, unrecognised, errors = _detect_formats(files)
    if not by_format and errors:
        return "unknown", list(errors)
    if not by_format:
        raise FileError(path, f"no annotations found. {_summarise_files(files, unrecognised)}")

    outputs = {f: list(f.read_files(by_format[f], directory)) for f in FORMATS if f in by_format}
    counts = {f: sum(isinstance(result, RawRecord) for result in outputs[f]) for f in outputs}
    # A few stray files must not take precedence over a complete data set.
    primary = next(f for f in outputs if 2 * counts[f] >= max(counts.values()))
    formats, results = [primary], outputs.pop(primary)
    for format, output in outputs.items():
        if combined := _add_batch(results, output, directory):
            formats, results = [*formats, format], combined
        else:
            message = f"is {format.NAME}, but adds no image to those read as {primary.NAME}"
            results.append(
                ValidationIssue(by_format[format][0], f"{message}; pass a file to read it")
            )

    suffixes = {suffix for format in formats for suffix in format.SUFFIXES}
    results += [error for error in errors if error.file.suffix.lower() in suffixes]
    sources = [r.source for r in results if isinstance(r, RawRecord) and not r.split_is_final]
    for file, description in unrecognised.items():
        is_config = yolo in formats and file.match("data*.y*ml")  # Ignoring it loses the splits.
        is_batch = description == _IS_ARCHIVE and not file.with_suffix("").exists()
        if is_config and any(source.is_relative_to(file.parent) for source in sources):
            results.append(ValidationIssue(file, "has no class 'names'", fatal=True))
        elif (
            is_batch
            or description == _HOLDS_DETECTIONS
            or file.suffix.lower() in suffixes - {".txt"}
        ):
            results.append(ValidationIssue(file, f"{description}; ignored"))
    results = list(apply_split_lists(results, directory))
    return ", ".join(format.NAME for format in formats), results + directory.split_name_issues


def _add_batch(
    results: list[ParseResult], batch: list[ParseResult], directory: DatasetDirectory
) -> list[ParseResult] | None:
    """Return `results` plus the part of `batch` on other images; None if it adds no image."""
    annotated = defaultdict(list)
    for result in results:
        if isinstance(result, RawRecord) and result.source != result.image:
            annotated[result.image.name].append(result.image)

    listed = apply_split_lists(results + batch, directory)
    test_images = {r.image for r in listed if isinstance(r, RawRecord) and r.split == "test"}

    def is_annotated(image: Path) -> bool:
        """Return whether `results` has labels for `image`, or for a copy in a second export."""
        others = annotated.get(image.name, [])
        if image in test_images:  # A copy in another split must not replace a test image.
            others = [other for other in others if other in test_images]
        return image in others or any(compare_images(other, image) for other in others)

    def is_superseded(result: ParseResult, images: set[Path]) -> bool:
        is_warning = (
            isinstance(result, ValidationIssue) and not result.fatal and result.file in images
        )
        return is_warning or (isinstance(result, RawRecord) and result.image in images)

    records = [result for result in batch if isinstance(result, RawRecord)]
    repeated = {record.image for record in records if is_annotated(record.image)}
    added = {record.image for record in records} - repeated
    if not any(image.is_file() for image in added):
        return None
    repeated.update(image for group in annotated.values() for image in group)
    # The batch replaces YOLO's assumption that an image without a label file has no objects.
    combined = [result for result in results if not is_superseded(result, added)]
    combined += [result for result in batch if not is_superseded(result, repeated)]
    if ignored := [record.source for record in records if record.image in repeated]:
        message = f"ignored for images that another format annotates ({len(ignored)})"
        combined.append(ValidationIssue(ignored[0], message))
    return combined


def _detect_formats(
    files: list[Path],
) -> tuple[dict[AnnotationFormat, list[Path]], dict[Path, str], list[ValidationIssue]]:
    """Return `files` by format, descriptions of the unrecognised ones, and the parse errors."""
    by_format, unrecognised, errors = defaultdict(list), {}, []
    for file in files:
        suffix = file.suffix.lower()
        if suffix in _ARCHIVE_SUFFIXES:
            unrecognised[file] = _IS_ARCHIVE
        elif suffix in (".csv", ".json") and is_output(file, OutputKind.DETECTIONS):
            unrecognised[file] = _HOLDS_DETECTIONS  # Even if it is empty or over the size limit.
        elif suffix in _LOADERS:
            try:
                content = _LOADERS[suffix](file)
            except FileError as error:
                errors.append(ValidationIssue.from_error(error))
                continue
            matches = (f for f in FORMATS if suffix in f.SUFFIXES and f.matches_content(content))
            if _contains_detections(content):
                unrecognised[file] = _HOLDS_DETECTIONS
            elif format := next(matches, None):
                by_format[format].append(file)
            else:
                unrecognised[file] = _describe_content(content)
    return by_format, unrecognised, errors


def _contains_detections(content: Any) -> bool:
    """Return whether every box has a score, not all of them 1, which some tools give to labels."""
    match content:
        case {"info": {"description": "Detections by mixdet"}, "annotations": []}:
            return True
        case {"annotations": [*items]} | [*items] if items:
            scores = [parse_number(i.get("score") if isinstance(i, dict) else None) for i in items]
        case csv_table.BoxTable() if (column := content.get_scores()) is not None:
            scores = column
        case _:
            return False
    return not any(map(math.isnan, scores)) and set(scores) != {1}


def _describe_content(content: Any) -> str:
    match content:
        case _ if etree.iselement(content):
            return f"is XML with the root {content.tag!r}, of no known format"
        case dict(item) | [dict(item), *_]:
            return f"has the keys {', '.join(list(item)[:6])[:120]!r}, of no known format"
        case None:
            return "has no header that names filename, xmin, ymin, xmax and ymax"
        case str() if yolo.SCORED_ROW.match(content):
            return "has rows with scores, as detections do"
    return "is in no known format"


def _summarise_files(files: list[Path], unrecognised: dict[Path, str]) -> str:
    suffixes = Counter(file.suffix.lower() or "other" for file in files).most_common(8)
    counts = ", ".join(f"{count} {suffix}" for suffix, count in suffixes)
    examples = {text: f" {file.name} {text}." for file, text in unrecognised.items()}
    names = ", ".join(format.NAME for format in FORMATS if format is not coco)
    advice = f"Export the labels as COCO JSON, or in another supported format: {names}."
    return f"Files: {counts or 0}.{''.join(list(examples.values())[:3])} {advice}"
