"""The files of `mixdet detect -o FILE`, and the checks of `--resume`.

FILE                the detections; only ever complete
FILE.status         a CSV row for each image, frame or failure
FILE.partial        FILE while it is being written; likewise FILE.status.partial
.FILE.journal       the journal of an unfinished run
.FILE.finished      the settings, hash and summary of a finished run
"""

import csv
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any, NamedTuple

import click

from mixdet.cli.journal import Journal
from mixdet.cli.sources import SourceError
from mixdet.errors import InputError
from mixdet.evaluate.cells import escape_csv_field
from mixdet.evaluate.csv_file import PARTIAL_SUFFIX
from mixdet.evaluate.table import ImageResult
from mixdet.utils.files import write_atomically
from mixdet.utils.locks import lock_path

_STATUS_HEADER = "image,frame,status,detection_count,error\n"


class RunSettings(NamedTuple):
    """Everything that determines the output of a run, as JSON values."""

    options: dict[str, Any]
    """Values by the name under which a difference is reported."""
    inputs: list[list[Any]]
    """The name, size and modification time of each source."""

    def describe_differences(self, stored: RunSettings) -> list[str]:
        """Return a phrase for each option that differs from `stored`, and for the first input."""
        differences = [
            f"{name} was {_format_value(stored.options.get(name))}, now {_format_value(value)}"
            for name, value in self.options.items()
            if stored.options.get(name) != value
        ]
        for position, (old, new) in enumerate(zip_longest(stored.inputs, self.inputs), start=1):
            if old != new:
                old_name, new_name = (entry[0] if entry else "absent" for entry in (old, new))
                if old and new and old_name == new_name:
                    return [*differences, f"{new_name} has another size or modification time"]
                return [*differences, f"input {position} was {old_name}, now {new_name}"]
        return differences


def _format_value(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def stat_input(name: str) -> list[Any]:
    """Return the entry of `RunSettings.inputs` for the file `name`, which may be missing."""
    with suppress(OSError):
        stat = Path(name).stat()
        return [name, stat.st_size, stat.st_mtime_ns]
    return [name]


def hash_file(path: Path) -> str:
    """Return 16 hex digits of the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


class OutputFiles:
    """The output file `path`, with its status file and its resume state."""

    def __init__(self, path: Path) -> None:
        self.path, self.status_path = path, path.with_name(f"{path.name}.status")
        self._journal_path = path.with_name(f".{path.name}.journal")
        self._backup_path = path.with_name(f".{path.name}.journal-backup")
        self._record_path = path.with_name(f".{path.name}.finished")

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other runs on this output. The system releases the lock of a killed process."""

        def reject_run() -> None:
            raise InputError(f"{self.path}: another run is writing this file")

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with lock_path(self.path.with_name(f".{self.path.name}"), reject_run):
            if _read_line(self.status_path) not in (b"", _STATUS_HEADER.encode()):
                raise InputError(
                    f"{self.status_path}: exists, and is not a status file that mixdet wrote; "
                    "choose another output, or delete it first"
                )
            yield

    def check_resume(self, settings: RunSettings) -> dict[str, Any] | None:
        """Return the summary of a finished run, or None if there is work to do.

        Raises InputError if the interrupted or finished run had other `settings`.
        """
        if path := next(filter(Path.exists, (self._journal_path, self._backup_path)), None):
            state = self._read_state(path)
        elif not (self.path.exists() and self.path.stat().st_size):
            return None
        else:
            state = self._read_state(self._record_path)
            if state["digest"] != hash_file(self.path):
                raise self._create_resume_error("it was modified after its run finished")
        if differences := settings.describe_differences(RunSettings(*state["settings"])):
            raise self._create_resume_error("; ".join(differences))
        return state.get("summary")

    def _read_state(self, path: Path) -> dict[str, Any]:
        try:
            return json.loads(_read_line(path))
        except ValueError as error:
            reason = f"{path.name}, the record of its run, is missing or damaged"
            raise self._create_resume_error(reason) from error

    def _create_resume_error(self, reason: str) -> InputError:
        return InputError(f"{self.path}: cannot resume: {reason}. To start again, omit --resume")

    def open_journal(self, settings: RunSettings, *, resume: bool) -> Journal:
        """Return the journal of the interrupted run if there is one to `resume`; else a new one."""
        # An accidental restart sets the journal aside, so that `resume` can still recover it.
        journal_path, backup_path = self._journal_path, self._backup_path
        header = _encode_state({"settings": settings})
        matching = [path for path in (journal_path, backup_path) if _read_line(path) == header]
        longest = max(matching, key=lambda path: path.stat().st_size, default=None)
        if longest and resume:
            longest.replace(journal_path)
            return Journal(journal_path)
        if longest:
            longest.replace(backup_path)
            message = "starting again. To continue the interrupted run, stop and add --resume."
            click.echo(f"{self.path}: {message}", err=True)
        else:
            backup_path.unlink(missing_ok=True)
        _write_state(journal_path, {"settings": settings})
        return Journal(journal_path)

    @contextmanager
    def write_files(self, *, in_place: bool = False) -> Iterator[tuple[IO[str], IO[str]]]:
        """Yield the detections and status files, which get their final names if the block succeeds.

        With `in_place` they have those names from the start.
        """
        suffix = "" if in_place else PARTIAL_SUFFIX
        paths = {Path(f"{path}{suffix}"): path for path in (self.status_path, self.path)}
        status_path, path = paths
        with (
            path.open("w", encoding="utf-8", newline="") as file,
            status_path.open(
                "w", encoding="utf-8", errors="backslashreplace", newline=""
            ) as status,
        ):
            yield file, status
            for stream in (file, status):
                stream.flush()
                os.fsync(stream.fileno())
        for partial_path, final_path in paths.items():
            partial_path.replace(final_path)

    def mark_finished(self, settings: RunSettings, summary: dict[str, Any]) -> None:
        """Replace the closed journal with the record that `check_resume` reads."""
        state = {"settings": settings, "digest": hash_file(self.path), "summary": summary}
        _write_state(self._record_path, state)
        self._backup_path.unlink(missing_ok=True)
        self.discard_unfinished_run()

    def discard_unfinished_run(self) -> None:
        """Delete the closed journal and the partial files."""
        self._journal_path.unlink(missing_ok=True)
        for path in (self.path, self.status_path):
            Path(f"{path}{PARTIAL_SUFFIX}").unlink(missing_ok=True)


def _read_line(path: Path) -> bytes:
    """Return the first line of the file at `path`, or nothing if it is missing."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.readline()
    return b""


def _encode_state(state: dict[str, Any]) -> bytes:
    return json.dumps(state).encode() + b"\n"


def _write_state(path: Path, state: dict[str, Any]) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(_encode_state(state))


def write_status(
    file: IO[str], results: Iterable[ImageResult | InputError]
) -> Iterator[ImageResult | InputError]:
    """Yield `results`, and then write a row to `file` for each result and each read error."""
    file.write(_STATUS_HEADER)
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_STRINGS)
    for result in results:
        yield result
        if isinstance(result, ImageResult):
            name, count = escape_csv_field(result.image), len(result.detections)
            writer.writerow([name, result.frame or 0, "ok", count, None])
        elif isinstance(result, SourceError):
            name, message = escape_csv_field(result.image), escape_csv_field(str(result))
            writer.writerow([name, None, "failed", None, message])
        file.flush()
