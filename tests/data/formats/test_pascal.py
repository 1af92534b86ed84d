import pytest

TEXT = """# PASCAL Annotation Version 1.00
Image filename : "Train/pos/a.png"
Image size (X x Y x C) : 100 x 80 x 3
Database : "Rhône"
Objects with ground truth : 1 { "PASperson" }
# Top left pixel co-ordinates : (0, 0)
Center point on object 1 "PASperson" (X, Y) : (30, 30)
Bounding box for object 1 "PASperson" (Xmin, Ymin) - (Xmax, Ymax) : (11, 21) - (50, 60)
"""


@pytest.mark.parametrize(("origin", "box"), [(0, [11, 21, 51, 61]), (1, [10, 20, 50, 60])])
def test_read_dataset_pascal_pixel_origin(builder, origin, box):
    builder.write_image("a.png")
    builder.write_text("a.txt", TEXT.replace("(0, 0)", f"({origin}, {origin})"), "latin-1")
    record = builder.read_single_record()
    assert (record.labels, record.boxes.tolist()) == (("PASperson",), [box])


def test_read_dataset_pascal_inria_layout(builder):
    for split in ("Train", "Test"):
        builder.write_text(f"{split}/annotations/a.txt", TEXT)
        builder.write_image(f"{split}/pos/a.png"), builder.write_image(f"{split}/neg/b.png")
    builder.write_image("96X160H96/Train/pos/a_crop.png")
    assert {p.name: (p.split, len(p.boxes)) for p in builder.read_dataset().pictures} == {
        "Test/neg/b.png": ("test", 0),
        "Test/pos/a.png": ("test", 1),
        "Train/neg/b.png": ("train", 0),
        "Train/pos/a.png": ("train", 1),
    }
    assert builder.read_single_issue().file.name == "a_crop.png"


@pytest.mark.parametrize(
    ("truncated", "message"), [("Bounding", "declares 1"), ("- (50", "line 8")]
)
def test_read_dataset_pascal_truncated_file(builder, truncated, message):
    builder.write_image("a.png")
    builder.write_text("a.txt", TEXT[: TEXT.index(truncated)])
    issue = builder.read_single_issue()
    assert issue.fatal
    assert message in issue.message
