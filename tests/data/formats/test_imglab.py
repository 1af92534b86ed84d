def write_annotations(builder, name, image, boxes=""):
    builder.write_image(f"images/{image}")
    listing = f"<image file='images\\{image}'>{boxes}</image>"
    builder.write_text(name, f"<dataset><images>{listing}</images></dataset>")


def test_read_dataset_imglab_boxes_and_flags(builder):
    box = "<box top='20' left='10' width='40' height='30'"
    write_annotations(
        builder, "mine.xml", "a.jpg", f"{box}><label>cat</label></box>{box} ignore='1'/>"
    )
    record = builder.read_single_record()
    assert record.boxes.tolist() == [[10, 20, 50, 50]] * 2
    assert record.labels == ("cat", "object")
    assert record.difficult.tolist() == [False, True]


def test_read_dataset_imglab_splits_from_file_names(builder):
    write_annotations(builder, "training.xml", "a.jpg")
    write_annotations(builder, "testing.xml", "b.jpg")
    assert builder.read_splits() == {"a": "train", "b": "test"}
    assert builder.read_splits("training.xml") == {"a": "train"}
    assert builder.read_dataset("training.xml").issues == []
