"""YOLO: one label file per image, with Ultralytics' data.yaml or Darknet's list of class names.

A batch is a directory with its own class list. One data set may contain several batches.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import yaml

from mixdet.data.formats.yolo_rows import infer_pose_format, parse_row
from mixdet.data.parsing import (
    ClassList,
    JsonObject,
    ParseResult,
    RawAnnotation,
    RawRecord,
    ValidationIssue,
    parse_number,
    read_items,
)
from mixdet.data.paths import (
    SPLIT_NAMES,
    ULTRALYTICS_FILE,
    DatasetDirectory,
    cache_by_path,
    filter_images,
    normalise_path,
    parse_split_name,
    write_lines,
)
from mixdet.data.records import LabelledImage
from mixdet.io.files import FileError, find_files, read_lines, read_text, read_yaml
from mixdet.ops.boxes import compute_sizes

NAME = "YOLO"
SUFFIXES = (".yaml", ".yml", ".txt")
IMAGE_DIRECTORY = "images/train"

type ClassMap = dict[int, str]

_ROW = re.compile(r"\s*\d+(\.0*)?([ \t]+-?(\d*[.,])?\d+(e-?\d+)?){4}")
SCORED_ROW = re.compile(_ROW.pattern + r"[ \t]+0?\.\d+[ \t\r]*$", re.MULTILINE)
NAMES_FILE = re.compile(r"(classes|labels)\.txt|.*\.names|_darknet\.labels", re.IGNORECASE)
_BACKGROUNDS = re.compile(r"(\b|_)(backgrounds?|bg|negatives?|neg|empty)(\b|_)", re.IGNORECASE)
_YAML_NULLS = ("", "~", "null")
_MAX_CLASS_ID = 10_000


def matches_content(content: Any) -> bool:
    """Return whether `content` is a label file without scores, or the YAML of a data set."""
    if isinstance(content, str):
        return bool(_ROW.match(content)) and not SCORED_ROW.match(content)
    return isinstance(content, dict) and ("names" in content or {"nc", "train"} <= set(content))


def read_files(files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
    """Yield the records of each data.yaml in `files`, then those of the batches without one."""
    configs = [file for file in files if file.suffix.lower() != ".txt"]
    batches = _BatchIndex(configs, directory)
    # Files that differ only in `val`, as those of `write_labels` do, are read once.
    distinct = {(file.parent, repr(_load_config(file))): file for file in configs[::-1]}
    results = list(
        read_items(sorted(distinct.values()), lambda file: _read_config(file, batches, directory))
    )
    yield from results
    if len(configs) == len(files):
        return
    listed = {result.image: result.source for result in results if isinstance(result, RawRecord)}
    reported = {result.file for result in results if isinstance(result, ValidationIssue)}
    configured = {batches.find_root(file.parent) for file in (*configs, *listed.values())}
    by_batch: dict[Path | None, dict[Path, Path]] = defaultdict(dict)
    for image in directory.images:
        if image not in listed and (file := _find_label_file(image, directory)):
            by_batch[batches.find_root(file.parent)][image] = file
    for root, label_files in by_batch.items():
        if root not in configured:
            yield from _read_labels(label_files, batches, directory)
        elif not any(isinstance(result, ValidationIssue) and result.fatal for result in results):
            yield from (
                ValidationIssue(i, "is in no split of its data.yaml; excluded") for i in label_files
            )
        reported.update(label_files.values())
    for file in set(files).difference(configs, listed.values(), reported):
        if batches.find_root(file.parent) not in configured:
            yield _create_orphan_issue(file)


class _BatchIndex:
    """Finds the batch, and so the class list, of each label file."""

    def __init__(self, configs: list[Path], directory: DatasetDirectory) -> None:
        self._configs, self._directory = configs, directory
        self.find_root = cache_by_path(self._find_root)
        self.find_names = cache(self._find_names)

    def _find_root(self, start: Path) -> Path | None:
        """Return the nearest directory, from `start` upwards, with a data.yaml or a names file."""
        if self._directory.root.parent.is_relative_to(start) and start != self._directory.root:
            return None
        files = self._directory.list_children(start)
        if any(NAMES_FILE.fullmatch(file.name) or file in self._configs for file in files):
            return start
        return self.find_root(start.parent) if start != start.parent else None

    def _find_names(self, root: Path | None) -> ClassMap | None:
        """Return the class list in `root`, or else the only one in the data set, or else None."""
        for config in self._configs:
            if config.parent == root and (names := _read_config_names(config, self._directory)):
                return names
        for files in self._directory.list_children(root) if root else [], self._directory.files:
            lists = [(f, _read_names_file(f)) for f in files if NAMES_FILE.fullmatch(f.name)]
            for file, names in lists:
                if names != lists[0][1]:
                    message = f"differs from '{lists[0][0]}'; give each batch one class list"
                    raise FileError(file, message)
            if lists:
                return lists[0][1]
        return None


def _read_names_file(file: Path) -> ClassMap:
    return {class_id: name for class_id, name in enumerate(read_lines(file)) if name}


def _read_config_names(file: Path, directory: DatasetDirectory) -> ClassMap | None:
    names = read_yaml(file).get("names", "")
    if names in _YAML_NULLS:
        return None
    if isinstance(names, str) and (
        names_file := directory.resolve_case_insensitive(file.parent / names)
    ):
        return _read_names_file(names_file)
    by_id = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(by_id, dict) or not all(
        parse_number(key).is_integer() and isinstance(name, str) for key, name in by_id.items()
    ):
        raise FileError(file, f"'names' must be a list or map ids to names, got {names!r:.60}")
    return {int(parse_number(key)): name for key, name in by_id.items()}


def _create_orphan_issue(file: Path) -> ValidationIssue:
    return ValidationIssue(file, "belongs to no image of the data set; ignored")


def _find_label_directories(image_directory: Path) -> list[Path]:
    """Return the candidates: `labels` in place of `images`, the directory itself, its `labels`."""
    parts = image_directory.parts
    substituted = [
        image_directory.with_segments(*parts[:i], "labels", *parts[i + 1 :])
        for i in reversed(range(len(parts)))
        if parts[i].lower() in ("images", "jpegimages")
    ]
    return [*substituted[:1], image_directory, image_directory / "labels"]


def _find_label_file(image: Path, directory: DatasetDirectory) -> Path | None:
    names = f"{image.stem}.txt", f"{image.name}.txt"
    paths = (parent / name for parent in _find_label_directories(image.parent) for name in names)
    return next(filter(None, map(directory.resolve_case_insensitive, paths)), None)


def _read_labels(
    label_files: dict[Path, Path],
    batches: _BatchIndex,
    directory: DatasetDirectory,
    config: Path | None = None,
) -> Iterator[ParseResult]:
    """Yield a record for each image in `label_files`, then the class lists that were used."""
    config_names = _read_config_names(config, directory) if config else None
    is_pose = bool(config and "kpt_shape" in read_yaml(config))
    is_pose = is_pose or infer_pose_format(label_files.values())
    class_maps: dict[Path | None, ClassMap] = {None: config_names or {}}

    def read_image(image: Path) -> Iterator[ParseResult]:
        file, names = label_files[image], config_names
        root = batches.find_root(file.parent)
        is_nested = config and root and not config.is_relative_to(root)
        # A nested batch, with its own images and class list, overrides the data.yaml above it.
        if names is None or (root and is_nested and image.is_relative_to(root)):
            names = batches.find_names(root)
            class_maps.setdefault(root, {}).update(names or {})
        annotations = []
        for line_number, line in enumerate(read_lines(file), 1):
            if line and not line.startswith("#"):
                location = f"line {line_number}"
                class_id, box = parse_row(file, location, line, is_pose=is_pose)
                if names is None:
                    class_maps[root][class_id] = str(class_id)
                label = (names or class_maps.get(root, {})).get(class_id, "")
                error = "" if label else f"has class {class_id}, which is not among the names"
                annotations.append(
                    RawAnnotation(label, box, location, error=error, normalised=True)
                )
        yield RawRecord(file, image, directory.get_split(image), annotations)

    yield from read_items(label_files, read_image)
    for names in class_maps.values():
        # An unused id keeps its position, so that each index in the list equals the class id.
        ids = sorted({*names, *range(min(max(names, default=0), _MAX_CLASS_ID))})
        yield ClassList(tuple(names.get(class_id, str(class_id)) for class_id in ids))


def _load_config(file: Path) -> JsonObject:
    """Return the YAML in `file`, without a `val` that only repeats `train`."""
    config = read_yaml(file)
    if config.get("val") == config.get("train"):
        config.pop("val", None)
    return config


def _read_config(
    file: Path, batches: _BatchIndex, directory: DatasetDirectory
) -> Iterator[ParseResult]:
    config = _load_config(file)
    root = config["path"].strip() if isinstance(config.get("path"), str) else ""
    split_paths = list(_get_split_paths(file, config))
    resolved = _resolve_paths([stated for _, stated in split_paths], root, file.parent, directory)
    splits: dict[Path, list[str | None]] = defaultdict(list)
    for split, stated in split_paths:
        path = resolved[stated]
        images = _list_images(path, split, file.parent / root, directory) if path else []
        for image in images:
            splits[image].append(split)
        # Exports name directories for absent splits, but a missing list could name any image.
        if not images and (split == "train" or (not path and stated.lower().endswith(".txt"))):
            raise FileError(file, f"its {split} images, {stated!r}, were not found")
        if not images:
            yield ValidationIssue(file, f"its {split} images, {stated!r}, were not found; excluded")
    if not split_paths:  # Other batches may lie beside this one.
        images = [image for image in directory.images if image.is_relative_to(file.parent)]
        splits = {image: [directory.get_split(image)] for image in images or directory.images}

    label_files = {i: path for i in splits if (path := _find_label_file(i, directory))}
    results = list(_read_labels(label_files, batches, directory, file))
    results += _read_unlabelled_images(list(splits), label_files, directory)
    for result in results:
        if isinstance(result, RawRecord):
            yield from (replace(result, split=s, split_is_final=True) for s in splits[result.image])
        else:
            yield result


def _get_split_paths(file: Path, config: JsonObject) -> Iterator[tuple[str, str]]:
    """Yield (split, stated path) for each directory or image list in `config`."""
    for key, value in config.items():
        if split := SPLIT_NAMES.get(key.strip().lower()):
            for stated in value if isinstance(value, list) else [value]:
                if not isinstance(stated, str):
                    raise FileError(file, f"{key!r} must be a path or a list of paths")
                if stated.strip() not in _YAML_NULLS:
                    yield split, stated.strip()


def _resolve_paths(
    stated_paths: list[str], root: str, base: Path, directory: DatasetDirectory
) -> dict[str, Path | None]:
    """Return each of `stated_paths` as written if it exists, or else by its longest suffix."""

    def find_by_suffix(path: PureWindowsPath) -> Path | None:
        parts = [part for part in path.parts if part not in (path.anchor, "..")]
        # The suffix must still name its split: `test/images` may not become `images`.
        has_split = len(parts) > 1 and parse_split_name(parts[-2]) and parts[-1] == "images"
        suffixes = [base.joinpath(*parts[i:]) for i in range(len(parts) - bool(has_split))]
        return next(filter(None, map(directory.resolve_case_insensitive, suffixes)), None)

    def is_collision(stated: str, match: Path) -> bool:
        """Return whether `match` contains the target of an unrelated stated path."""
        return any(
            other and other.is_relative_to(match) and not paths[s].is_relative_to(paths[stated])
            for s, other in matches.items()
        )

    paths = {stated: PureWindowsPath(root, stated) for stated in stated_paths}
    literal = {
        stated: directory.resolve_case_insensitive(base / path.as_posix())
        for stated, path in paths.items()
    }
    matches = {stated: literal[stated] or find_by_suffix(path) for stated, path in paths.items()}
    return {
        stated: literal[stated] or (None if not match or is_collision(stated, match) else match)
        for stated, match in matches.items()
    }


def _list_images(path: Path, split: str, root: Path, directory: DatasetDirectory) -> list[Path]:
    """Return the images in `path`, a directory or a text file with one image path per line."""

    def resolve_line(line: str) -> Path:
        paths = [base / PureWindowsPath(line).as_posix() for base in (path.parent, root)]
        literal = next((normalise_path(p) for p in paths if normalise_path(p).is_file()), None)
        return literal or directory.resolve_image(line, path, split)

    if path.is_dir():
        return filter_images(find_files(path))
    return [resolve_line(line) for line in read_lines(path) if line]


def _read_unlabelled_images(
    images: list[Path], label_files: dict[Path, Path], directory: DatasetDirectory
) -> Iterator[ParseResult]:
    """Yield each image without a label file as a negative, unless it may have unread labels."""
    by_parent = defaultdict(list)
    for image in images:
        by_parent[image.parent].append(image)
    used = set(label_files.values())
    unread = {
        file.stem.casefold(): file
        for file in directory.files
        if file.suffix.lower() in (".txt", ".xml", ".json") and file not in used
    }
    for parent, siblings in by_parent.items():
        orphans = {
            file
            for label_directory in filter(
                None, map(directory.resolve_case_insensitive, _find_label_directories(parent))
            )
            for file in directory.list_children(label_directory)
            if file not in used
            and _is_label_file(file)
            and not directory.has_image(parent, file.stem)
        }
        yield from map(_create_orphan_issue, orphans)
        is_labelled = any(map(label_files.get, siblings))
        is_labelled |= bool(_BACKGROUNDS.search(os.path.relpath(parent, directory.root)))
        for image in (image for image in siblings if image not in label_files):
            reason = None if is_labelled else "nor has any image in its directory"
            if suspect := unread.get(image.stem.casefold()) or min(orphans, default=None):
                reason = f"but '{suspect}' may describe it"
            if reason and image.exists():
                advice = "If it has no objects, give it an empty one"
                yield ValidationIssue(image, f"has no label file, {reason}; excluded. {advice}")
            else:
                yield ValidationIssue(
                    image, "has no label file; used as a negative image, as YOLO does"
                )
                yield RawRecord(image, image, None)


def _is_label_file(file: Path) -> bool:
    try:
        return file.suffix.lower() == ".txt" and matches_content(read_text(file))
    except FileError:
        return True


def write_labels(root: Path, images: Sequence[LabelledImage], class_names: Sequence[str]) -> None:
    """Write the labels of `images` under `root`. A class's id is its index in `class_names`."""
    for image in images:
        corners = image.boxes / ([image.width, image.height] * 2)
        rows = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, compute_sizes(corners)])
        pairs = zip(map(class_names.index, image.labels), rows, strict=True)
        lines = ["{} {:.6f} {:.6f} {:.6f} {:.6f}".format(i, *row) for i, row in pairs]
        write_lines(root / "labels/train" / f"{image.path.stem}.txt", lines)
    write_lines(root / "classes.txt", class_names)
    config = {"train": IMAGE_DIRECTORY, "names": dict(enumerate(class_names))}
    # Ultralytics requires `val`, but CVAT imports each image once for every key that lists it.
    configs = {"data.yaml": config, ULTRALYTICS_FILE: config | {"val": IMAGE_DIRECTORY}}
    for name, content in configs.items():
        write_lines(root / name, [yaml.safe_dump(content, allow_unicode=True).rstrip()])
