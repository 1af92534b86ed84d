"""Process-wide settings for the programs that mixdet owns: signals, streams, garbage collection."""

import atexit
import gc
import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# SIGBREAK exists only on Windows, and SIGHUP only elsewhere.
TERMINATION_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


class SignalInterrupt(KeyboardInterrupt):
    """Raised in the main thread on SIGINT, SIGTERM or SIGHUP."""


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Unwind the block on SIGINT, SIGTERM or SIGHUP, then exit with status 128 + the signal.

    The status holds even if the block catches or replaces the exception. A signal that the parent
    process ignores, as `nohup` does with SIGHUP, stays ignored.
    """
    received: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        received.append(signal_number)
        # `timeout` and a closing terminal signal twice. Only Ctrl-C may abort the cleanup.
        if signal_number == signal.SIGINT or not isinstance(sys.exception(), KeyboardInterrupt):
            raise SignalInterrupt

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in signal.Signals
        if signal_number.name in TERMINATION_SIGNALS
        and signal.getsignal(signal_number) != signal.SIG_IGN
    }
    try:
        yield
    except KeyboardInterrupt:
        received.append(signal.SIGINT)
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if received:
            sys.exit(128 + received[0])


def configure_streams() -> None:
    """Write UTF-8 and LF to a redirected stdout or stderr, where Windows uses a code page and CRLF.

    A name then needs no particular code page, and `> FILE` gives the same bytes as `-o FILE`.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")


def configure_gc() -> None:
    """Collect garbage rarely, since libraries and data sets are millions of long-lived objects."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
