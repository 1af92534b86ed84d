"""mixdet audit, on synthetic images."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from mixdet.cli.main import main


def run_audit(*arguments):
    return CliRunner().invoke(main, ["audit", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def write_dataset(tmp_path, monkeypatch, noise):
    """Write images of one ring finding, in YOLO's layout. The first is a test image."""
    monkeypatch.setenv("MIXDET_CACHE", str(tmp_path / "cache"))
    data, rng = tmp_path / "data", np.random.default_rng(0)

    def write_rings(count):
        for index in range(count):
            directory = data / ("train" if index else "test")
            directory.mkdir(parents=True, exist_ok=True)
            x, y = rng.integers(50, 150, 2).tolist()
            image = cv2.circle(noise(200, 200, index) // 2, (x, y), 42, (255, 255, 255), 8)
            cv2.imwrite(directory / f"{index}.png", image)
            (directory / f"{index}.txt").write_text(f"0 {x / 200} {y / 200} .46 .46\n")
        (data / "classes.txt").write_text("ring\n")
        return data

    return write_rings


def test_audit_ranks_planted_errors_first(write_dataset, tmp_path):
    data = write_dataset(12)
    (data / "test/0.txt").write_text("")
    (data / "train/2.txt").write_text(2 * (data / "train/2.txt").read_text())
    options = "--features", "hog", "--cores", 1, "--json", "-o", tmp_path / "page.html"
    findings = json.loads(run_audit(data, *options).stdout)["findings"]
    first = {(Path(finding["image"]).stem, finding["kind"]) for finding in findings[:2]}
    assert {("0", "missing box"), ("2", "repeated box")} == first
    assert all(len(finding["box"]) == 4 for finding in findings)
    assert "0.png" in (tmp_path / "page.html").read_text()


def test_audit_finds_duplicate_without_trainable_class(write_dataset):
    data = write_dataset(3)
    for suffix in "png", "txt":
        shutil.copy(data / f"test/0.{suffix}", data / f"train/1.{suffix}")
    printed = run_audit(data).stdout
    assert "nearly the same, in both test and train" in printed
    assert "No model could learn" in printed
    assert Path(printed.split("See ")[-1].strip()).is_file()


def test_audit_broken_file_fails_unless_skipped(write_dataset):
    data = write_dataset(3)
    (data / "train/1.png").write_text("no image")
    result = run_audit(data)
    assert result.exit_code == 1
    assert "1.png" in result.stderr
    assert "`mixdet check` lists" in run_audit(data, "--skip-broken").stdout


def test_audit_does_not_overwrite_other_file(write_dataset):
    data = write_dataset(3)
    labels = data / "train/1.txt"
    before = labels.read_bytes()
    assert "is not an audit report" in run_audit(data, "-o", labels).stderr
    assert labels.read_bytes() == before
