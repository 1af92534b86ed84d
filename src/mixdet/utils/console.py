"""Console output: the table and the progress bar of all commands. rich is imported on use."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import click


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return `rows` as a table of one name column and right-aligned value columns. No markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        Column(headings[0], overflow="fold"),
        *(Column(text.replace(" ", "\n"), justify="right", no_wrap=True) for text in headings[1:]),
        box=box.SIMPLE,
        padding=(0, 1, 0, 0),
    )
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # Do not wrap names in a file or a pipe.
    with console.capture() as captured:
        console.print(table)
    return captured.get().removesuffix("\n")


_LOG_INTERVAL_SECONDS = 30
_ITEM_LOG_INTERVAL_SECONDS = 10


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback (step, fraction) that draws bars on a terminal, and otherwise logs lines."""
    from rich.console import Console
    from rich.progress import Progress, TaskID

    bars = Progress(console=Console(stderr=True), redirect_stdout=False, speed_estimate_period=3600)
    tasks: dict[str, TaskID] = {}
    next_log_times: dict[str, float] = {}

    def update_bar(step: str, fraction: float) -> None:
        if step not in tasks:
            tasks[step] = bars.add_task(step, total=1)
        bars.update(tasks[step], completed=fraction)

    def log_fraction(step: str, fraction: float) -> None:
        if (now := time.monotonic()) >= next_log_times.get(step, now):
            click.echo(f"{step}: {fraction:.0%} done", err=True)
            next_log_times[step] = now + _LOG_INTERVAL_SECONDS

    if bars.console.is_interactive:
        with bars:
            yield update_bar
    else:
        yield log_fraction


def log_progress[Item](items: Iterable[Item], count: int, resumed_count: int = 0) -> Iterator[Item]:
    """Yield `items`, and log the count, the rate and the remaining time to stderr at intervals.

    `count` is the expected total, or 0. The first `resumed_count` items do not affect the rate.
    """
    start_time = last_log_time = time.monotonic()
    for completed_count, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if completed_count <= resumed_count:
            start_time = now
        elif now - last_log_time >= _ITEM_LOG_INTERVAL_SECONDS:
            last_log_time, latency = now, (now - start_time) / (completed_count - resumed_count)
            total = remaining = ""
            if count >= completed_count:
                total = f" of {count}"
                remaining = (
                    f", {timedelta(seconds=round((count - completed_count) * latency))} left"
                )
            rate = f"{latency * 1000:.1f} ms per image"
            click.echo(f"Detecting: {completed_count}{total} images, {rate}{remaining}", err=True)
