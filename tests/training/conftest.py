"""Shared trained models: one with special characters, killed and resumed; one of arrows."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

import mixdet
from mixdet.data.synthetic import write_scenes
from mixdet.ops import boxes as geometry

LABEL_BY_POSE = {
    "flying": "../a/b $(id) {x} <b>",
    "wading": "=1+1",
    "pecking": "Car",
    "swimming": "car",
    "sailing": "007",
    "steaming": "yes",
    "heeling": "yes",
    "rowing": "yes",
}
SQUARE, THIN, TINY = (11, 11, 90, 90), (6, 104, 315, 108), (5, 5, 9, 9)
EXTRA_BOXES = {
    "train0000": [("rare", SQUARE), ("unmatchable", THIN)],
    "train0001": [("yes", THIN), ("yes", (9, 9, 9, 9))],
    **{f"train001{i}": [("speck", TINY)] for i in range(5)},
    **{f"val000{i}": [("unmatchable", SQUARE)] for i in range(4)},
}


@dataclass(frozen=True)
class ResumedRun:
    directory: Path
    labels = tuple(sorted(set(LABEL_BY_POSE.values())))

    @property
    def data(self) -> Path:
        return self.directory / "mes données {x}"

    @property
    def workdir(self) -> Path:
        return self.directory / "café {work} $(id)"

    @property
    def model(self) -> Path:
        return self.directory / "out {y}" / "modèle.h5"

    @property
    def report(self) -> Path:
        return self.model.with_name("modèle.report.html")

    @property
    def run_log(self) -> dict:
        return json.loads((self.directory / "run_log.json").read_text())


ARROW = np.array([[0, 3], [5, 3], [5, 0], [10, 5], [5, 10], [5, 7], [0, 7]]) / 10
SIZE_RANGE = 64, 88


@dataclass(frozen=True)
class ArrowsRun:
    """Synthetic: the classes `left` and `right` are each other's mirror image."""

    directory: Path

    @property
    def data(self) -> Path:
        return self.directory / "data"

    @property
    def model(self) -> Path:
        return self.directory / "model.h5"

    @staticmethod
    def create_scene(
        rng, zoom=1.0, column_count=2, row_count=1
    ) -> tuple[np.ndarray, list[str], np.ndarray]:
        """Return an image with one arrow per grid cell, scaled by `zoom`; the labels; the boxes."""
        size = np.array([column_count, row_count]) * 128
        background = rng.integers(40, 150, (*size[::-1] // 12, 3), np.uint8)
        image = cv2.resize(background, size.tolist(), interpolation=cv2.INTER_CUBIC)
        labels, boxes = [], []
        for cell in np.ndindex(column_count, row_count):
            sides = zoom * rng.uniform(*SIZE_RANGE) * rng.uniform(0.9, 1.1, 2)
            corner = 128 * np.array(cell) + rng.uniform(6, 122 - sides)
            labels.append(str(rng.choice(["left", "right"])))
            outline = ARROW if labels[-1] == "right" else ARROW * [-1, 1] + [1, 0]
            points = np.round(corner + outline * sides).astype(np.int32)
            cv2.fillPoly(image, [points], rng.integers(190, 256, 3).tolist())
            boxes.append([*points.min(axis=0), *points.max(axis=0) + 1])
        return image, labels, np.array(boxes, float)

    @staticmethod
    def compute_class_iou(
        detections: mixdet.Detections, labels: list[str], boxes: np.ndarray
    ) -> np.ndarray:
        """Return the (detections, objects) IoU, with 0 for pairs of different classes."""
        return geometry.compute_iou(detections.boxes, boxes) * np.equal.outer(
            np.array(detections.labels, str), labels
        )

    def write_dataset(self, train_count=24, val_count=9, class_names=("left", "right")) -> None:
        rng = np.random.default_rng(0)
        for split, count in {"train": train_count, "val": val_count}.items():
            for kind in ("images", "labels"):
                (self.data / kind / split).mkdir(parents=True)
            for name in (f"{split}/{i}" for i in range(count)):
                image, labels, boxes = self.create_scene(rng)
                Image.fromarray(image).save(self.data / f"images/{name}.png")
                normalized = boxes / np.tile(image.shape[1::-1], 2)
                rows = np.hstack(
                    [
                        (normalized[:, :2] + normalized[:, 2:]) / 2,
                        geometry.compute_sizes(normalized),
                    ]
                )
                lines = (
                    f"{class_names.index(label)} {' '.join(map(str, row))}\n"
                    for label, row in zip(labels, rows, strict=True)
                )
                (self.data / f"labels/{name}.txt").write_text("".join(lines))
        (self.data / "classes.txt").write_text("\n".join(class_names))


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory, worker_id) -> Path:
    """A directory that all pytest workers share."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(scope="session")
def arrows(shared_directory) -> ArrowsRun:
    run = ArrowsRun(shared_directory / "arrows")
    with FileLock(run.directory.with_suffix(".lock")):
        if not run.directory.exists():
            run.write_dataset()
            mixdet.train(run.data, run.model, features="hog", cores=1, quiet=True)
    return run


@pytest.fixture(scope="session")
def trained(shared_directory) -> ResumedRun:
    run = ResumedRun(shared_directory / "trained")
    with FileLock(run.directory.with_suffix(".lock")):
        if not run.directory.exists():
            write_scenes_with_special_names(run.data)
            (run.directory / "run_log.json").write_text(json.dumps(kill_and_resume(run)))
    return run


@pytest.fixture
def small_dataset(tmp_path, monkeypatch) -> Path:
    """A small dataset, in a current directory that has its own cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXDET_CACHE", str(tmp_path / "cache"))
    write_scenes(Path("scenes"), seed=0, train=10, val=4, test=3)
    return Path("scenes")


def write_scenes_with_special_names(directory: Path) -> None:
    write_scenes(directory, seed=3, train=44, val=18, test=18)
    for file in (directory / "Annotations").iterdir():
        tree = ElementTree.parse(file)
        for element in tree.iterfind("object"):
            element.find("name").text = LABEL_BY_POSE[element.findtext("pose")]
        for name, box in EXTRA_BOXES.get(file.stem, []):
            element = ElementTree.SubElement(tree.getroot(), "object")
            ElementTree.SubElement(element, "name").text = name
            corners = ElementTree.SubElement(element, "bndbox")
            for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True):
                ElementTree.SubElement(corners, tag).text = str(value)
        tree.write(file)


def kill_and_resume(run: ResumedRun) -> dict:
    run.workdir.mkdir()
    (run.workdir / "notes.txt").write_text("mine")
    before = get_modification_times(run.data.rglob("*"))
    options = ["-o", run.model, "--workdir", run.workdir, "--features=hog", "--cores=2"]
    command = [sys.executable, "-m", "mixdet", "train", run.data, *options]

    with subprocess.Popen(command, start_new_session=True) as first:
        while not any(run.workdir.glob("*/results/*/classes/[0-9a-f]*.h5")):
            assert first.poll() is None
            time.sleep(0.1)
        os.killpg(first.pid, signal.SIGKILL)
    assert not run.model.exists()
    finished = get_modification_times(run.workdir.glob("*/results/**/[!.]*.h5"))

    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    return {
        "stdout": second.stdout,
        "stderr": second.stderr,
        "data": [before, get_modification_times(run.data.rglob("*"))],
        "finished": [finished, get_modification_times(map(Path, finished))],
    }


def get_modification_times(paths) -> dict[str, int]:
    return {str(path): path.stat().st_mtime_ns for path in paths}
