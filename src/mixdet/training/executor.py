"""Running the steps of training on the thread pool, with progress reports and cancellation."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, as_completed
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

from mixdet.utils.threads import count_cores, create_thread_pool

type ProgressCallback = Callable[[str, float], None]
"""Receives the name of a step and its completed fraction, from 0 to 1."""


class ProgressExecutor:
    """Threads suffice, because the compiled kernels and the backbone release the GIL."""

    def __init__(self, cores: int | None = 1, on_progress: ProgressCallback | None = None) -> None:
        self.thread_count = cores or count_cores()
        self._on_progress = on_progress or (lambda step, fraction: None)
        self._cancelled, self._local = threading.Event(), threading.local()

    def map_items[T, R](self, step: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Return `function` of each item, in order. An exception cancels the remaining work."""
        fractions, lock = [0.0] * len(items), threading.Lock()

        def process_item(index: int) -> R:
            def set_fraction(fraction: float) -> None:
                with lock:
                    fractions[index] = fraction
                    self._on_progress(step, fmean(fractions))

            self._local.set_fraction = set_fraction
            self.report_progress(0)
            result = function(items[index])
            set_fraction(1)
            return result

        with create_thread_pool(self.thread_count) as pool:
            try:
                futures = [pool.submit(process_item, index) for index in range(len(items))]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self._cancelled.set()
                raise
        return [future.result() for future in futures]

    @contextmanager
    def open_step(self, step: str) -> Iterator[tuple[Callable[..., Any], Callable[[float], None]]]:
        """Yield an ordered parallel `map` and a progress callback, for a step that is a loop."""
        with create_thread_pool(self.thread_count) as pool:
            yield lambda *arguments: list(pool.map(*arguments)), partial(self._on_progress, step)

    def report_progress(self, fraction: float) -> None:
        """Report the completed `fraction` of this thread's item, or raise if it is cancelled."""
        if self._cancelled.is_set():
            raise CancelledError
        self._local.set_fraction(fraction)

    def track_items[T](self, items: Sequence[T]) -> Iterable[T]:
        """Yield `items`, the parts of this thread's work, and report progress before each."""
        for index, item in enumerate(items):
            self.report_progress(index / len(items))
            yield item
