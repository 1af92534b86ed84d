"""ImageRecord, the representation of an annotated image in every stage, and its HDF5 index."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mixdet.data.archive import locate_path
from mixdet.utils import hdf5

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """One image file, its split and its n annotated objects."""

    name: str
    """Unique in the data set and independent of its location. For VOC, the image id."""
    path: Path
    """For an image in a ZIP file, an ArchivePath: read it with `read_image` or `path.open`."""
    split: str
    width: int
    height: int
    exif_applied: bool
    """Whether `boxes`, `width` and `height` refer to the image after EXIF rotation."""
    digest: str
    """A hash of the image file's bytes."""
    boxes: np.ndarray
    """(n, 4) float64 corners, inside the image."""
    labels: tuple[str, ...]
    difficult: np.ndarray
    """(n,) bool: difficult, crowd and ignore boxes, which are neither positives nor negatives."""
    truncated: np.ndarray
    crowd: np.ndarray
    """(n,) bool: the difficult boxes that cover several objects (COCO's `iscrowd`)."""
    ignore_regions: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    """(k, 4): regions with skipped or unread annotations, which supply no negatives."""
    thumbnail: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.uint8))
    """Square and greyscale, for duplicate detection. Empty if not decoded; not in the index."""
    repeated_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The indices of the boxes that the annotation file repeats. Not in the index."""

    @property
    def is_fully_ignored(self) -> bool:
        """Whether an ignore region covers the whole image, which then supplies no negatives."""
        return bool((self.ignore_regions == [0, 0, self.width, self.height]).all(axis=1).any())

    def get_class_mask(self, label: str) -> np.ndarray:
        """Return the (n,) mask of the objects of class `label`."""
        return np.array([name == label for name in self.labels], dtype=bool)

    def get_boxes(self, label: str) -> np.ndarray:
        """Return the boxes of class `label`, including difficult ones."""
        return self.boxes[self.get_class_mask(label)]

    def get_positives(self, label: str) -> np.ndarray:
        """Return the non-difficult boxes of class `label`."""
        return self.boxes[self.get_class_mask(label) & ~self.difficult]


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """An image file of the new dataset, and its n objects."""

    path: Path
    width: int
    height: int
    labels: Sequence[str]
    boxes: np.ndarray
    """(n, 4) 0-based corners, inside the image."""


def collect_positives(records: Sequence[ImageRecord], label: str) -> np.ndarray:
    """Return the (n, 4) non-difficult boxes of `label`. Every stage indexes them in this order."""
    return np.concatenate([record.get_positives(label) for record in records])


def sample_stratified(
    records: Sequence[ImageRecord], labels: Sequence[str], count: int
) -> list[ImageRecord]:
    """Return at most `count` of `records`, in their order, drawn round-robin over `labels`."""
    if len(records) <= count:
        return list(records)
    order = np.random.default_rng(0).permutation(len(records))
    # The last column is a class that every record has.
    contains = np.array([[*(name in records[i].labels for name in labels), True] for i in order])
    ranks = np.where(contains, contains.cumsum(axis=0), len(records)).min(axis=1)
    return [records[i] for i in np.sort(order[np.argsort(ranks, kind="stable")[:count]])]


_IMAGE_COLUMNS = ("name", "split", "width", "height", "digest")
_OBJECT_COLUMNS = ("boxes", "difficult", "truncated", "crowd")


def save_index(path: Path, records: Sequence[ImageRecord]) -> None:
    """Write `records` to the HDF5 file `path`, as per-image and per-object columns."""
    images = {key: [getattr(record, key) for record in records] for key in _IMAGE_COLUMNS}
    objects = {key: np.concatenate([getattr(r, key) for r in records]) for key in _OBJECT_COLUMNS}
    converted = {
        "upright": [record.exif_applied for record in records],
        "path": [str(record.path) for record in records],
        "count": [len(record.labels) for record in records],
        "labels": np.array([label for record in records for label in record.labels], object),
        "unsure_count": [len(record.ignore_regions) for record in records],
        "unsure": np.concatenate([record.ignore_regions for record in records]),
    }
    hdf5.save_artifact(path, "index", images | objects | converted)


def load_index(path: Path, splits: Sequence[str] = SPLITS) -> list[ImageRecord]:
    """Return the records of `splits` in the index file `path`, in their saved order."""
    table = hdf5.load_artifact(path, "index")
    columns = {key: table[key].tolist() for key in _IMAGE_COLUMNS}
    ends = np.cumsum(table["count"])
    ignore_regions = np.split(table["unsure"], np.cumsum(table["unsure_count"]))
    return [
        ImageRecord(
            path=locate_path(table["path"][i]),
            labels=tuple(table["labels"][start:end]),
            exif_applied=bool(table["upright"][i]),
            ignore_regions=ignore_regions[i],
            **{key: columns[key][i] for key in _IMAGE_COLUMNS},
            **{key: table[key][start:end] for key in _OBJECT_COLUMNS},
        )
        for i, (start, end) in enumerate(zip(ends - table["count"], ends, strict=True))
        if columns["split"][i] in splits
    ]
