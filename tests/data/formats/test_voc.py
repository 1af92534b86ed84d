import pytest

CAT = [[10, 20, 50, 60]]


@pytest.mark.parametrize("relative_path", ["", "VOCdevkit", "VOCdevkit/VOC2007"])
def test_read_dataset_voc_devkit_parent_directory(builder, relative_path):
    lists = {"train": "a", "val": "b", "trainval": "ab", "Test": "c", "cat_test": "a"}
    builder.write_devkit("abc", "VOCdevkit/VOC2007", **lists)
    builder.write_image("VOCdevkit/VOC2007/SegmentationClass/a.png")
    assert builder.read_splits(relative_path) == {"a": "train", "b": "val", "c": "test"}
    assert builder.read_dataset(relative_path).issues == []


def test_read_dataset_voc_annotation_directory(builder):
    builder.write_devkit("abc", train="a", val="b", test="c")
    assert builder.read_splits("Annotations") == {"a": "train", "b": "val", "c": "test"}


def test_read_dataset_voc_trainval_only(builder):
    builder.write_devkit("abcde", trainval="abcd", test="e")
    assert sorted(builder.read_splits().values()) == ["test", "train", "train", "train", "val"]


def test_read_dataset_voc_id_in_train_and_test(builder):
    builder.write_devkit("ab", train="ab", test="b")
    assert builder.read_splits() == {"a": "train", "b": "test"}
    assert "test only" in builder.read_single_issue().message


def test_read_dataset_voc_unmatched_list_entries(builder):
    builder.write_devkit("ab", train=["JPEGImages\\a.jpg", "z"], test="")
    fatal_by_file = {issue.file.name: issue.fatal for issue in builder.read_dataset().issues}
    assert fatal_by_file == {"train.txt": True, "b.xml": False, "test.txt": False}
    assert builder.read_splits() == {"a": "train"}


@pytest.mark.parametrize(
    ("encoding", "declared"), [("utf-8-sig", "UTF-8"), ("utf-16",) * 2, ("ISO-8859-1",) * 2]
)
def test_read_dataset_voc_encodings_and_whitespace(builder, encoding, declared):
    text = builder.format_voc([("\n café ", " 11.0 ", 21, 50, 60)]).replace("\n", "\r\n")
    builder.write_text("a.XML", f'<?xml version="1.0" encoding="{declared}"?>{text}', encoding)
    builder.write_image("a.JPG")
    record = builder.read_single_record()
    assert (record.labels, record.boxes.tolist()) == (("café",), CAT)


def test_read_dataset_voc_undeclared_encoding(builder):
    builder.write_text("a.xml", builder.format_voc([("café", 11, 21, 50, 60)]), "latin-1")
    assert "encoding" in builder.read_single_issue().message


def test_read_dataset_voc_xml_entities(builder):
    builder.write_text("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>')
    issue = builder.read_single_issue()
    assert issue.fatal
    assert "entities" in issue.message


def test_read_dataset_voc_flags_and_parts(builder):
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    flags = "<difficult>True</difficult><truncated>1</truncated>"
    builder.write_text("a.xml", builder.format_voc().replace("<object>", f"<object>{part}{flags}"))
    builder.write_image("a.jpg")
    record = builder.read_single_record()
    assert (record.labels, record.boxes.tolist()) == (("cat",), CAT)
    assert record.difficult.all()
    assert record.truncated.all()


@pytest.mark.parametrize(
    ("annotation", "stated"), [("a", "old name.jpg"), ("other", "C:\\photos\\A.jpeg"), ("a", "")]
)
def test_read_dataset_voc_stale_file_names(builder, annotation, stated):
    image = builder.write_image("pictures/a.png")
    builder.write_text(f"xml/{annotation}.xml", builder.format_voc(filename=stated))
    assert builder.read_single_record().path == image


def test_read_dataset_voc_ambiguous_image(builder):
    builder.write_image("one/a.jpg"), builder.write_image("two/a.jpg")
    builder.write_text("xml/a.xml", builder.format_voc())
    assert "could be either" in builder.read_single_issue().message


@pytest.mark.parametrize("layout", ["{split}/{kind}/1", "{kind}/{split}/1"])
def test_read_dataset_voc_same_stem_across_splits(builder, layout):
    for split in ("Train", "valid", "TEST"):
        builder.write_image(layout.format(split=split, kind="images") + ".jpg")
        builder.write_text(layout.format(split=split, kind="xml") + ".xml", builder.format_voc())
    assert list(builder.read_splits().values()) == ["test", "train", "val"]


def test_read_dataset_voc_missing_image_in_split(builder):
    builder.write_voc("test/1")
    builder.write_text("train/1.xml", builder.format_voc())
    assert "was not found" in builder.read_single_issue().message


@pytest.mark.parametrize("spelling", ["{}", "JPEGImages\\{}.JPG", "{}  1", "/old/{0}.jpg {0}.xml"])
def test_read_dataset_voc_ids_with_directories(builder, spelling):
    ids = {"train": ["day1/a", "b"], "val": ["day1/b"], "test": ["day2/a"]}
    lists = {split: [spelling.format(item) for item in listed] for split, listed in ids.items()}
    builder.write_devkit(["day1/a", "b", "day1/b", "day2/a"], **lists)
    assert builder.read_splits() == {f"{name}.jpg": split for split in ids for name in ids[split]}


@pytest.mark.parametrize("name", ["test.txt", "imagesets/main/TEST.TXT", "splits/test_ids.txt"])
def test_read_dataset_voc_list_locations(builder, name):
    builder.write_devkit("ab")
    builder.write_text(name, "b")
    assert builder.read_splits() == {"a": "train", "b": "test"}


@pytest.mark.parametrize("name", ["test.txt", "ImageSets/Main/test.txt"])
def test_read_dataset_voc_list_without_matches(builder, name):
    builder.write_devkit("ab")
    builder.write_text(name, "x\ny")
    assert builder.read_single_issue().fatal


def test_read_dataset_voc_labelme_previews(builder):
    builder.write_devkit("a")
    builder.write_image("AnnotationsVisualization/a.jpg")
    assert builder.read_single_record().path.parent.name == "JPEGImages"


@pytest.mark.parametrize("encoding", ["GBK", "Shift_JIS", "Big5"])
def test_read_dataset_voc_multibyte_encodings(builder, encoding):
    text = builder.format_voc([("山", 11, 21, 50, 60)])
    builder.write_text("a.xml", f'<?xml version="1.0" encoding="{encoding}"?>{text}', encoding)
    builder.write_image("a.jpg")
    assert builder.read_single_record().labels == ("山",)


@pytest.mark.parametrize(
    "changes",
    [
        {"<annotation>": '<annotation xmlns="urn:tool">'},
        {"<object>": "<objects><Object><!-- x -->", "</object>": "</Object></objects>"},
    ],
)
def test_read_dataset_voc_nested_objects(builder, changes):
    file = builder.write_voc("a")
    for old, new in changes.items():
        file.write_text(file.read_text().replace(old, new))
    assert builder.read_single_record().boxes.tolist() == CAT


def test_read_dataset_voc_cvat_rotation(builder):
    rotation = (
        "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    )
    file = builder.write_voc("a", [("cat", 11, 31, 50, 50)])
    file.write_text(file.read_text().replace("</object>", f"{rotation}</object>"))
    assert builder.read_single_record().boxes.tolist() == [[20, 20, 40, 60]]
