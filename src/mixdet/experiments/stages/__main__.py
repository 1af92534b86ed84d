"""Run one job: `python -m mixdet.experiments.stages LOG`, with JSON [call, files] on stdin.

`call` is from `JobContext.serialize_call`, and `files` has the rule's named inputs and outputs.
Both become keyword arguments of their annotated types, except `rerun_key` and empty file lists.
"""

import json
import logging
import os
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

# One thread a job makes results independent of the core count. Libraries read these on import.
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "LOKY_MAX_CPU_COUNT"),
)

logger = logging.getLogger("mixdet")


def run_job(log_path: str) -> None:
    """Call the stage function that standard input describes, and log to `log_path`."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    from mixdet.utils.process import configure_gc

    configure_gc()
    from pydantic import validate_call

    from mixdet.errors import InputError
    from mixdet.utils import hdf5

    Path(log_path).parent.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(filename=log_path, filemode="w", encoding="utf-8", format="%(message)s")
    logger.setLevel(logging.INFO)
    # On a full disk logging fails too, and its tracebacks would hide the error message.
    logging.raiseExceptions = False
    call, files = json.load(sys.stdin)
    arguments = call.pop("arguments")
    hdf5.provenance.update(call, settings=json.dumps(arguments))
    arguments.pop("rerun_key", None)
    for name, value in files.items():
        if value:
            arguments[name] = Path(value) if isinstance(value, str) else list(map(Path, value))
    try:
        validate_call(resolve_name(call["stage"]))(**arguments)
    except (InputError, OSError) as error:
        logger.error("Error: %s", error)
        sys.exit(f"Error: {error}")
    except Exception:
        logger.exception("Error: %s failed", call["stage"])
        raise
    logger.info("done: %.1f CPU s, %.0f MB", time.process_time(), _get_peak_rss_bytes() / 1e6)


def _get_peak_rss_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


if __name__ == "__main__":
    # A conda environment has the libraries but not mixdet. Appended, so that its libraries win.
    sys.path.append(str(Path(__file__).parents[3]))
    run_job(*sys.argv[1:])
