"""The directory of a data set: path matching, split names and finding each annotation's image."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path, PurePath, PureWindowsPath

from mixdet.data.archive import is_prelabel_archive, locate_path
from mixdet.data.parsing import ValidationIssue
from mixdet.io.files import FileError, find_files, read_bytes
from mixdet.io.images import MAX_IMAGE_BYTES, is_image
from mixdet.utils.files import DRAWING_SUFFIX

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
    "trainval": "trainval",
}
_GENERIC_WORD = re.compile(
    r"(image|img|picture|photo|frame|label|annotation|anno?|annot|instance|box|bbox|file|id|list"
    r"|data|dataset|set|subset|split|part|batch|fold|sample|obj|xml|json|txt|csv|coco|voc|yolo"
    r"|gt|det|dev|new|final|my|.)(e?s)?"
)
_ANNOTATION_DIRECTORIES = {"annotation", "annotations", "ann", "anns", "labels", "xml", "xmls"}
# The devkit, CVAT and labelme store masks and previews here, under the images' names.
_DERIVED_DIRECTORY = re.compile(r"Segmentation(Class|Object).*|.*Visualization")
_MAX_CANDIDATES = 8

# `mixdet label` writes one of these files, and CVAT the first two, in a batch without splits.
VOC_SUBSET_FILE = "ImageSets/Main/default.txt"
COCO_SUBSET_FILE = "annotations/instances_default.json"
ULTRALYTICS_FILE = "ultralytics.yaml"

cache_by_path = lru_cache(maxsize=None, typed=True)
"""Like `functools.cache`, but a Path and an equal ArchivePath are different keys."""


def _tokenise_name(name: str) -> tuple[str | None, list[str]]:
    """Return the one split that `name` mentions, if any, and its words other than generic ones."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if {"train", "val"} <= set(words):
        words = [word for word in words if word not in ("train", "val")] + ["trainval"]
    splits = {word: SPLIT_NAMES.get(word.removesuffix("set")) for word in words}
    mentioned = set(splits.values()) - {None}
    other_words = [word for word in words if not (splits[word] or _GENERIC_WORD.fullmatch(word))]
    return mentioned.pop() if len(mentioned) == 1 else None, other_words


def parse_split_name(name: str) -> str | None:
    """Return the split that `name` mentions, as in `Test`, `val2017` or `instances_train`."""
    return _tokenise_name(name)[0]


def filter_images(files: Iterable[Path]) -> list[Path]:
    """Return the images among `files`, without masks, previews and mixdet's visualizations."""
    images = (file for file in filter(is_image, files) if not file.name.endswith(DRAWING_SUFFIX))
    return [
        file for file in images if not any(map(_DERIVED_DIRECTORY.fullmatch, file.parts[-3:-1]))
    ]


def normalise_path(path: Path) -> Path:
    """Return `path` with each `..` collapsed, without resolving symlinks."""
    return path.with_segments(os.path.normpath(path))


def compare_images(first: Path, second: Path) -> bool:
    """Return whether two image files, which may be in archives, are readable and identical."""
    try:
        return read_bytes(first, MAX_IMAGE_BYTES) == read_bytes(second, MAX_IMAGE_BYTES)
    except FileError:
        return False


def write_lines(path: Path, lines: Sequence[str]) -> None:
    """Write `lines` to `path` in UTF-8, creating its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")


def normalise_name(name: str) -> str:
    """Return `name` case-folded and NFKC-normalised, with underscores for spaces as in uploads."""
    return unicodedata.normalize("NFKC", name).strip().casefold().replace(" ", "_")


class DatasetDirectory:
    """The files of the data set at `path`, a directory or one annotation file."""

    def __init__(self, path: Path) -> None:
        self.is_single_file = not path.is_dir()
        self.input_directory = path = path.parent if self.is_single_file else path
        # The images of an annotation directory are in its siblings.
        self.root = path.parent if path.name.lower() in _ANNOTATION_DIRECTORIES else path
        self.split_name_issues: list[ValidationIssue] = []
        self._get_listing = cache_by_path(self._read_listing)
        self._find_batch_root = cache_by_path(_find_batch_root)
        self._get_directory_split = cache_by_path(self._infer_directory_split)

    @cached_property
    def files(self) -> list[Path]:
        """All files under `input_directory`, and in the archives of pre-labels among them."""
        files = find_files(self.input_directory)
        for archive in list(filter(is_prelabel_archive, files)):
            members = find_files(locate_path(str(archive)))
            names = {image.name for image in filter_images(members)}
            # If its images are also outside it, the labels there may have been corrected.
            if names.isdisjoint(file.name for file in files):
                files = sorted({*files, *members} - {archive})
        return files

    @cached_property
    def images(self) -> list[Path]:
        """All images under `root`."""
        is_root = self.root == self.input_directory
        return filter_images(self.files if is_root else find_files(self.root))

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for image in self.images:
            index[normalise_name(image.stem)].append(image)
            index[f"{image.parent.name}/{normalise_name(image.stem)}"].append(image)
        return index

    def has_image(self, parent: Path | None, stem: str) -> bool:
        """Return whether an image named `stem` is in `parent`, or anywhere if that is None."""
        images = self._images_by_stem.get(normalise_name(stem), [])
        return any(parent in (None, image.parent) for image in images)

    def list_children(self, directory: Path) -> list[Path]:
        """Return the sorted, non-hidden entries of `directory`."""
        return [child for children in self._get_listing(directory).values() for child in children]

    def resolve_case_insensitive(self, path: Path) -> Path | None:
        """Return `path` if it exists, or else its match under `normalise_name`, or else None."""
        path = normalise_path(path)
        if path.exists(follow_symlinks=False):
            return path
        parent = self.resolve_case_insensitive(path.parent) if path != path.parent else None
        matches = self._get_listing(parent).get(normalise_name(path.name)) if parent else None
        return matches[0] if matches else None

    def _read_listing(self, directory: Path) -> dict[str, list[Path]]:
        listing = defaultdict(list)
        with suppress(OSError, ValueError):
            for child in sorted(c for c in directory.iterdir() if not c.name.startswith(".")):
                listing[normalise_name(child.name)].append(child)
        return listing

    def is_in_other_batch(self, file: Path, source: Path) -> bool:
        """Return whether `file` is in a batch laid out as pre-labels are, and `source` is not."""
        root = self._find_batch_root(file.parent)
        return root is not None and not source.is_relative_to(root)

    def get_split(self, file: Path) -> str | None:
        """Return the split of the innermost directory above `file` that names one."""
        return self._get_directory_split(file.parent)

    def get_list_split(self, file: Path) -> str | None:
        """Return the split of a `file` that lists many images, by its name or its directories."""
        split = self.get_split(file)
        return split if split == "test" else self._confirm_split_name(file) or split

    def _infer_directory_split(self, directory: Path) -> str | None:
        if directory == self.root or not directory.is_relative_to(self.root):
            # The name must be exact: `my_test_data` is no split.
            return SPLIT_NAMES.get(self.root.name.lower().removesuffix(".zip"))
        return self._confirm_split_name(directory) or self._get_directory_split(directory.parent)

    def _confirm_split_name(self, path: Path) -> str | None:
        """Return the split in the name of `path`, unless it is an ordinary word (`test_tubes`).

        Beside specific words it counts only if sibling names agree, or after them in a file name.
        """
        is_file = path.is_file()
        split, words = _tokenise_name(name := path.stem if is_file else path.name)
        if not (split and words) or (
            is_file and parse_split_name(name.lower().split(words[-1])[-1])
        ):
            return split
        siblings = [
            _tokenise_name(child.stem if is_file else child.name)
            for child in self.list_children(path.parent)
            if (child.suffix == path.suffix if is_file else child.is_dir())
        ]
        counterparts = [others for other, others in siblings if other not in (None, split)]
        are_all_splits = all(other for other, _ in siblings)
        if any(are_all_splits or others in ([], words) for others in counterparts):
            return split
        issue = ValidationIssue(
            path, f"is not used as a {split} split; if it is one, name it {split!r}"
        )
        if split in ("val", "test") and issue not in self.split_name_issues:
            self.split_name_issues.append(issue)
        return None

    def find_image_for_annotation(self, file: Path, stated_path: str) -> Path:
        """Return the image with the stem of `file`, or else `stated_path`, which may be stale."""
        stated_path, split = stated_path.strip() or f"{file.stem}.jpg", self.get_split(file)
        match = self._find_best_match(file.stem, PureWindowsPath(stated_path), file, split)
        return match or self.resolve_image(stated_path, file, split)

    def resolve_image(self, stated_path: str, source: Path, split: str | None) -> Path:
        """Return the image that the annotation file `source` names, or else its expected path.

        `stated_path` may be stale, a Windows path, or differ in letter case or extension.
        """
        stated = PureWindowsPath(stated_path.strip())
        literal = normalise_path(source.parent / stated.as_posix())
        exists = literal.is_file()
        if exists and (not stated.anchor or literal.is_relative_to(self.root)):
            return literal
        stem = stated.stem if is_image(Path(stated.name)) else stated.name
        local = self._find_best_match(stem, stated, source, split)
        # If an absolute path points to another copy of the data set, the local copy is preferred.
        return local if local and (not exists or compare_images(local, literal)) else literal

    def _find_best_match(
        self, stem: str, stated: PurePath, source: Path, split: str | None
    ) -> Path | None:
        """Return the image named `stem` whose path best matches `source` and `stated`."""

        def is_compatible(image: Path) -> bool:
            # A top-level list may take its split from a directory of training images.
            other = self.get_split(image)
            is_subset = other != "test" and self.get_split(source) is None
            return other is None or split in (other, None) or is_subset

        def score_match(image: Path) -> tuple[int, ...]:
            return (
                not self.is_in_other_batch(image, source),
                _count_common_prefix(image.parent.parts, source.parent.parts),
                _count_common_prefix(image.parts[::-1], stated.parts[::-1]),
                _count_common_prefix(image.parent.parts[::-1], source.parent.parts[::-1]),
                self.get_split(image) == split,
                image.stem == stem,
                image.parent.name.lower() in ("images", "jpegimages"),
            )

        candidates = self._images_by_stem.get(normalise_name(stem), [])
        if (
            len(candidates) > _MAX_CANDIDATES
        ):  # Avoids quadratic time when videos share frame names.
            keys = [f"{path.parent.name}/{normalise_name(stem)}" for path in (stated, source)]
            candidates = next(filter(None, map(self._images_by_stem.get, keys)), candidates)
        if len(candidates := list(filter(is_compatible, candidates))) <= 1:
            return candidates[0] if candidates else None
        best, second, *_ = sorted(candidates, key=score_match, reverse=True)
        if score_match(best) == score_match(second):
            raise FileError(source, f"its image could be either '{best}' or '{second}'")
        return best


def _find_batch_root(directory: Path) -> Path | None:
    names = VOC_SUBSET_FILE, COCO_SUBSET_FILE, ULTRALYTICS_FILE
    roots = directory.parents[:2]
    return next((root for root in roots if any((root / name).is_file() for name in names)), None)


def _count_common_prefix(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    pairs = list(zip(a, b, strict=False))
    return next((i for i, (x, y) in enumerate(pairs) if x != y), len(pairs))


type PathParts = tuple[str, ...]


def split_path(path: object) -> PathParts:
    """Return the NFC-normalised components of a POSIX or Windows `path`, without "" and "."."""
    parts = unicodedata.normalize("NFC", str(path)).replace("\\", "/").split("/")
    return tuple([part for part in parts if part not in ("", ".")])


class PathSuffixIndex[T]:
    """Looks up items by the trailing components of their paths. An item may have several paths."""

    def __init__(self, items: Iterable[tuple[T, Sequence[PathParts]]]) -> None:
        self._items = list(items)
        self._by_length: dict[int, dict[PathParts, list[T]]] = {}

    def find_matches(self, parts: PathParts) -> list[T]:
        """Return the items that share the longest suffix with `parts`, or [] if none shares one."""
        for length in range(len(parts), 0, -1):
            if length not in self._by_length:
                index = self._by_length[length] = defaultdict(list)
                for item, paths in self._items:
                    for suffix in {path[-length:] for path in paths}:
                        index[suffix].append(item)
            if matches := self._by_length[length].get(parts[-length:]):
                return matches
        return []
