import pytest

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}a.jpg,100,80,cat,10,20,50,60\n,,,,,,,\n{HEADER}",
        "My boxes\r\n\r\nY min; X min; X max; Y max; Label; Image\r\n20;10,0;50;60;cat;a.jpg",
        "image,xmin,ymin,xmax,ymax,label\na,0.1,0.25,0.5,0.75,cat",
        "D:\\old\\a.jpg,10,20,50,60,cat",
        "a.jpg\tcat\t10\t20\t50\t60",
        "a.jpg,100,80,cat,10,20,50,60",
    ],
)
def test_read_dataset_csv_column_layouts(builder, text):
    builder.write_image("images/a.jpg")
    builder.write_text("boxes.csv", text, "utf-8-sig")
    record = builder.read_single_record()
    assert (record.labels, record.boxes.tolist()) == (("cat",), [[10, 20, 50, 60]])


@pytest.mark.parametrize(
    "row",
    ['a.jpg,10.0,20,"1,050",60,cat', "a.jpg;10;20;1.050;60;cat", "a.jpg\t10,0\t20\t1 050\t60\tcat"],
)
def test_read_dataset_csv_thousands_separators(builder, row):
    builder.write_image("a.jpg", size=(1100, 80))
    builder.write_text("boxes.csv", row)
    assert builder.read_single_record().boxes.tolist() == [[10, 20, 1050, 60]]


def test_read_dataset_csv_splits_and_empty_images(builder):
    builder.write_image("a.jpg"), builder.write_image("b.jpg")
    builder.write_text("train_labels.csv", "a.jpg,10,20,50,60,7\na.jpg,60,20,90,60,7")
    builder.write_text("test_labels.csv", "b.jpg,,,,,")
    actual = [(record.split, record.labels) for record in builder.read_dataset().pictures]
    assert actual == [("train", ("7", "7")), ("test", ())]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,50,20,30,30,cat", "sizes, not corners"),
        ("a.jpg,10,20,50,60,cat,0.9", "add a header"),
        ("a.jpg,1,10,20,50,60", "add a header"),
        (f"{HEADER}a.jpg,100,80,cat,10,5,20,50,60", "line 2 has 9 fields"),
        (f"{HEADER},100,80,cat,10,20,50,60", "line 2 names no image"),
    ],
)
def test_read_dataset_csv_ambiguous_rows(builder, text, message):
    builder.write_image("a.jpg")
    builder.write_text("boxes.csv", text)
    issue = builder.read_single_issue()
    assert issue.fatal
    assert message in issue.message


@pytest.mark.parametrize("row", ["Total,,,,,", "Total,1,,,,", "```"])
def test_read_dataset_csv_row_without_image_or_box(builder, row):
    rows = f"filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,1,30,30\nb.jpg\n{row}"
    builder.write_text("labels.csv", rows)
    dataset = builder.read_dataset(need_images=False)
    assert [record.name for record in dataset.pictures] == ["a", "b"]
    assert [issue.message for issue in dataset.issues] == [
        "line 4 has no image and no box; ignored"
    ]
