"""Reading untrusted HDF5 files, and codecs that convert and validate their contents.

A codec's `encode_value` turns a value into nested dicts of arrays and text. Its `decode_value`
does the reverse, or raises an InputError that names the HDF5 key.
"""

import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

import h5py
import numpy as np
from h5py import h5a, h5d, h5l, h5o

from mixdet.errors import InputError

type Shape = tuple[int | range, ...]
"""For each axis, the required length or a range of allowed lengths."""

ANY_LENGTH = range(2**31)
_MAX_DEPTH = 12
_MAX_MAGNITUDE = 1e12


def check_key(condition: object, key: str, message: str) -> None:
    """Raise an InputError about `key` unless `condition` is true."""
    if not condition:
        raise InputError(f"{key} {message}")


def check_shape(key: str, array: np.ndarray, shape: Shape) -> None:
    """Raise an InputError about `key` unless `array` has `shape`."""
    allowed = [range(axis, axis + 1) if isinstance(axis, int) else axis for axis in shape]
    if array.ndim != len(shape) or not all(map(range.count, allowed, array.shape, strict=True)):
        expected = ", ".join(
            f"{axis.start} to {axis[-1]}" if isinstance(axis, range) else str(axis)
            for axis in shape
        ).replace(f"0 to {ANY_LENGTH[-1]}", "any")
        raise InputError(f"{key} must have shape ({expected}), got {array.shape}")


def read_untrusted(content: bytes) -> dict[str, Any]:
    """Return the groups, datasets and scalar attributes of an HDF5 file as nested dicts.

    No other file is opened, and no more bytes are read than `content` has.
    """
    addresses: set[int] = set()
    remaining_bytes = len(content)

    def read_value(key: str, source: h5d.DatasetID | h5a.AttrID) -> Any:
        nonlocal remaining_bytes
        shape, dtype = source.shape, source.dtype
        is_text = shape == () and h5py.check_string_dtype(dtype)
        is_numeric = shape is not None and dtype.kind in "biuf"
        check_key(is_text or is_numeric, key, f"must be numeric or one string, got {dtype} {shape}")
        byte_count = math.prod(shape) * dtype.itemsize
        check_key(
            byte_count <= remaining_bytes, key, f"declares {byte_count} bytes, beyond the file"
        )
        array = np.zeros(shape, dtype)
        if isinstance(source, h5a.AttrID):
            source.read(array)
        elif array.size:
            source.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
        remaining_bytes -= len(array[()]) if is_text else byte_count
        check_key(is_text or np.isfinite(array).all(), key, "must be finite, got NaN or infinity")
        return array.item().decode() if is_text else array[()]

    def read_group(key: str, group: h5py.h5g.GroupID) -> dict[str, Any]:
        check_key(key.count("/") < _MAX_DEPTH, key, f"is nested over {_MAX_DEPTH} groups deep")
        values = {}
        for index in range(h5a.get_num_attrs(group)):
            if (attribute := h5a.open(group, index=index)).shape == ():
                name = attribute.name.decode()
                values[name] = read_value(f"{key}/{name}", attribute)
        for encoded_name in group:
            child_key = f"{key}/{(name := encoded_name.decode())}"
            check_key("/" not in name, child_key, "has a slash in its name")
            link = group.links.get_info(encoded_name)
            check_key(link.type == h5l.TYPE_HARD, child_key, "is a soft or external link")
            check_key(link.u not in addresses, child_key, "is a cycle or a repeated hard link")
            addresses.add(link.u)
            if isinstance(child := h5o.open(group, encoded_name), h5py.h5g.GroupID):
                values[name] = read_group(child_key, child)
            else:
                _check_storage(child_key, child)
                values[name] = read_value(child_key, child)
        return values

    try:
        with h5py.File(io.BytesIO(content), "r") as file:
            return read_group("", file["/"].id)
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise InputError(f"its HDF5 content is unreadable ({error})") from error


def _check_storage(key: str, dataset: Any) -> None:
    check_key(isinstance(dataset, h5d.DatasetID), key, "must be a group or a dataset")
    properties = dataset.get_create_plist()
    check_key(properties.get_layout() != h5d.VIRTUAL, key, "is a virtual dataset")
    check_key(not properties.get_external_count(), key, "uses external storage")
    check_key(not properties.get_nfilters(), key, "uses compression or another HDF5 filter")
    check_key(
        properties.get_layout() != h5d.CHUNKED, key, "must be contiguous, got chunked storage"
    )


class Codec(Protocol):
    def encode_value(self, value: Any) -> Any: ...
    def decode_value(self, stored: Any, key: str) -> Any: ...


@dataclass(frozen=True)
class Numeric:
    """A scalar or an array whose values lie between `minimum` and `maximum`, inclusive."""

    dtype: type[np.generic]
    """`np.floating` keeps float32 and float64 as stored. Other types are converted to."""
    shape: Shape | None = ()
    """None allows any shape."""
    minimum: float = -_MAX_MAGNITUDE
    maximum: float = _MAX_MAGNITUDE
    optional: bool = False
    """Whether the value may be absent, which stands for None."""

    def encode_value(self, value: Any) -> Any:
        return value

    def decode_value(self, stored: Any, key: str) -> Any:
        is_numeric = isinstance(stored, int | float | np.generic | np.ndarray)
        check_key(is_numeric, key, f"must be numeric, got {type(stored).__name__}")
        array, dtype = np.asarray(stored), self.dtype
        if dtype is np.floating:
            dtype = np.float32 if array.dtype == np.float32 else np.float64
        is_convertible = np.can_cast(array.dtype, dtype, "same_kind")
        check_key(is_convertible, key, f"must have type {dtype.__name__}, got {array.dtype}")
        check_shape(key, array, array.shape if self.shape is None else self.shape)
        array = array.astype(np.float32) if array.dtype == np.float16 else array
        for value in (array.min().item(), array.max().item()) if array.size else ():
            message = f"must be between {self.minimum:g} and {self.maximum:g}, got {value}"
            check_key(self.minimum <= value <= self.maximum, key, message)
        return array.astype(dtype, copy=False)[()]


@dataclass(frozen=True)
class Text:
    """A string that matches the regular expression `pattern`."""

    pattern: str = r"(?s).+"

    def encode_value(self, value: str) -> str:
        return value

    def decode_value(self, stored: Any, key: str) -> str:
        is_valid = isinstance(stored, str) and re.fullmatch(self.pattern, stored)
        check_key(is_valid, key, f"must be text that matches {self.pattern}, got {stored!r:.80}")
        return stored


class JsonObject:
    """A dict, stored as JSON text."""

    def encode_value(self, value: Mapping[str, Any]) -> str:
        return json.dumps(value)

    def decode_value(self, stored: Any, key: str) -> dict[str, Any]:
        try:
            value = json.loads(stored)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{key} must be JSON text ({error})") from error
        check_key(
            isinstance(value, dict), key, f"must be a JSON object, got {type(value).__name__}"
        )
        return value


@dataclass(frozen=True)
class Indexed:
    """A tuple, stored under the keys 0, 1, ...; or, if `sparse`, a dict with integer keys."""

    item: Codec
    sparse: bool = False

    def encode_value(self, value: Any) -> dict[str, Any]:
        items = value.items() if self.sparse else enumerate(value)
        return {str(index): self.item.encode_value(item) for index, item in items}

    def decode_value(self, stored: Any, key: str) -> Any:
        check_key(isinstance(stored, dict), key, "must be a group")
        items = {}
        for name in stored if self.sparse else map(str, range(len(stored))):
            check_key(re.fullmatch(r"0|[1-9][0-9]{0,8}", name), f"{key}/{name}", "is not an index")
            items[int(name)] = decode_member(self.item, stored, key, name)
        return items if self.sparse else tuple(items.values())


@dataclass(frozen=True)
class Named:
    """A dict with text keys, stored as a group."""

    item: Codec

    def encode_value(self, value: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.item.encode_value(item) for name, item in value.items()}

    def decode_value(self, stored: Any, key: str) -> dict[str, Any]:
        check_key(isinstance(stored, dict), key, "must be a group")
        return {name: decode_member(self.item, stored, key, name) for name in stored}


@dataclass(frozen=True)
class Reference:
    """One of `targets`, stored as its index."""

    targets: Sequence[Any]

    def encode_value(self, value: Any) -> int:
        return self.targets.index(value)

    def decode_value(self, stored: Any, key: str) -> Any:
        return self.targets[
            Numeric(np.int64, (), 0, len(self.targets) - 1).decode_value(stored, key)
        ]


@dataclass(frozen=True)
class Struct:
    """A dataclass, stored as a group. `members` has one key for each field, in field order."""

    dataclass_type: Any
    members: Mapping[str, Codec]
    optional: bool = False
    """Whether the group may be absent, which stands for None."""

    def encode_value(self, value: Any) -> dict[str, Any]:
        return {
            name: codec.encode_value(member)
            for (name, codec), field in zip(self.members.items(), fields(value), strict=True)
            if (member := getattr(value, field.name)) is not None
        }

    def decode_value(self, stored: Any, key: str) -> Any:
        check_key(isinstance(stored, dict), key, "must be a group")
        values = [decode_member(codec, stored, key, name) for name, codec in self.members.items()]
        unknown_names = sorted(stored.keys() - self.members.keys())
        check_key(not unknown_names, key, f"has unknown keys {unknown_names}")
        return self.dataclass_type(*values)


def decode_member(codec: Codec, group: Mapping[str, Any], group_key: str, name: str) -> Any:
    """Return `group[name]` decoded by `codec`. Only an optional codec's may be missing."""
    if name not in group:
        check_key(
            isinstance(codec, Struct | Numeric) and codec.optional,
            f"{group_key}/{name}",
            "is missing",
        )
        return None
    return codec.decode_value(group[name], f"{group_key}/{name}")
