"""The package's thread pool, and the limit on BLAS threads that prevents oversubscription."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

_PREFETCH_PER_THREAD = 3

_thread_budget: ContextVar[int | None] = ContextVar("thread_budget", default=None)
_blas_lock, _blas_user_count = threading.Lock(), 0
_restore_blas_limits: Callable[[], None]


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], cores: int | None = None
) -> Generator[Result]:
    """Yield `function` of each of `items` in order, computed on `cores` threads (default: all).

    A few items per thread are read ahead. If iterating `items` raises, the results of the earlier
    items are yielded first, which `Executor.map` does not do.
    """
    pending: deque[Future[Result]] = deque()
    iterator, thread_count, source_error = iter(items), cores or count_cores(), None
    with create_thread_pool(thread_count) as pool:
        while True:
            try:
                item = next(iterator)
            except StopIteration:
                break
            except Exception as error:
                source_error = error
                break
            pending.append(pool.submit(function, item))
            if len(pending) >= thread_count * _PREFETCH_PER_THREAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    if source_error is not None:
        raise source_error


@contextmanager
def create_thread_pool(cores: int | None) -> Generator[ThreadPoolExecutor]:
    """Yield a pool of `cores` threads (default: all), whose tasks use one BLAS thread each.

    On exit, tasks that have not started are cancelled, and running ones are awaited.
    """
    pool = _SingleThreadedBlasPool(cores or count_cores())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


class _SingleThreadedBlasPool(ThreadPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        function = limit_thread_budget(1)(limit_blas_threads()(function))
        return super().submit(function, *args, **kwargs)


@contextmanager
def limit_thread_budget(cores: int | None) -> Generator[None]:
    """Let the calling thread's work use `cores` threads. None keeps the current budget."""
    with _thread_budget.set(cores or _thread_budget.get()):
        yield


def get_thread_budget() -> int:
    """Return how many threads one image may use: one in a pool's task, and by default all cores."""
    return _thread_budget.get() or _count_cores_once()


@cache
def _count_cores_once() -> int:
    return count_cores()


def count_cores() -> int:
    from joblib import cpu_count  # It knows a container's CPU quota, but is slow to import.

    return int(cpu_count())


@contextmanager
def limit_blas_threads() -> Generator[None]:
    """Limit BLAS to one thread, and restore the previous limit afterwards. It is thread-safe.

    OpenBLAS on native threads has one limit per process, which the last user to exit restores.
    threadpoolctl lets only one thread control that limit, so control is released after each change.
    """
    global _blas_user_count, _restore_blas_limits
    per_process, per_thread = _find_blas_libraries(len(sys.modules))
    with _blas_lock:
        if not _blas_user_count:
            _restore_blas_limits = per_process.limit(limits=1).restore_original_limits
            OpenBLASController.clear_controlling_thread()
        _blas_user_count += 1
    try:
        with per_thread.limit(limits=1):
            yield
    finally:
        with _blas_lock:
            _blas_user_count -= 1
            if not _blas_user_count:
                _restore_blas_limits()
                OpenBLASController.clear_controlling_thread()


@lru_cache(maxsize=1)
def _find_blas_libraries(module_count: int) -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return the BLAS libraries whose limit is per process, and those where it is per thread.

    The search takes milliseconds, so it is cached until an import changes `module_count`.
    """
    blas = ThreadpoolController().select(user_api="blas")
    per_thread = blas.select(internal_api="mkl", threading_layer="openmp")
    return blas.select(threading_layer=["pthreads", "windows"]), per_thread
