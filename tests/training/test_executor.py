import threading
from concurrent.futures import CancelledError

import pytest

from mixdet.training.executor import ProgressExecutor


def test_map_items_progress_increases_to_one():
    fractions = []
    executor = ProgressExecutor(3, lambda step, fraction: fractions.append(fraction))
    assert executor.map_items(
        "Adding", lambda n: sum(executor.track_items(range(n))), [5, 3, 4]
    ) == [
        10,
        3,
        6,
    ]
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)
    assert len(set(fractions)) == 1 + 5 + 3 + 4


def test_map_items_first_error_cancels_other_jobs():
    executor, started, stopped = ProgressExecutor(2), threading.Event(), []

    def run_job(index):
        if index == 1:
            started.wait(60)
            raise KeyError(index)
        started.set()
        with pytest.raises(CancelledError):  # noqa: PT012
            for _ in range(3000):
                executor.report_progress(0)
                threading.Event().wait(0.01)
        stopped.append(index)

    with pytest.raises(KeyError):
        executor.map_items("Failing", run_job, range(2))
    assert stopped == [0]
