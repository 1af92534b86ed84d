"""Run the mixdet commands in argv[1], a JSON list, under the restrictions of Windows.

Unix-only modules and attributes are hidden from mixdet, but not from its libraries, which have
their own Windows code. Open or memory-mapped files cannot be renamed or deleted.
"""

import builtins
import json
import os
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

UNIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "snakemake", "termios", "tty"}
UNIX_ATTRIBUTES = {
    os: (
        *("O_CLOEXEC", "O_DIRECTORY", "O_NOFOLLOW", "O_NONBLOCK", "chown", "fdatasync", "fork"),
        *("geteuid", "getloadavg", "getuid", "killpg", "mkfifo", "nice", "pread", "pwrite"),
        *("register_at_fork", "sched_getaffinity", "setsid", "statvfs", "sysconf", "uname"),
    ),
    signal: (
        *("SIGALRM", "SIGCHLD", "SIGHUP", "SIGKILL", "SIGPIPE", "SIGQUIT", "SIGUSR1"),
        *("alarm", "pthread_kill", "pthread_sigmask", "setitimer"),
    ),
}
WINDOWS_MODULES = {
    module.__name__: SimpleNamespace(**{k: v for k, v in vars(module).items() if k not in hidden})
    for module, hidden in UNIX_ATTRIBUTES.items()
}
import_module = builtins.__import__


def import_as_on_windows(name, globals=None, locals=None, fromlist=(), level=0):
    if (globals or {}).get("__name__", "").startswith("mixdet"):
        if name.partition(".")[0] in UNIX_MODULES:
            raise ModuleNotFoundError(name)
        if name in WINDOWS_MODULES:
            return WINDOWS_MODULES[name]
    return import_module(name, globals, locals, fromlist, level)


def list_files_in_use():
    paths = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    maps = Path("/proc/self/maps").read_text(encoding="utf-8").splitlines()
    return [*filter(os.path.isfile, paths), *(line.split(maxsplit=5)[-1] for line in maps)]


def reject_files_in_use(event, arguments):
    """Raise an error that no handler of OSError hides. filelock deletes its own lock files."""
    if event in ("os.remove", "os.rename", "shutil.rmtree"):
        for argument in arguments[: 2 if event == "os.rename" else 1]:
            path = os.path.realpath(argument)
            if not path.endswith(".lock") and os.path.lexists(path):
                in_use = [name for name in list_files_in_use() if f"{name}/".startswith(f"{path}/")]
                assert not in_use, f"{event} while in use: {in_use}"


if __name__ == "__main__":
    builtins.__import__ = import_as_on_windows
    sys.addaudithook(reject_files_in_use)
    warnings.filterwarnings("error", category=EncodingWarning, module="mixdet")
    sys.stdout.reconfigure(encoding="cp1252", newline="\r\n")

    from mixdet.audit import pipeline
    from mixdet.cli.main import main

    pipeline.FOLD_COUNT = 2  # Each fold trains a model.
    for command in json.loads(sys.argv[1]):
        main(command, standalone_mode=False)
