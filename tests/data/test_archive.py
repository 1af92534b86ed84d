"""Datasets in ZIP files."""

import pickle
import shutil
import stat
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mixdet.data.read import read_dataset
from mixdet.data.records import load_index, save_index
from mixdet.errors import InputError
from mixdet.io.images import read_image


@pytest.fixture
def members(builder):
    """The names and contents of a VOC dataset with a test list and a label map."""
    builder.write_devkit(["a", "é", "c"], train=["a", "é"], test=["c"])
    builder.write_text("labelmap.txt", "dog:::\ncat:::")
    files = (file for file in builder.root.rglob("*") if file.is_file())
    return {file.relative_to(builder.root).as_posix(): file.read_bytes() for file in files}


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def patch_directory_entry(path, offset, value):
    """Overwrite the bytes at `offset` in the first entry of the central directory."""
    content = bytearray(path.read_bytes())
    start = content.index(b"PK\x01\x02") + offset
    content[start : start + len(value)] = value
    path.write_bytes(content)


def summarise_dataset(dataset):
    records = [(r.name, r.split, r.digest, r.boxes.tolist()) for r in dataset.pictures]
    return records, dataset.class_names, dataset.issues


@pytest.mark.parametrize(
    ("prefix", "separator"), [("", "/"), ("test_data/", "/"), ("top\\", "\\"), ("/./", "/")]
)
def test_read_dataset_zip_equals_directory(builder, members, tmp_path, prefix, separator):
    renamed = {prefix + name.replace("/", separator): data for name, data in members.items()}
    metadata = {"__MACOSX/Annotations/a.xml": b"\0", ".DS_Store": b"\0"}
    path = write_zip(tmp_path / "set.ZIP", renamed | metadata)
    assert summarise_dataset(read_dataset(path)) == summarise_dataset(builder.read_dataset())
    assert set(tmp_path.iterdir()) == {builder.root, path}


@pytest.mark.parametrize(("encoded", "expected"), [(b"\xc3\xa9", "é"), (b"\x82t", "ét")])
def test_read_dataset_zip_names_without_utf8_flag(members, tmp_path, encoded, expected):
    files = {"@@.jpg": members["JPEGImages/a.jpg"], "@@.xml": members["Annotations/a.xml"]}
    path = write_zip(tmp_path / "set.zip", files)
    for suffix in b".jpg", b".xml":
        path.write_bytes(path.read_bytes().replace(b"@@" + suffix, encoded + suffix))
    assert [record.name for record in read_dataset(path).pictures] == [expected]


def test_read_dataset_zip_name_gives_split(builder, tmp_path):
    builder.write_voc("a")
    path = shutil.make_archive(tmp_path / "test", "zip", builder.root)
    assert [record.split for record in read_dataset(Path(path)).pictures] == ["test"]


def test_read_dataset_zip_damaged_member_is_named(members, tmp_path):
    path = write_zip(tmp_path / "set.zip", members, zipfile.ZIP_STORED)
    image = members["JPEGImages/a.jpg"]
    path.write_bytes(path.read_bytes().replace(image, image[::-1]))
    (issue,) = read_dataset(path).issues
    assert issue.fatal
    assert str(issue).startswith(f"{path}/JPEGImages/a.jpg: cannot be read (the archive is damaged")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../a.jpg", "has a path with '..'"),
        ("x\\..\\..\\a.jpg", "has a path with '..'"),
        ("x/" * 100 + "a.jpg", "over 64 directories deep"),
        ("JPEGImages\\a.jpg", "two different members named 'JPEGImages/a.jpg'"),
    ],
)
def test_read_dataset_zip_invalid_member_name(members, tmp_path, name, message):
    with pytest.raises(InputError, match=f"set.zip: .*{message}"):
        read_dataset(write_zip(tmp_path / "set.zip", members | {name: b"x"}))


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (8, b"\x01", "'a.jpg' is encrypted"),
        (10, b"\x0c", "'a.jpg' must be stored or deflated, got method 12"),
        (24, struct.pack("<I", 2 * 10**9), "expands to 2000 MB"),
        (40, struct.pack("<H", stat.S_IFLNK), "'a.jpg' is a symbolic link"),
    ],
)
def test_read_dataset_zip_unsupported_member(tmp_path, offset, value, message):
    patch_directory_entry(path := write_zip(tmp_path / "set.zip", {"a.jpg": "x"}), offset, value)
    with pytest.raises(InputError, match=f"set.zip: .*{message}"):
        read_dataset(path)


def test_read_dataset_zip_understated_size(tmp_path):
    path = write_zip(tmp_path / "set.zip", {"a.json": bytes(10**6)})
    patch_directory_entry(path, 24, struct.pack("<I", 10))
    with pytest.raises(InputError, match=r"a\.json: cannot be read \(the archive is damaged"):
        read_dataset(path).raise_if_broken()


@pytest.mark.parametrize("size", [0, -30])
def test_read_dataset_zip_truncated(members, tmp_path, size):
    path = write_zip(tmp_path / "set.zip", members)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match=r"set\.zip: is truncated"):
        read_dataset(path)


@pytest.mark.parametrize("stated", ["../mes données/JPEGImages/a.jpg", "{root}/JPEGImages/a.jpg"])
def test_read_dataset_zip_cannot_reference_outside(builder, members, tmp_path, stated):
    row = f"{stated.format(root=builder.root)},1,1,30,30,cat"
    (issue,) = read_dataset(write_zip(tmp_path / "set.zip", {"labels.csv": row})).issues
    assert issue.message == "its image 'a.jpg' was not found"


def test_load_index_and_pickle_keep_zip_paths(builder, members, tmp_path):
    records = read_dataset(write_zip(tmp_path / "set.zip", members)).pictures
    save_index(tmp_path / "index.h5", records)
    pickled, expected = pickle.dumps(records), read_image(builder.root / "JPEGImages/a.jpg")
    del records
    for restored in load_index(tmp_path / "index.h5"), pickle.loads(pickled):
        np.testing.assert_array_equal(read_image(restored[0].path), expected)
