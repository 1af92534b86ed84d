import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.features.composite import CompositeRecord, CropPlacement

IMAGE_BOX = np.array([0, 0, 100, 100])


@given(st.integers(0, 45), st.integers(55, 100), st.integers(40, 150), st.integers(40, 150))
def test_compose_image_aligns_boxes_with_pixels(make_record, start, stop, width, height):
    image = np.zeros((100, 100, 3), np.uint8)
    image[40:70, 20:60] = 255
    source_box, target_box = (
        np.array([start, 10, stop, 90]),
        np.array([7, 3, 7 + width, 3 + height]),
    )
    placement = CropPlacement(make_record("a", [(20, 40, 60, 70)]), source_box, target_box)
    composite = CompositeRecord.from_placements("b", 160, 155, [placement])
    ys, xs = np.nonzero(composite.compose_image(lambda record: image)[..., 0] > 127)
    expected = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
    assert composite.boxes[0] == pytest.approx(expected, abs=1)


def test_from_placements_keeps_labels_flags_and_indices(make_record):
    first = make_record(
        "a", [(60, 0, 90, 30), (0, 0, 30, 30)], labels=["cut", "crowd"], crowd=[False, True]
    )
    second = make_record("b", [(0, 0, 50, 50)], labels=["dog"])
    half = np.array([0, 0, 50, 100])
    placements = [
        CropPlacement(first, half, half),
        CropPlacement(second, IMAGE_BOX, np.array([50, 0, 100, 50])),
    ]
    composite = CompositeRecord.from_placements("c", 100, 100, placements)
    assert (composite.labels, composite.source_indices.tolist()) == (("crowd", "dog"), [1, 0])
    assert composite.boxes.tolist() == [[0, 0, 30, 30], [50, 0, 75, 25]]
    assert composite.crowd.tolist() == composite.difficult.tolist() == [True, False]
    assert composite.mark_difficult(np.array([False, True])).difficult.all()


def test_from_placements_transforms_ignore_regions(make_record):
    record = make_record("a", ignore_regions=[(40, 10, 80, 20), (70, 70, 90, 90)])
    placement = CropPlacement(record, np.array([0, 0, 50, 50]), IMAGE_BOX)
    assert CompositeRecord.from_placements("b", 100, 100, [placement]).ignore_regions.tolist() == [
        [80, 20, 100, 40]
    ]
