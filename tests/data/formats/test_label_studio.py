import json

import numpy as np
import pytest

BOX = {"x": 10, "y": 25, "width": 40, "height": 25}
CAT = [[10, 20, 50, 40]]


def create_result(kind="rectanglelabels", **value):
    size = {"original_width": 100, "original_height": 80}
    label = {kind: ["cat"]} if kind.endswith("labels") else {}
    return {"id": "r1", "type": kind, "value": value | label} | size


def write_annotations(builder, *annotations, address="/data/upload/3/0a1b2c3d-my_photo.jpg"):
    builder.write_image("images/my photo.jpg")
    predictions = [{"result": [create_result(x=1, y=1, width=9, height=9)]}]
    task = {"data": {"img": address}, "annotations": annotations, "predictions": predictions}
    builder.write_text("project-3.json", json.dumps([task]))


@pytest.mark.parametrize(
    "results",
    [
        [create_result(**BOX, rotation=0)],
        [create_result(x=50, y=25, width=20, height=50, rotation=90)],
        [create_result("rectangle", **BOX), create_result("labels", **BOX)],
        [create_result("polygonlabels", points=[[10, 25], [50, 30], [20, 50]])],
        [create_result("ellipselabels", x=30, y=37.5, radiusX=10, radiusY=25, rotation=90)],
    ],
)
def test_read_dataset_label_studio_shape_types(builder, results):
    write_annotations(builder, {"result": results})
    record = builder.read_single_record()
    assert record.labels == ("cat",)
    np.testing.assert_allclose(record.boxes, CAT)


@pytest.mark.parametrize(
    "address", ["/data/local-files/?d=images/my%20photo.jpg", "s3://bucket/my photo.jpg?key=a.b"]
)
def test_read_dataset_label_studio_image_url(builder, address):
    write_annotations(builder, {"result": []}, address=address)
    assert builder.read_single_record().name == "my photo"


def test_read_dataset_label_studio_newest_annotation(builder):
    skipped = {"result": [], "was_cancelled": True, "updated_at": "2025-03"}
    newest = {"result": [create_result(**BOX)], "updated_at": "2025-02"}
    write_annotations(builder, newest, {"result": [], "updated_at": "2025-01"}, skipped)
    np.testing.assert_allclose(builder.read_single_record().boxes, CAT)
    write_annotations(builder, skipped)
    assert builder.read_splits() == {}


def test_read_dataset_label_studio_brush_ignores_image(builder):
    write_annotations(builder, {"result": [create_result("brushlabels", rle=[0])]})
    assert builder.read_dataset().pictures[0].is_fully_ignored
