"""Locks between processes, on every operating system."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK_SUFFIX = ".lock"


@contextmanager
def lock_path(path: Path, on_contention: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold an exclusive lock on `path`, which need not exist, through a lock file beside it.

    If another holder has it, call `on_contention`, which may raise, and then wait. The lock file is
    deleted afterwards. The operating system releases the lock if the process is killed.
    """
    from filelock import FileLock, Timeout

    lock_file = path.with_name(path.name + LOCK_SUFFIX)
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        on_contention()
        lock.acquire()
    try:
        yield
    finally:
        # On Unix, a waiter retries if its file was unlinked. On Windows, `release` deletes it.
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
