"""Loading and running graphs."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from mixdet.errors import InputError
from mixdet.graph import runtime
from mixdet.graph.runtime import Graph


def test_threads_share_failed_load_and_retry_later(monkeypatch):
    loads, waiting = [], threading.Semaphore(0)

    class ObservedFuture(Future):
        def result(self):
            waiting.release()
            return super().result()

    def fail_to_load(model, thread_count):
        loads.append(model)
        for _ in range(2):
            waiting.acquire(timeout=60)
        raise InputError("download failed")

    monkeypatch.setattr(runtime, "Future", ObservedFuture)
    monkeypatch.setattr(runtime, "_create_session", fail_to_load)
    graph = Graph(bytes, 1)
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(graph.run, {}) for _ in range(3)]
    assert [str(future.exception()) for future in futures] == ["download failed"] * 3
    assert len(loads) == 1
    waiting.release(2)
    with pytest.raises(InputError):
        graph.run({})
    assert len(loads) == 2
