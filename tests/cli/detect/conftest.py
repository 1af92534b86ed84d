"""A stub detector whose results are known, and inputs for it."""

from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from mixdet.cli import pipeline
from mixdet.cli.main import main
from mixdet.detections import Detections


class BrightPatchDetector:
    """Detects the bright patch of an image, once for each class, with the score 2/3."""

    inference = SimpleNamespace(backbone=None)
    labels = class_names = (
        *("a/b", "../x", "$(id)", "=1+1", "<b>", "Car", "car", "007", "traffic light"),
    )

    @classmethod
    def load(cls, model):
        return cls()

    def fits(self, width, height):
        return width > 20

    def check_options(self, threshold, **options):
        pass

    def detect(self, image, threshold=None, *, classes=None, max_detections=None, **options):
        rows, columns = np.nonzero(image[..., 0] > 128)
        if not len(rows) or (threshold is not None and threshold > 2 / 3):
            return Detections(np.zeros((0, 4)), np.zeros(0), [], classes=self.class_names)
        labels = list(classes or self.labels)[:max_detections]
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        boxes, scores = np.tile(box, (len(labels), 1)), np.full(len(labels), 2 / 3, np.float32)
        return Detections(boxes, scores, labels, list(boxes[:, None] / 3), self.class_names)


@pytest.fixture(autouse=True)
def stub_detector(tmp_path, monkeypatch):
    """Change to a directory with the file `model`, and three images with a patch in data/."""
    monkeypatch.setattr(pipeline, "Detector", BrightPatchDetector)
    monkeypatch.chdir(tmp_path)
    Path("model").write_text("weights")
    Path("data").mkdir()
    for left, name in [(0, "007"), (20, "=1+1"), (40, "é b")]:
        image = Image.new("RGB", (80, 60))
        image.paste("white", (left, 10, left + 30, 50))
        image.save(f"data/{name}.png")
    return BrightPatchDetector


@pytest.fixture
def run_detect():
    """Return a function that runs `mixdet detect model ARGUMENTS` in this process."""

    def invoke_detect(*arguments):
        return CliRunner().invoke(main, ["detect", "model", *arguments], catch_exceptions=False)

    return invoke_detect


@pytest.fixture
def create_frames():
    """Return a function that makes `count` frames with a red patch at x = 2 * frame index."""

    def draw_frames(count):
        frames = [Image.new("RGB", (80, 64)) for _ in range(count)]
        for i, frame in enumerate(frames):
            frame.paste("red", (2 * i % 64, 16, 2 * i % 64 + 16, 48))
        return frames

    return draw_frames


@pytest.fixture
def write_video(create_frames):
    def encode_frames(name, count):
        writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"MJPG"), 12, (80, 64))
        for frame in create_frames(count):
            writer.write(np.array(frame)[..., ::-1].copy())
        writer.release()

    return encode_frames
