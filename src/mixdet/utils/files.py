"""Output files: atomic writes, temporary directories, and protection of the user's own files."""

import errno
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from pathlib import Path

from mixdet.errors import InputError
from mixdet.utils.locks import LOCK_SUFFIX, lock_path

_TEMP_NAME = re.compile(rf"(\.partial-[0-9a-f]{{8}})({re.escape(LOCK_SUFFIX)})?")
"""A temporary directory, or its lock file."""


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield temp_path
        with temp_path.open("rb+") as file:
            os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        if error.errno == errno.ENOSPC or str(error.filename) == str(temp_path):
            error.filename = str(path)  # Report the path that the user gave.
        raise
    finally:
        temp_path.unlink(missing_ok=True)


@contextmanager
def create_temp_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, and delete it afterwards.

    It is locked while in use. Unlocked ones, which killed processes left, are deleted first.
    """

    def skip_directory() -> None:
        raise BlockingIOError

    for match in filter(None, (_TEMP_NAME.fullmatch(child.name) for child in parent.iterdir())):
        with suppress(OSError), lock_path(parent / match[1], skip_directory):
            shutil.rmtree(parent / match[1])
    directory = parent / f".partial-{secrets.token_hex(4)}"
    with lock_path(directory):
        try:
            directory.mkdir()
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def fill_empty_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory whose contents move to `path` if the block succeeds.

    `path` must be absent or empty. On failure, the directories created for it are removed.
    """
    if path.exists() and not (
        path.is_dir() and all(_TEMP_NAME.fullmatch(child.name) for child in path.iterdir())
    ):
        raise InputError(f"{path}: exists and may contain labels; choose a new or empty directory")
    new_directories = [directory for directory in (path, *path.parents) if not directory.exists()]

    def require_no_other_writer(temp_directory: Path) -> None:
        if any(child.stem != temp_directory.name for child in path.iterdir()):
            raise InputError(f"{path}: another process is writing here; choose another directory")

    try:
        path.mkdir(parents=True, exist_ok=True)
        with create_temp_directory(path) as temp_directory, ExitStack() as rollback:
            require_no_other_writer(temp_directory)
            yield temp_directory
            require_no_other_writer(temp_directory)
            for child in list(temp_directory.iterdir()):
                rollback.callback(child.rename(path / child.name).rename, child)
            rollback.pop_all()
    except BaseException:
        for directory in new_directories:
            with suppress(OSError):
                directory.rmdir()
        raise


DRAWING_COMMENT = "Drawn by mixdet"
"""The metadata comment of every image and video that mixdet draws."""
DRAWING_SUFFIX = ".boxes.jpg"

_SIGNATURE_BYTES = 512


class OutputKind(Enum):
    """A kind of file that commands write. Its value names it in messages."""

    MODEL = "a model"
    EXPORT = "an exported model"
    DETECTIONS = "a list of detections"
    DRAWING = "a drawing"
    TRAINING_REPORT = "a training report"
    EVALUATION_REPORT = "an evaluation report"
    AUDIT_REPORT = "an audit report"


# These match exact bytes, because a file that another program re-saved may hold the user's edits.
_SIGNATURES = {
    OutputKind.MODEL: rb"mixdet model\n",
    OutputKind.EXPORT: rb"(?s)\x08.\x12\x06mixdet",  # The fields ir_version and producer_name.
    OutputKind.DETECTIONS: (
        rb'image,label,score,xmin,ymin,xmax,ymax(,frame)?(,track_id)?\n("|$)'
        rb'|\{"info": \{"description": "Detections by mixdet"\},\r?\n"annotations": \['
        rb'|\[\n(\]|\{"image_id": .*"score": [^,]*\},?\n)'
    ),
    OutputKind.DRAWING: rb"(?s)(\xff\xd8|\x89PNG|....ftyp).*" + DRAWING_COMMENT.encode(),
    OutputKind.TRAINING_REPORT: rb"(?s).*<title>mixdet training report</title>",
    OutputKind.EVALUATION_REPORT: rb"(?s).*<title>mixdet evaluation</title>",
    OutputKind.AUDIT_REPORT: rb"(?s).*<title>mixdet audit</title>",
}
# Older drawings have no comment. Their suffix and Pillow's header at quality 90 identify them.
_UNMARKED_DRAWING = rb"(?s)\xff\xd8\xff\xe0.{16}\xff\xdb\0C\0\x03\x02\x02\x03\x02\x02\x03\x03"


def is_output(path: Path, kind: OutputKind) -> bool:
    """Return whether `path` is a file of this `kind` that mixdet wrote."""
    if not (os.access(path, os.R_OK) and path.is_file()):
        return False
    with path.open("rb") as file:
        content = file.read(_SIGNATURE_BYTES)
        if kind is OutputKind.DRAWING:
            if path.name.endswith(DRAWING_SUFFIX) and re.match(_UNMARKED_DRAWING, content):
                return True
            file.seek(max(path.stat().st_size - _SIGNATURE_BYTES, 0))  # For a video's comment.
            content += file.read()
    return bool(re.match(_SIGNATURES[kind], content))


def check_output(path: Path, kind: OutputKind) -> None:
    """Raise an InputError if `path` is not writable, or holds anything but an output of `kind`."""
    try:
        if path.exists():
            if not (path.is_file() and os.access(path, os.W_OK)):
                raise OSError(0, "it is read-only, or not a regular file")
            path.open("rb+").close()  # On Windows, a file that a spreadsheet has open fails here.
            if path.stat().st_size and not is_output(path, kind):
                raise InputError(
                    f"{path}: exists, and is not {kind.value} that mixdet wrote, so it is not "
                    "overwritten; choose another path, or delete it first"
                )
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        with tempfile.TemporaryFile(dir=directory) as probe:
            probe.write(b"\0")
    except OSError as error:
        message = f"cannot be written ({error.strerror}); choose another path"
        raise InputError(f"{path}: {message}") from error
