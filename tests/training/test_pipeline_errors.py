"""Errors and interruptions of `mixdet train`, with the training step replaced."""

import errno
import os
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from mixdet.backbone import weights
from mixdet.cli.main import main

EXISTING_OUTPUTS = {
    Path("model.h5"): "mixdet model\n",
    Path("model.report.html"): "<title>mixdet training report</title>",
}


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def train(small_dataset, monkeypatch):
    """Return a function that runs the command, with two calls of `job` instead of training."""

    def run_command(*options, job=raise_disk_full):
        def run_jobs(plan, directory, executor):
            executor.map_items("Working", lambda index: job(executor, index), range(2))

        monkeypatch.setattr("mixdet.training.pipeline.fit_detector", run_jobs)
        arguments = [str(small_dataset), "-o", "model.h5", "--features=hog", *options]
        return CliRunner().invoke(main, ["train", *arguments], catch_exceptions=False)

    # A shell starts background commands, such as a CI job, with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run_command
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--classes", 'boat, "a,b"'], "has no class 'a,b'; its classes are 'bird', 'boat'"),
        (["--classes", ""], "there is no class to train"),
        (["--components", "0"], "must be auto or 1 to 63, got '0'"),
        (["--components", "20"], "boxes in the train split, too few for 20 components"),
        (["--workdir", "scenes/work"], "is inside the data directory"),
        (["-o", "scenes/model.h5"], "is inside the data directory"),
        (["-o", "file/model.h5"], "file/model.h5: cannot be written"),
        (["-o", "taken.h5"], "taken.report.html: cannot be written"),
        (
            ["--workdir", "file/work"],
            "cannot be written (Not a directory); choose another --workdir",
        ),
        (["--negatives", "theirs"], "theirs: --negatives must be a directory that contains images"),
        (["--workdir", "theirs"], "contains unrelated files"),
    ],
)
def test_train_rejects_invalid_options_before_writing(train, options, message):
    Path("file").touch()
    Path("taken.report.html").mkdir()
    Path("theirs/mixdet-train/results").mkdir(parents=True)
    before = set(Path().rglob("*"))
    result = train(*options)
    assert result.exit_code != 0
    assert message in result.stderr
    assert set(Path().rglob("*")) == before


def test_train_broken_files_need_skip_broken(train, small_dataset):
    (small_dataset / "JPEGImages/train0001.jpg").write_bytes(b"not an image")
    (small_dataset / "Annotations/train0002.xml").write_text("<annotation")
    strict_stderr, skipped = train().stderr, train("--skip-broken").stderr
    for name in ("train0001.jpg", "train0002.xml"):
        assert name in strict_stderr
        assert name in skipped
    assert "Training '" not in strict_stderr
    assert "on 8 train and 4 val images" in skipped


def test_train_rejects_insufficient_disk_space(train, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda directory: SimpleNamespace(free=1_000_000))
    assert "MB here, and 1 MB are free" in train().stderr


def test_train_failure_keeps_existing_outputs(train):
    for path, text in EXISTING_OUTPUTS.items():
        path.write_text(text)
    result = train()
    assert result.exit_code == 1
    assert result.stderr.endswith("Error: No space left on device\n")
    assert {path: path.read_text() for path in EXISTING_OUTPUTS} == EXISTING_OUTPUTS


@pytest.mark.parametrize("path", EXISTING_OUTPUTS)
def test_train_does_not_replace_unrelated_file(train, path):
    path.write_text("mine")
    result = train()
    assert f"{path}: exists, and is not a" in result.stderr
    assert "Training '" not in result.stderr
    assert path.read_text() == "mine"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_train_signal_cancels_all_jobs(train, signal_number):
    barrier, completed, threads = threading.Barrier(2), [], threading.active_count()

    def run_job(executor, index):
        barrier.wait(60)
        for step in range(3000):
            if (index, step) == (0, 20):
                os.kill(os.getpid(), signal_number)
            executor.report_progress(step / 3000)
            time.sleep(0.01)
        completed.append(index)

    result = train("--cores=2", job=run_job)
    assert result.exit_code == 128 + signal_number
    assert "the same command resumes" in result.stderr
    assert not completed
    assert threading.active_count() <= threads


def test_train_reports_unwritable_cache(train, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("MIXDET_CACHE", "file/cache")
    assert "file/cache/runs" in train().stderr
    assert "set MIXDET_CACHE to another directory" in train().stderr
    assert "No space left" in train("--workdir", "work").stderr


def test_train_offline_without_weights_fails(train, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    weights._resolve_weights.cache_clear()
    for name in ("MIXDET_WEIGHTS", "MIXDET_WEIGHTS_SHA256"):
        monkeypatch.delenv(name, raising=False)
    result = train("--features=dinov2")
    assert result.exit_code == 1
    assert "set MIXDET_WEIGHTS to that file" in result.stderr
    assert "--features hog" in result.stderr
    assert "Training '" not in result.stderr
    assert not Path("model.h5").exists()


def test_train_rejects_kernel_without_parts(train):
    result = train("--kernel", "rbf")
    assert result.exit_code == 1
    assert "kernel 'rbf' needs parts > 0" in result.stderr
