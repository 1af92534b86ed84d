from dataclasses import replace
from pathlib import Path

import numpy as np

from mixdet.detections import Detections
from mixdet.visualization.drawing import create_drawing_names, draw_detections


def test_draw_detections_class_colours_on_a_copy():
    image = np.zeros((100, 200, 3), np.uint8)
    labels = ["é\n猫", "<b>"]
    detections = Detections(np.array([[10.0, 30, 60, 90], [120, 0, 199, 90]]), np.zeros(2), labels)
    drawn = np.asarray(draw_detections(image, detections))
    assert not image.any()
    assert not drawn[60, 35].any()
    assert len({tuple(drawn[60, column]) for column in (10, 35, 120)}) == 3


def test_draw_detections_parts():
    parts = [np.array([[20.0, 40, 40, 60]])]
    detections = Detections(np.array([[10.0, 30, 60, 90]]), np.zeros(1), ["cat"], parts)
    drawn = np.asarray(draw_detections(np.zeros((100, 200, 3), np.uint8), detections))
    assert np.flatnonzero(drawn[50].any(axis=1)).tolist() == [10, 11, 20, 40, 59, 60]


def test_draw_detections_confirmed_track_ids():
    image = np.zeros((100, 200, 3), np.uint8)
    detections = Detections(np.array([[10.0, 30, 60, 90]]), np.zeros(1), ["cat"])
    untracked, unconfirmed, first, second = (
        draw_detections(image, replace(detections, track_ids=ids)).tobytes()
        for ids in (None, *np.array([[-1], [1], [2]]))
    )
    assert untracked == unconfirmed
    assert len({untracked, first, second}) == 3


def test_create_drawing_names_collisions():
    images = ["x/a.jpg", "y/a.jpg", "x/A.png", "a-2.jpg", "b.jpg", "b.boxes.jpg"]
    stems = ["a", "a-2", "A-3", "a-2-2", "b-2", "b.boxes"]
    assert create_drawing_names([Path(image) for image in images]) == [
        f"{s}.boxes.jpg" for s in stems
    ]
