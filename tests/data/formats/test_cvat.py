import numpy as np
import pytest


def write_annotations(builder, shapes, subset=""):
    builder.write_image(f"images/{subset}/a.jpg")
    image = f'<image id="0" name="a.jpg" subset="{subset}" width="100" height="80">{shapes}</image>'
    builder.write_text(
        "annotations.xml", f"<annotations><version>1.1</version>{image}</annotations>"
    )


@pytest.mark.parametrize(
    "shape",
    [
        'box xtl="10" ytl="20" xbr="50" ybr="40"',
        'box xtl="20" ytl="10" xbr="40" ybr="50" rotation="90.00"',
        'polygon points="10,20;50.0,30;20,40"',
        'ellipse cx="30" cy="30" rx="10" ry="20" rotation="270"',
        'mask left="10" top="20" width="40" height="20" rle="0, 800"',
    ],
)
def test_read_dataset_cvat_shape_types(builder, shape):
    write_annotations(builder, f'<tag label="day"/><{shape} label="cat"/>')
    record = builder.read_single_record()
    assert record.labels == ("cat",)
    np.testing.assert_allclose(record.boxes, [[10, 20, 50, 40]])


def test_read_dataset_cvat_points_become_ignore_region(builder):
    write_annotations(builder, '<points label="cat" points="30,30"/>')
    (record,) = builder.read_dataset().pictures
    assert (record.labels, record.ignore_regions.tolist()) == ((), [[28, 28, 32, 32]])


def test_read_dataset_cvat_subset_as_split(builder):
    builder.write_image("images/Train/a.jpg")
    write_annotations(builder, "", subset="Test")
    (record,) = builder.read_dataset().pictures
    assert (record.split, record.path.parent.name) == ("test", "Test")


def test_read_dataset_cvat_tracks_are_rejected(builder):
    builder.write_text("annotations.xml", '<annotations><track id="0" label="cat"/></annotations>')
    assert "CVAT for images" in builder.read_single_issue().message
