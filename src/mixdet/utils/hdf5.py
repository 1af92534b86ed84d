"""HDF5 artifacts: written once, under a temporary name, and read without file locks."""

import math
import mmap
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from mixdet.errors import InputError
from mixdet.utils.files import write_atomically

_MMAP_OPTIONS: dict[str, Any] = {"access": mmap.ACCESS_COPY}
if sys.platform != "win32":
    _MMAP_OPTIONS["trackfd"] = False  # macOS allows a process 256 file descriptors by default.

provenance: dict[str, str] = {}
"""The settings and code version of the running job, recorded in each file that it writes."""


@contextmanager
def create_artifact(path: Path, kind: str) -> Iterator[h5py.File]:
    """Yield a new HDF5 file of this `kind`, which appears at `path` atomically."""
    # Through a Python file, a full disk is an ordinary OSError.
    with (
        write_atomically(path) as temp_path,
        temp_path.open("w+b") as raw,
        h5py.File(raw, "w") as file,
    ):
        file.attrs.update(provenance, kind=kind)
        yield file


@contextmanager
def open_artifact(path: Path, kind: str) -> Iterator[h5py.File]:
    """Yield the file `path`; raise an InputError if it is missing, damaged or not of `kind`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with h5py.File(path, "r", locking=False) as file:
            if file.attrs.get("kind") != kind:
                raise InputError(f"{path}: not a mixdet {kind} file")
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"{path}: damaged, or not a mixdet {kind} file ({error})") from error


def save_artifact(path: Path, kind: str, arrays: Mapping[Any, Any]) -> None:
    """Write `arrays`, a nested mapping of arrays, numbers and text, to an artifact of `kind`."""
    with create_artifact(path, kind) as file:
        write_group(file, arrays)


def load_artifact(path: Path, kind: str) -> dict[str, Any]:
    """Return the contents of an artifact that `save_artifact` wrote."""
    with open_artifact(path, kind) as file:
        return read_group(file)


class ArrayLocation(NamedTuple):
    """The location of a contiguous dataset, for reading it without an open HDF5 file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def from_dataset(path: Path, array: h5py.Dataset) -> ArrayLocation:
        return ArrayLocation(path, array.id.get_offset(), array.shape, array.dtype)

    def slice_rows(self, start: int, stop: int) -> ArrayLocation:
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return ArrayLocation(self.path, offset, (stop - start, *self.shape[1:]), self.dtype)

    def map_array(self) -> np.ndarray:
        """Return the array as a copy-on-write memory map."""
        # Only the array's pages are mapped: Windows commits memory for all of such a map.
        count, padding = math.prod(self.shape), self.offset % mmap.ALLOCATIONGRANULARITY
        start, length = self.offset - padding, padding + count * self.dtype.itemsize
        with self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < start + length:
                raise InputError(
                    f"{self.path}: is shorter than its index says; delete it and run again"
                )
            mapped = mmap.mmap(file.fileno(), length, offset=start, **_MMAP_OPTIONS)
        return np.frombuffer(mapped, self.dtype, count, padding).reshape(self.shape)


def write_group(group: h5py.Group, values: Mapping[Any, Any]) -> None:
    """Write the nested mapping `values` to `group`, as subgroups and datasets."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            write_group(group.create_group(str(key)), value)
        else:
            array = np.asarray(value)
            is_text = array.dtype.kind in "UO"
            group[str(key)] = array.astype(h5py.string_dtype()) if is_text else array


def read_group(group: h5py.Group) -> dict[str, Any]:
    """Return the subgroups and datasets of `group` as nested dicts."""
    return {name: _read_item(item) for name, item in group.items()}


def _read_item(item: h5py.Group | h5py.Dataset) -> Any:
    if isinstance(item, h5py.Group):
        return read_group(item)
    return (item.asstr() if h5py.check_string_dtype(item.dtype) else item)[()]
