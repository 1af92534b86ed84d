import threading

import numpy as np  # noqa: F401  It loads a BLAS library.
import pytest
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_limits

from mixdet.utils.threads import (
    count_cores,
    get_thread_budget,
    limit_blas_threads,
    limit_thread_budget,
    map_in_order,
)


def get_blas_thread_counts(_=None):
    return {info["num_threads"] for info in ThreadpoolController().select(user_api="blas").info()}


@pytest.mark.parametrize("item_count", [0, 2, 20])
def test_map_in_order_yields_results_before_source_error(item_count):
    def generate_items():
        yield from range(item_count)
        raise OSError("camera disconnected")

    results = map_in_order(str, generate_items(), cores=2)
    assert [next(results) for _ in range(item_count)] == [*map(str, range(item_count))]
    with pytest.raises(OSError, match="camera disconnected"):
        next(results)


def test_map_in_order_limits_blas_only_while_working():
    with threadpool_limits(2):
        OpenBLASController.clear_controlling_thread()
        results = map_in_order(get_blas_thread_counts, [0], cores=2)
        assert next(results) == {1}
        assert get_blas_thread_counts() == {2}


def test_limit_blas_threads_overlapping_users_restore_once():
    entered, released = threading.Event(), threading.Event()

    @limit_blas_threads()
    def hold_limit():
        entered.set()
        released.wait()

    with threadpool_limits(2):
        thread = threading.Thread(target=hold_limit, daemon=True)
        with limit_blas_threads():
            thread.start()
            entered.wait()
        assert get_blas_thread_counts() == {1}
        released.set()
        thread.join()
        assert get_blas_thread_counts() == {2}


def test_thread_budget_is_one_in_a_pool():
    assert get_thread_budget() == count_cores()
    with limit_thread_budget(5), limit_thread_budget(None):
        assert get_thread_budget() == 5
        assert list(map_in_order(lambda _: get_thread_budget(), range(3), 2)) == [1, 1, 1]
    assert get_thread_budget() == count_cores()
