from types import SimpleNamespace

from mixdet.utils import console
from mixdet.utils.console import format_table, show_progress


def test_show_progress_draws_bars_on_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress() as report_progress:
        report_progress("First", 1)
        report_progress("Second", 0.2)
    first, second = capsys.readouterr().err.splitlines()[-3:-1]
    assert "First" in first
    assert "100%" in first
    assert "20%" in second


def test_show_progress_logs_lines_without_terminal(monkeypatch, capsys):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    with show_progress() as report_progress:
        for step, fraction in [("First", 0), ("First", 0.5), ("Second", 0.2)]:
            report_progress(step, fraction)
    assert capsys.readouterr().err == "First: 0% done\nSecond: 20% done\n"


def test_format_table_does_not_wrap_names_in_pipe(monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    name = "[red]" + "n" * 100
    assert format_table(["class", "AP"], [[name, "0.5"]]).split()[-2:] == [name, "0.5"]


def test_log_progress_rate_excludes_resumed_items(monkeypatch, capsys):
    times = iter([0, 1, 2, 6, 12, 14])
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(times)))
    assert list(console.log_progress("abcde", 20, resumed_count=2)) == list("abcde")
    expected = "Detecting: 4 of 20 images, 5000.0 ms per image, 0:01:20 left\n"
    assert capsys.readouterr().err == expected
