import json

import pytest


def write_annotations(builder, *shapes):
    builder.write_image("images/a.jpg")
    record = {"imagePath": "..\\images\\a.jpg", "imageWidth": 100, "imageHeight": 80}
    shapes = [{"label": "cat", "group_id": None} | shape for shape in shapes]
    builder.write_text("json/a.json", json.dumps(record | {"shapes": shapes}))


@pytest.mark.parametrize(
    "shapes",
    [
        [{"shape_type": "rectangle", "points": [[50, 20], [10, 60]]}],
        [{"shape_type": "circle", "points": [[30, 40], [42, 24]]}],
        [{"points": [[10, 20], [50, 30], [20, 60]]}],
        [
            {"group_id": 0, "points": [[x, y], [x + 9, y], [x, y + 9]]}
            for x, y in [(10, 20), (41, 51)]
        ],
    ],
)
def test_read_dataset_labelme_shape_types(builder, shapes):
    write_annotations(builder, *shapes)
    record = builder.read_single_record()
    assert (record.labels, record.boxes.tolist()) == (("cat",), [[10, 20, 50, 60]])


@pytest.mark.parametrize("shape", [{"shape_type": "line"}, {"label": "__ignore__"}])
def test_read_dataset_labelme_ignore_regions(builder, shape):
    write_annotations(builder, {"points": [[10, 20], [50, 60]]} | shape)
    (record,) = builder.read_dataset().pictures
    assert (record.labels, record.ignore_regions.tolist()) == ((), [[8, 18, 52, 62]])
