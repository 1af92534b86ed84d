from pathlib import Path

import pytest

from mixdet.errors import InputError
from mixdet.evaluate.records import match_image_names


@pytest.fixture
def records(tmp_path, monkeypatch, make_record):
    monkeypatch.chdir(tmp_path)
    names = ["train/1.jpg", "test/1.jpg", "test/café.v2.jpg"]
    for name in names:
        create_file(f"data/{name}", name)
    return [make_record(name, path=tmp_path / "data" / name) for name in names]


def create_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("./data/train/../test/1.jpg", 1),
        ("/moved/away/train/1.jpg", 0),
        (r"D:\data\test\1.jpg", 1),
        ("test/1", 1),
        ("café.v2.jpg", 2),
        ("cafe\u0301.v2", 2),
    ],
)
def test_match_image_names_paths_file_names_and_stems(records, name, index):
    assert match_image_names([name, name], records) == {name: records[index]}


def test_match_image_names_lists_every_error(records):
    with pytest.raises(InputError) as error:
        match_image_names(["1.jpg", "2.jpg", "café.v2", "café.v2.jpg", "x" * 5000], records)
    assert "1.jpg: could be" in str(error.value)
    assert "2.jpg: not in the dataset" in str(error.value)
    assert "as café.v2 does" in str(error.value)


def test_match_image_names_compares_existing_files(records):
    create_file("copy/1.jpg", "test/1.jpg")
    create_file("other/test/1.jpg", "something else")
    matched = match_image_names(["copy/1.jpg", "other/test/1.jpg"], records, skip_unknown=True)
    assert matched == {"copy/1.jpg": records[1]}
