"""The work directory of a training run: its location, its lock, and removal of stale files."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from mixdet.backbone.cache import get_cache_directory, get_user_cache
from mixdet.errors import InputError
from mixdet.training.task import TrainingTask
from mixdet.utils.hashing import compute_code_version, compute_digest
from mixdet.utils.locks import lock_path

# This file also marks a directory as one in which mixdet may delete files.
_CONFIG_FILE = "mixdet-config.json"


def get_runs_directory() -> Path:
    """Return the parent of the default work directories, in the user's cache."""
    return get_cache_directory().absolute() / "runs"


def ensure_writable_directory(directory: Path) -> Path:
    """Create `directory` if necessary and return it. Raise InputError if it is not writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        in_cache = directory.is_relative_to(get_runs_directory())
        remedy = "set MIXDET_CACHE to another directory" if in_cache else "choose another --workdir"
        raise InputError(f"{directory}: cannot be written ({error.strerror}); {remedy}") from error
    return directory


def get_work_directory(data: Path, output: Path | None, parent: Path | None) -> Path:
    """Return a directory in `parent` or the cache, which is the same for the same arguments."""
    if parent:
        return parent.absolute() / "mixdet-train"
    return get_runs_directory() / compute_digest(
        [str(path.resolve()) for path in (data, output) if path]
    )


@contextmanager
def open_work_directory(directory: Path, task: TrainingTask) -> Iterator[Path]:
    """Lock `directory`, delete incomplete or stale results, and yield the path for `task`'s."""
    if task.dataset.contains_path(directory):
        raise InputError(f"{directory}: is inside the data directory; choose another --workdir")
    message = f"Waiting for another run that has locked {directory}"
    with lock_path(ensure_writable_directory(directory), partial(click.echo, message, err=True)):
        directory.mkdir(exist_ok=True)  # The previous holder may have removed it.
        if any(directory.iterdir()) and not (directory / _CONFIG_FILE).exists():
            raise InputError(f"{directory}: contains unrelated files; choose another --workdir")
        (directory / _CONFIG_FILE).write_text(json.dumps(asdict(task.plan.config)), "utf-8")
        cache_key = compute_digest(
            [task.plan.compute_cache_key(), compute_code_version("mixdet.training.fit")]
        )
        results = directory / "results" / cache_key
        for path in results.parent.glob("[0-9a-f]" * len(cache_key)):
            if path != results:
                shutil.rmtree(path)
        for path in results.rglob(".partial-*"):
            path.unlink()
        _check_disk_space(directory, task.plan.estimate_disk_bytes())
        yield results


def _check_disk_space(directory: Path, total_bytes: int) -> None:
    required = total_bytes - sum(path.stat().st_size for path in directory.rglob("*"))
    get_user_cache().reserve_space(directory, required)
    if (free := shutil.disk_usage(directory).free) < required:
        raise InputError(
            f"{directory}: training needs {required / 1e6:,.0f} MB here, and {free / 1e6:,.0f} "
            "MB are free; free some space, or choose a --workdir on another disk"
        )
