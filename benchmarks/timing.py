"""Single-threaded timing. Competing functions are interleaved, so that system load affects all."""

import os
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any, NamedTuple

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from mixdet.utils.threads import limit_thread_budget

_SCOPES = ExitStack()


def use_one_thread() -> None:
    cv2.setNumThreads(1)
    threadpool_limits(1)
    _SCOPES.enter_context(limit_thread_budget(1))


def time_interleaved(
    functions: Sequence[Callable[[Any], Any]],
    inputs: Sequence[Any],
    rounds: int,
    average: Callable[[list[float]], float] = median,
) -> list[float]:
    """Return each function's `average` CPU milliseconds for one of `inputs`, after a warm-up."""
    times: list[list[float]] = [[] for _ in functions]
    for item in [inputs[0], *list(inputs) * rounds]:
        for function, samples in zip(functions, times, strict=True):
            start = time.process_time()
            function(item)
            samples.append(1e3 * (time.process_time() - start))
    return [average(samples[1:]) for samples in times]


class ResourceUsage(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def measure_command(command: Sequence[Any], **options: Any) -> ResourceUsage:
    """Run `command`, which must succeed, and return its time and peak memory."""
    start = time.perf_counter()
    process = subprocess.Popen(
        command, **{"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    cpu = usage.ru_utime + usage.ru_stime
    return ResourceUsage(time.perf_counter() - start, cpu, usage.ru_maxrss * 1024 / 1e6)


def measure_matmul_gflops() -> float:
    """Return the core's float32 GFLOP/s, as a reference for absolute times."""
    matrix = np.ones((2048, 2048), np.float32)
    (milliseconds,) = time_interleaved([lambda operand: operand @ operand], [matrix], 5)
    return 2 * 2048**3 / milliseconds / 1e6


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, each row as soon as `rows` yields it."""
    print("\n|", " | ".join(headings), "|\n|" + "---|" * len(headings))
    for row in rows:
        print("|", " | ".join(map(_format_cell, row)), "|", flush=True)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.3g}" if cell < 100 else f"{cell:,.0f}"
    return str(cell)
