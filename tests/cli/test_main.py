import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

from mixdet.cli.info import info
from mixdet.cli.main import COMMANDS, main

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def test_main_help_lists_commands_without_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "mixdet", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    listed = result.stdout.partition("Commands:\n")[2].splitlines()
    assert tuple(line.split()[0] for line in listed) == COMMANDS
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "numba", "pydantic", "snakemake"}


@pytest.fixture
def run_command(monkeypatch):
    """Return a function that runs its argument as a command's body, and returns the exit status."""

    def run_body(body):
        monkeypatch.setattr(info, "callback", lambda **_: body())
        return CliRunner().invoke(main, ["info", "model"]).exit_code

    # A shell starts background commands, such as a CI job, with some signals ignored.
    handlers = [signal.signal(signal_number, signal.SIG_DFL) for signal_number in SIGNALS]
    yield run_body
    for signal_number, handler in zip(SIGNALS, handlers, strict=True):
        signal.signal(signal_number, handler)


@pytest.mark.parametrize("signal_number", SIGNALS)
def test_main_signal_runs_cleanup_and_sets_status(run_command, signal_number):
    events = []

    def interrupt_twice():
        try:
            signal.raise_signal(signal_number)
            events.append("continued")
        finally:
            signal.raise_signal(signal.SIGTERM)
            events.append("cleaned up")

    assert run_command(interrupt_twice) == 128 + signal_number
    assert events == ["cleaned up"]
    assert signal.getsignal(signal_number) == signal.SIG_DFL


def test_main_caught_interrupt_still_sets_status(run_command):
    def suppress_interrupt():
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)

    assert run_command(suppress_interrupt) == 143


def test_main_ignored_signal_stays_ignored(run_command):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert run_command(lambda: signal.raise_signal(signal.SIGHUP)) == 0
