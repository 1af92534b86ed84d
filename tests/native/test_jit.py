"""The kernel cache, tested from separate processes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mixdet

KERNEL = """
from mixdet.factor import FACTOR
import mixdet.native.jit

@mixdet.native.jit.jit_compile
def scale_value(x):
    return FACTOR * x

def print_result(x):
    print(scale_value(x), "compiled" if scale_value.stats.cache_misses else "cached")
"""


@pytest.fixture
def package(tmp_path):
    """A copy of mixdet with one more kernel, which is quick to compile."""
    directory = tmp_path / "site/mixdet"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(mixdet.__file__).parent, directory, ignore=ignored)
    (directory / "scaling.py").write_text(KERNEL)
    (directory / "factor.py").write_text("FACTOR = 2")
    (tmp_path / "home").mkdir()
    return directory


@pytest.fixture
def start_process(package, tmp_path):
    """Return a function that starts a process which calls the kernel, with an empty HOME."""

    def start_process(argument, host="one", **environment):
        script = f"import platform; platform.node = lambda: {host!r}; import mixdet.scaling as s"
        return subprocess.Popen(
            [sys.executable, "-B", "-c", f"{script}; s.print_result({argument})"],
            env={"HOME": str(tmp_path / "home"), "PYTHONPATH": str(package.parent), **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start_process


def read_stdout(process):
    text, _ = process.communicate()
    assert process.returncode == 0
    return text.strip()


def test_jit_compile_runs_once_for_concurrent_jobs(start_process):
    # Two signatures: without a lock, one's machine code can be stored under the other's name.
    processes = [start_process(argument) for argument in [3, 0.25] * 3]
    assert sorted(map(read_stdout, processes)) == [
        *("0.5 cached", "0.5 cached", "0.5 compiled"),
        *("6 cached", "6 cached", "6 compiled"),
    ]


def test_jit_compile_shares_cache_between_equal_cpus(start_process):
    assert read_stdout(start_process(3)) == "6 compiled"
    assert read_stdout(start_process(3, host="two", NUMBA_CPU_NAME="generic")) == "6 compiled"
    assert read_stdout(start_process(3, host="three")) == "6 cached"


def test_jit_compile_keys_do_not_collide_across_hosts(start_process, tmp_path):
    processes = [
        start_process(3, "a"),
        start_process(0.25, "b"),
        start_process(3, "c", NUMBA_CPU_NAME="generic"),
    ]
    assert list(map(read_stdout, processes)) == ["6 compiled", "0.5 compiled", "6 compiled"]
    assert len([*(tmp_path / "home").rglob("*.nbc")]) == 3


def test_jit_compile_invalidates_on_imported_module_change(start_process, package):
    assert read_stdout(start_process(3)) == "6 compiled"
    (package / "factor.py").write_text("FACTOR = 10")
    assert read_stdout(start_process(3)) == "30 compiled"


def test_jit_compile_logs_only_on_cache_miss(start_process):
    assert "Compiling for this processor" in start_process(3).communicate()[1]
    assert start_process(3).communicate()[1] == ""


def test_jit_compile_reuses_cache_after_relocation(start_process, package, tmp_path):
    assert read_stdout(start_process(3)) == "6 compiled"
    moved = shutil.copytree(package, tmp_path / "moved/mixdet", copy_function=shutil.copyfile)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "home").rglob("*")}
    assert read_stdout(start_process(3, host="two", PYTHONPATH=str(moved.parent))) == "6 cached"
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "home").rglob("*")} == before


def test_jit_compile_replaces_truncated_cache_file(start_process, tmp_path):
    assert read_stdout(start_process(3)) == "6 compiled"
    (file,) = (tmp_path / "home").rglob("*.nbc")
    file.write_bytes(file.read_bytes()[:1000])
    assert [read_stdout(start_process(3)), read_stdout(start_process(3))] == [
        "6 compiled",
        "6 cached",
    ]


def test_jit_compile_leaves_installation_unchanged(start_process, package):
    before = sorted(package.rglob("*"))
    assert [read_stdout(start_process(3)), read_stdout(start_process(3))] == [
        "6 compiled",
        "6 cached",
    ]
    assert sorted(package.rglob("*")) == before


def test_jit_compile_without_writable_home(start_process, package, tmp_path):
    # Root ignores permissions, so replace the directory with a file.
    (tmp_path / "home").rmdir()
    (tmp_path / "home").touch()
    before = sorted(package.rglob("*"))
    assert read_stdout(start_process(3)) == "6 compiled"
    assert sorted(package.rglob("*")) == before
