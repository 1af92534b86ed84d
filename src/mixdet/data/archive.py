"""ZIP archives as read-only directories. Members are decompressed in memory, never to disk."""

import errno
import io
import os
import stat
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

from mixdet.io.files import MEGABYTE, FileError

MAX_COMPRESSION_RATIO = 100
MAX_UNCHECKED_BYTES = 250 * MEGABYTE
"""The uncompressed size up to which an archive may have any compression ratio."""

_MAX_DEPTH = 64
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
# Only these are decompressed with bounded memory if a member understates its size.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OSError)
_PRELABEL_COMMENT = b"Pre-labels by mixdet"


class _Archive:
    """An open ZIP file, with its `members` and directories' `children` keyed by full path."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = zipfile.ZipFile(path)
        except PermissionError as error:
            raise FileError(path, f"cannot be read ({error.strerror})") from error
        except _ZIP_ERRORS as error:
            raise FileError(path, f"is truncated, or not a ZIP archive ({error})") from error
        self._lock = threading.Lock()
        self.members: dict[str, zipfile.ZipInfo] = {}
        self.children: dict[str, set[str]] = defaultdict(set, {str(path): set()})
        for member in self._file.infolist():
            if parts := _parse_member(path, member):
                key = str(path)
                for part in parts:
                    self.children[key].add(part)
                    key += os.sep + part
                if self.members.setdefault(key, member).CRC != member.CRC:
                    raise FileError(path, f"has two different members named {'/'.join(parts)!r}")
        size = sum(member.file_size for member in self.members.values())
        if size > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size):
            message = (
                f"expands to {size // MEGABYTE} MB, over the limit of {MAX_COMPRESSION_RATIO} "
                "times its size; if you trust it, extract it first"
            )
            raise FileError(path, message)

    def read_member(self, member: zipfile.ZipInfo) -> bytes:
        """Return the content of `member`. Raises OSError if it fails its checksum."""
        try:
            with self._lock, self._file.open(member) as file:
                return file.read(member.file_size + 1)
        except _ZIP_ERRORS as error:
            raise OSError(errno.EIO, f"the archive is damaged: {error}") from error


def _parse_member(archive: Path, member: zipfile.ZipInfo) -> list[str]:
    """Return the path components of `member`, or [] for a directory or a hidden file."""
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:  # macOS and Info-ZIP write UTF-8 without the flag.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts:
        reason = "has a path with '..', which is not allowed"
    elif name.endswith(("/", "\\")) or any(p.startswith(".") or p == "__MACOSX" for p in parts):
        return []
    elif len(parts) > _MAX_DEPTH:
        reason = f"is over {_MAX_DEPTH} directories deep"
    elif stat.S_ISLNK(member.external_attr >> 16):
        reason = "is a symbolic link; archive the file that it points to"
    elif member.flag_bits & _ENCRYPTED_FLAG:
        reason = "is encrypted; extract the archive with its password first"
    elif member.compress_type not in _METHODS:
        method = member.compress_type
        reason = f"must be stored or deflated, got method {method}; extract the archive first"
    else:
        return parts
    raise FileError(archive, f"its member {name[:200]!r} {reason}")


class ArchivePath(Path):
    """A path such as `data.zip/images/a.jpg`, which its methods can read but `os` cannot.

    A path derived from it that lies outside the archive does not exist, so an annotation in the
    archive cannot refer to any other file.
    """

    def __init__(self, *segments: str | PathLike[str], archive: _Archive) -> None:
        super().__init__(*segments)
        self._archive = archive

    def __reduce__(self) -> tuple[Any, ...]:
        return locate_path, (str(self),)

    def with_segments(self, *segments: str | PathLike[str]) -> Self:
        return type(self)(*segments, archive=self._archive)

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.normpath(self) in self._archive.members

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.normpath(self) in self._archive.children

    def iterdir(self) -> Iterator[Self]:  # type: ignore[override]
        return map(self.joinpath, self._archive.children.get(os.path.normpath(self), ()))

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        mode, size = (
            (stat.S_IFDIR, 0) if self.is_dir() else (stat.S_IFREG, self._get_member().file_size)
        )
        return os.stat_result((mode | 0o444, 0, 0, 1, 0, 0, size, 0, 0, 0))

    def open(self, mode: str = "r", buffering: int = -1, *args: Any, **options: Any) -> Any:
        if mode not in ("r", "rt", "rb"):
            raise OSError(errno.EROFS, "a member of an archive is read-only", str(self))
        file = io.BytesIO(self._archive.read_member(self._get_member()))
        return file if mode == "rb" else io.TextIOWrapper(file, *args, **options)

    def _get_member(self) -> zipfile.ZipInfo:
        if not self.is_file():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return self._archive.members[os.path.normpath(self)]


_open_archives: WeakValueDictionary[tuple[object, ...], _Archive] = WeakValueDictionary()


def is_zip_name(path: Path) -> bool:
    """Return whether `path` ends in .zip, in any letter case."""
    return path.suffix.lower() == ".zip"


def locate_path(text: str) -> Path:
    """Return the absolute path `text`, as an ArchivePath if it is a ZIP file or lies in one."""
    path = Path(text)
    for file in (path, *path.parents) if ".zip" in text.lower() else ():
        if is_zip_name(file) and file.is_file():
            status = file.stat()
            key = str(file), status.st_ino, status.st_size, status.st_mtime_ns
            archive = _open_archives[key] = _open_archives.get(key) or _Archive(file)
            return ArchivePath(path, archive=archive)
    return path


def skip_top_directory(path: Path) -> Path:
    """Return the only entry of the archive `path` if that is a directory, or else `path`."""
    children = list(path.iterdir()) if isinstance(path, ArchivePath) and is_zip_name(path) else []
    return children[0] if len(children) == 1 and children[0].is_dir() else path


def write_prelabel_archive(directory: Path, path: Path) -> None:
    """Write the files under `directory` to the new ZIP file `path`. Images are not recompressed."""
    with zipfile.ZipFile(path, "x", strict_timestamps=False) as archive:
        archive.comment = _PRELABEL_COMMENT
        for file in sorted(directory.rglob("*")):
            is_compressed = file.suffix in (".jpg", ".jpeg", ".png")
            method = zipfile.ZIP_STORED if is_compressed else zipfile.ZIP_DEFLATED
            archive.write(file, file.relative_to(directory), method)


def is_prelabel_archive(path: Path) -> bool:
    """Return whether `write_prelabel_archive` wrote `path`."""
    if is_zip_name(path):
        with suppress(*_ZIP_ERRORS), zipfile.ZipFile(path) as archive:
            return archive.comment == _PRELABEL_COMMENT
    return False
