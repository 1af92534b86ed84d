import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mixdet import Detections, InputError

DETECTIONS = Detections(
    boxes=np.array([[10.0, 30, 60, 90], [0, 0, 5, 5], [1, 2, 3, 4]]),
    scores=np.array([0.75, 0.5, 0.25]),
    labels=["dog", "cat", "dog"],
    parts=[np.zeros((count, 4)) for count in range(3)],
    classes=["ant", "cat", "dog"],
    image=np.zeros((100, 2000, 3), np.uint8),
)


def test_iter_and_getitem_return_single_detections():
    assert [(label, score) for label, score, _ in DETECTIONS][:2] == [("dog", 0.75), ("cat", 0.5)]
    assert DETECTIONS[-1].box.tolist() == DETECTIONS[np.int64(2)].box.tolist() == [1, 2, 3, 4]
    assert repr(DETECTIONS) == "<Detections: 2 dog, 1 cat>"


@pytest.mark.parametrize("index", [slice(0, 3, 2), [0, 2], DETECTIONS.scores != 0.5, "dog"])
def test_getitem_selects_all_fields(index):
    dogs = DETECTIONS[index]
    assert (dogs.labels, dogs.scores.tolist()) == (["dog", "dog"], [0.75, 0.25])
    assert (dogs.boxes[:, 0].tolist(), list(map(len, dogs.parts))) == ([10, 1], [0, 2])
    assert dogs.image is DETECTIONS.image


@pytest.mark.parametrize("index", [[], "ant", DETECTIONS.scores > 1])
def test_getitem_empty_selection_keeps_shape(index):
    assert DETECTIONS[index].supervision_fields()["xyxy"].shape == (0, 4)
    assert not np.asarray(DETECTIONS[index].plot()).any()


@pytest.mark.parametrize("index", ["Dog", DETECTIONS.labels == "dog"])
def test_getitem_rejects_invalid_class_selection(index):
    with pytest.raises(InputError, match="class"):
        DETECTIONS[index]


def test_records_are_json_values():
    first = {"label": "dog", "score": 0.75, "xmin": 10, "ymin": 30, "xmax": 60, "ymax": 90}
    assert json.loads(json.dumps(DETECTIONS.records()))[0] == first
    assert DETECTIONS.supervision_fields()["class_id"].tolist() == [2, 1, 2]


def test_track_ids_reach_selections_and_exports():
    dogs = replace(DETECTIONS, track_ids=np.array([7, 8, -1]))["dog"]
    assert [record["track_id"] for record in json.loads(json.dumps(dogs.records()))] == [7, None]
    assert dogs.supervision_fields()["tracker_id"].tolist() == [7, -1]
    assert "tracker_id" not in DETECTIONS.supervision_fields()


def test_plot_and_repr_png_sizes():
    assert DETECTIONS.plot().size == (2000, 100)
    assert any(DETECTIONS.plot().getpixel((10, 80)))
    assert Image.open(io.BytesIO(DETECTIONS._repr_png_())).size == (900, 45)
