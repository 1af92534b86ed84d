"""A size-bounded disk cache for patch tokens and built graphs. A cache failure only costs time."""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import humanfriendly
from platformdirs import user_cache_path

from mixdet.errors import InputError
from mixdet.utils.files import write_atomically

_HASH_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".cached"
# A process measures the directory again after writing this fraction of the capacity.
_RESCAN_FRACTION = 1 / 32
# The maximum share of the disk's available space, which includes the cache's own files.
_MAX_DISK_FRACTION = 1 / 4


class DiskCache:
    """An LRU cache of bytes, one file per key. Threads and processes share it without locks."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory, self.max_bytes = directory, max_bytes
        self._reserved_bytes, self._bytes_until_rescan = 0, 0.0

    def get_or_compute(self, key: str, compute: Callable[[], bytes]) -> bytes:
        """Return the value stored under `key`. On a miss, store and return `compute()`."""
        path = self.directory / f"{key}{_SUFFIX}"
        with suppress(OSError), path.open("rb") as file:
            stored_hash, content = file.read(_HASH_BYTES), file.read()
            if stored_hash == hashlib.sha256(content).digest():
                with suppress(OSError):
                    path.touch()
                return content
        content = compute()
        size = _HASH_BYTES + len(content)
        self._bytes_until_rescan -= size
        with suppress(OSError):
            if size <= self.max_bytes and (
                self._bytes_until_rescan >= 0 or self._evict_entries(size)
            ):
                with write_atomically(path) as temp_path:
                    temp_path.write_bytes(hashlib.sha256(content).digest() + content)
        return content

    def reserve_space(self, directory: Path, byte_count: int) -> None:
        """Leave `byte_count` bytes free for files in `directory`, evicting entries if necessary."""
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            is_same_disk = directory.stat().st_dev == self.directory.stat().st_dev
            self._reserved_bytes = max(byte_count, 0) if is_same_disk else 0
            if self.max_bytes:
                self._evict_entries(0)

    def _evict_entries(self, new_size: int) -> bool:
        """Delete the least recently used files, and return whether `new_size` more bytes fit."""
        self.directory.mkdir(parents=True, exist_ok=True)
        entries = []
        for path in self.directory.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        available = shutil.disk_usage(self.directory).free + sum(size for _, size, _ in entries)
        capacity = min(self.max_bytes, _MAX_DISK_FRACTION * (available - self._reserved_bytes))
        fits = new_size <= capacity
        self._bytes_until_rescan = _RESCAN_FRACTION * capacity if fits else 0
        total_size = self._bytes_until_rescan + new_size * fits
        for _, size, path in sorted(entries, reverse=True):
            total_size += size
            if total_size > capacity:
                path.unlink(missing_ok=True)
        return fits


def get_cache_directory() -> Path:
    """Return the root directory of mixdet's caches, which MIXDET_CACHE overrides."""
    return Path(os.environ.get("MIXDET_CACHE") or user_cache_path("mixdet")).expanduser()


def get_user_cache() -> DiskCache:
    """Return the cache that MIXDET_CACHE and MIXDET_CACHE_SIZE configure."""
    return _create_cache(
        get_cache_directory() / "network", os.environ.get("MIXDET_CACHE_SIZE") or "4 GB"
    )


@cache
def _create_cache(directory: Path, size: str) -> DiskCache:
    try:
        return DiskCache(directory, humanfriendly.parse_size(size))
    except humanfriendly.InvalidSize as error:
        message = f"MIXDET_CACHE_SIZE must be a size such as 4GB, or 0, got {size!r}"
        raise InputError(message) from error
