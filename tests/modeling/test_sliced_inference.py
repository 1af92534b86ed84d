"""Level selection and merging, with a tile detector that reports rectangles of one grey value."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from mixdet.detections import NO_PARTS, Detections
from mixdet.features.settings import FeatureSettings
from mixdet.features.tiling import plan_zoom_levels
from mixdet.modeling.mixture import Mixture, Refinement
from mixdet.modeling.sliced_inference import SlicedInference

SETTINGS = FeatureSettings(max_megapixels=0.16)
MIXTURE = Mixture("box", (np.zeros((4, 4, 32)),), np.zeros(1), False, min_score=0, threshold=0.5)
MIN_SIZE = 24
LARGE, MEDIUM, TINY = [100, 100, 900, 700], [1200, 200, 1320, 320], [1000, 1200, 1030, 1230]


def detect_tile(pixels):
    """Find white rectangles of MIN_SIZE or more. Smaller ones score higher, as parts often do."""
    _, _, stats, _ = cv2.connectedComponentsWithStats((pixels[..., 0] > 127).astype(np.uint8))
    corners, sizes = stats[1:, :2], stats[1:, 2:4]
    boxes = np.hstack([corners, corners + sizes])[sizes.min(axis=1) >= MIN_SIZE].astype(float)
    scores = 1 + 1 / (boxes[:, 2] - boxes[:, 0])
    return Detections(boxes, scores, ["box"] * len(boxes), [NO_PARTS] * len(boxes))


def detect_rectangles(rectangles, reference=None, min_size=None, size=1600):
    """Return the detected boxes from left to right, and the number of tiles scanned."""
    image, tiles = np.zeros((size, size, 3), np.uint8), []
    for left, top, right, bottom in rectangles:
        region = image[top:bottom, left:right]
        region[:] = 255 - region
        region[::2, ::2] ^= 100  # Fine detail at the zooms 1 and 1/2.
        region[np.arange(len(region)) % 4 < 2] ^= 40
    magnification = MIN_SIZE / (min_size or MIN_SIZE)
    levels = plan_zoom_levels(size, size, SETTINGS, reference, magnification)
    inference = SlicedInference(
        [MIXTURE], SETTINGS, lambda p: tiles.append(p) or detect_tile(p), np.array([0.5])
    )
    boxes = inference.detect_objects(image, levels, min_size).boxes
    return np.array(sorted(boxes.tolist())), len(tiles)


def test_detect_objects_large_objects_need_one_tile():
    boxes, tile_count = detect_rectangles([LARGE])
    assert (boxes.tolist(), tile_count) == ([LARGE], 1)


@pytest.mark.parametrize(
    ("rectangles", "options"),
    [
        pytest.param([TINY], {}, id="nothing at the coarse level"),
        pytest.param([LARGE, [1000, 1200, 1061, 1261], MEDIUM], {}, id="a small object there"),
        pytest.param([LARGE, TINY], {"reference": 2.56}, id="trained on tiles"),
        pytest.param([LARGE, TINY], {"min_size": MIN_SIZE}, id="min_size"),
    ],
)
def test_detect_objects_finer_levels_add_each_small_object_once(rectangles, options):
    boxes, _ = detect_rectangles(rectangles, **options)
    np.testing.assert_allclose(boxes, rectangles, atol=3)


def test_detect_objects_part_never_replaces_whole():
    hole, part = [300, 300, 400, 400], [330, 330, 370, 370]
    assert detect_rectangles([LARGE, hole, part], min_size=MIN_SIZE)[0].tolist() == [LARGE]


def test_detect_objects_empty_image_needs_one_tile():
    boxes, tile_count = detect_rectangles([])
    assert (len(boxes), tile_count) == (0, 1)


def test_detect_objects_smaller_min_size_only_adds_small_objects():
    rectangles = [[21, 21, 121, 101], [150, 150, 177, 177], [250, 40, 264, 54]]
    assert detect_rectangles(rectangles, size=300)[0].tolist() == rectangles[:2]
    boxes, _ = detect_rectangles(rectangles, min_size=10, size=300)
    assert boxes[:2].tolist() == rectangles[:2]
    np.testing.assert_allclose(boxes[2:], rectangles[2:], atol=1)


@pytest.mark.parametrize(("score", "expected_count"), [(0.6, 0), (0.9, 1)])
def test_detect_objects_optional_level_needs_high_confidence(score, expected_count):
    image = np.random.default_rng(0).integers(0, 256, (300, 600, 3), np.uint8)
    weak = Detections(np.array([[20.0, 20, 50, 50]]), np.array([score]), ["box"], [NO_PARTS])
    results = iter([weak[:0], weak, weak[:0]])
    mixture = replace(MIXTURE, refinement=Refinement(None, None, 40, 0, 1, None))
    inference = SlicedInference([mixture], SETTINGS, lambda _: next(results), np.array([0.5]))
    levels = plan_zoom_levels(600, 300, SETTINGS)
    assert len(inference.detect_objects(image, levels, None)) == expected_count
