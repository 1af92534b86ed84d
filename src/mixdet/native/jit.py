"""JIT compilation with numba, through a kernel cache that many jobs and hosts can share."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import platform
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from platformdirs import user_cache_path

from mixdet.utils.files import write_atomically
from mixdet.utils.hashing import compute_digest, compute_source_version

# Reassociation lets sums vectorise. "ninf" is omitted, so infinities keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


def jit_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` as a single-threaded kernel without the GIL, compiled on first call."""
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy", fastmath=_FAST_MATH)
    compiled._cache = _KernelCache(function)
    compiled.compile = partial(_compile_once, compiled, compiled.compile)
    return cast(Function, compiled)


@cache
def get_kernel_cache_directory() -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("mixdet")) / "kernels"


class _KernelCache(NullCache):
    """One file per compiled kernel, named by a hash of everything that determines its code.

    numba's cache ignores changes to imported modules, lets two hosts store different code under
    one name, cannot be read-only, and loads the whole compiler even on a cache hit.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        self._source_version = compute_source_version(function.__module__)

    def get_path(self, signature: Any) -> Path:
        cpu_target_id = cpu_target.target_context.codegen().magic_tuple()
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        key = compute_digest([cpu_target_id, versions, self._source_version, str(signature)])
        return get_kernel_cache_directory() / f"{self._name}-{key}.nbc"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            parts = pickle.loads(self.get_path(sig).read_bytes())
        except OSError, EOFError, pickle.UnpicklingError:
            return None
        rtsys.initialize(target_context)
        return cast(Any, CompileResult)._rebuild(target_context, *parts)

    def save_overload(self, sig: Any, cres: Any) -> None:
        if not cres.library.has_dynamic_globals:
            with contextlib.suppress(OSError), write_atomically(self.get_path(sig)) as temp_path:
                temp_path.write_bytes(dumps(cres._reduce()))


def _compile_once(compiled: Any, compile_kernel: Callable[[Any], Any], signature: Any) -> Any:
    if os.access(compiled._cache.get_path(signature), os.R_OK):
        return compile_kernel(signature)
    _log_compilation()
    with _lock_compilation():
        return compile_kernel(signature)


@cache
def _log_compilation() -> None:
    if not multiprocessing.parent_process():
        logging.getLogger("mixdet").warning(
            "Compiling for this processor, which takes a few seconds. Later runs reuse %s",
            get_kernel_cache_directory(),
        )


@contextlib.contextmanager
def _lock_compilation() -> Iterator[None]:
    """Hold a per-host lock against duplicate compilation, if the cache directory is writable."""
    from filelock import FileLock

    path = get_kernel_cache_directory() / f"{platform.node()}.lock"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path, is_singleton=True))
        yield
