"""Averaging the detections in an image and in its mirror image."""

import numpy as np
import pytest

from mixdet.box_head.flip_averaging import average_flipped


def create_values(boxes, scores, classes):
    return {
        "boxes": np.float32(boxes).reshape(-1, 4),
        "scores": np.float32(scores),
        "class_indices": np.int64(classes),
        "image_size": np.float32([100, 50]),
        "iou": np.float32(0.5),
    }


def test_average_flipped_matches_within_a_class():
    upright = create_values([[10, 0, 30, 20]], [0.9], [0])
    flipped = create_values([[66, 0, 90, 20], [70, 0, 90, 20]], [0.3, 0.8], [0, 1])
    result = average_flipped(upright, flipped)
    assert result["boxes"] == pytest.approx(np.array([[10, 0, 31, 20], [10, 0, 30, 20]]))
    assert result["scores"] == pytest.approx([0.6, 0.4])
    assert result["class_indices"].tolist() == [0, 1]


def test_average_flipped_with_empty_views():
    empty, one = create_values([], [], []), create_values([[0, 0, 10, 10]], [0.8], [0])
    assert average_flipped(empty, one)["boxes"] == pytest.approx(np.array([[90, 0, 100, 10]]))
    assert average_flipped(empty, empty)["boxes"].shape == (0, 4)
