"""Running ONNX graphs with ONNX Runtime."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np


class Graph:
    """The ONNX model of `serialise(*arguments)`, loaded on first use. It is thread-safe."""

    def __init__(self, serialise: Callable[..., bytes], *arguments: Any) -> None:
        self._serialise = partial(serialise, *arguments)
        self._sessions: dict[int, Future[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self._serialise,)

    def run(self, inputs: Mapping[str, Any], thread_count: int = 1) -> dict[str, np.ndarray]:
        """Return the outputs by name. Entries of `inputs` that the model lacks are ignored."""
        session = self._get_session(thread_count)
        feed = {item.name: np.asarray(inputs[item.name]) for item in session.get_inputs()}
        names = [item.name for item in session.get_outputs()]
        return dict(zip(names, session.run(names, feed), strict=True))

    def _get_session(self, thread_count: int) -> Any:
        """Concurrent callers share one load, and so one failure."""
        future: Future[Any] = Future()
        if (pending := self._sessions.setdefault(thread_count, future)) is future:
            try:
                future.set_result(_create_session(self._serialise(), thread_count))
            except BaseException as error:
                del self._sessions[thread_count]
                future.set_exception(error)
        return pending.result()


def _create_session(model: bytes, thread_count: int) -> Any:
    # ONNX Runtime reads this variable when it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = thread_count, 1
    # Threads that spin after a run would take the cores of the next graph.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
