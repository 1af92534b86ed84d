"""The commands, in a process that has the restrictions of Windows."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

LABEL = "環"  # Not in code page 1252.


@pytest.mark.skipif(sys.platform != "linux", reason="the simulation reads /proc")
def test_commands_run_with_windows_restrictions(tmp_path, monkeypatch, noise):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXDET_CACHE", "cache")
    rng = np.random.default_rng(0)
    for index in range(12):
        directory = Path("data", "train" if index else "test")
        directory.mkdir(parents=True, exist_ok=True)
        x, y = rng.integers(30, 70, 2).tolist()
        image = cv2.circle(noise(100, 100, index) // 2, (x, y), 25, (255, 255, 255), 6)
        cv2.imwrite(directory / f"{index}.png", image)
        (directory / f"{index}.txt").write_text(f"0 {x / 100} {y / 100} .56 .56\n")
    Path("data/classes.txt").write_text(LABEL, encoding="utf-8")
    commands = [
        "check data",
        "train data -o model.h5 --features hog --cores 1",
        "detect model.h5 data/test --cores 1 -o out.csv --resume --draw drawn",
        "evaluate data model.h5 --cores 1 -o evaluation.html --min-map50 0.5",
        "label model.h5 data/test --cores 1 -o labels",
        "audit data --features hog --cores 1 -o audit.html",
        "detect model.h5 data/test --cores 1",
    ]
    simulation = Path(__file__).with_name("windows_simulation.py")
    arguments = json.dumps([command.split() for command in commands])
    result = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", simulation, arguments], capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    assert b"PASSED" in result.stderr
    assert LABEL in Path("out.csv").read_text(encoding="utf-8")
    assert result.stdout.endswith(Path("out.csv").read_bytes())
    assert Path("audit.html").is_file()
    assert any(Path("labels").rglob("*.png"))
    assert not [*Path().rglob(".partial-*"), *Path("cache").glob("runs/*")]
