"""Python runs this in every job of a test, to count the job's threads or to kill it.

PROBE_DIRECTORY receives its records. The first job of each rule in PROBE_KILL is killed, as
PROBE_MODE says.
"""

import atexit
import gc
import os
import re
import signal
import sys
from pathlib import Path


def record_thread_count():
    # Libraries keep their thread pools until exit.
    import psutil

    Path(DIRECTORY, f"{RULE}.threads").write_text(str(psutil.Process().num_threads()))


def kill_process(pid):
    KILLED_MARKER.touch()
    os.kill(pid, signal.SIGKILL)


def kill_run_while_writing(event, arguments):
    if event == "os.rename" and Path(arguments[0]).name.startswith(".partial-"):
        os.truncate(arguments[0], Path(arguments[0]).stat().st_size // 2)
        kill_process(PROCESS_GROUP)
    # These rules write many files into a directory.
    if event == "open" and RULE in ("scenes", "download") and "val0003" in str(arguments[0]):
        kill_process(PROCESS_GROUP)


PROCESS_GROUP = 0  # The test starts each run in a session of its own.
IS_JOB = sys.orig_argv[2:3] == ["mixdet.experiments.stages"]
# A log's path ends with the rule's name, and then any split and shard.
RULE = re.search(r"(\w+)(/(train|val|test))?(/\d+)?\.log$", sys.orig_argv[3])[1] if IS_JOB else None
DIRECTORY = os.environ["PROBE_DIRECTORY"]
KILLED_MARKER = Path(DIRECTORY, f"{RULE}.killed")

if RULE:
    atexit.register(record_thread_count)
else:
    gc.disable()  # It takes an eighth of Snakemake's start-up, before any Snakefile is read.
if RULE in os.environ.get("PROBE_KILL", "").split() and not KILLED_MARKER.exists():
    match os.environ["PROBE_MODE"]:
        case "run, while writing":
            sys.addaudithook(kill_run_while_writing)
        case "run, after writing":
            atexit.register(kill_process, PROCESS_GROUP)
        case "job only":
            kill_process(os.getpid())
