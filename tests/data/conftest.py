"""A builder of small data sets in a temporary directory."""

import itertools
import random
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from PIL import Image

from mixdet.data.read import read_dataset


class DatasetBuilder:
    """Writes and reads a data set in a directory with spaces and accents in its path."""

    def __init__(self, root: Path):
        self.root = root
        self._seeds = itertools.count()

    def create_path(self, name):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_text(self, name, text, encoding="utf-8"):
        self.create_path(name).write_bytes(text.encode(encoding))
        return self.root / name

    def write_image(self, name, size=(100, 80), orientation=1):
        """Write an image of random noise that duplicates no other."""
        noise = random.Random(next(self._seeds)).randbytes(size[0] * size[1])
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.frombytes("L", size, noise).save(self.create_path(name), exif=exif)
        return self.root / name

    def format_voc(self, objects=(("cat", 11, 21, 50, 60),), size=(100, 80), filename=""):
        boxes = "".join(
            f"<object><name>{escape(label)}</name><bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
            f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>\n"
            for label, a, b, c, d in objects
        )
        return (
            f"<annotation>\n<filename>{filename}</filename>\n"
            f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{boxes}</annotation>"
        )

    def write_voc(self, stem, *args, **kwargs):
        """Write an image with a VOC annotation beside it."""
        self.write_image(f"{stem}.jpg")
        return self.write_text(f"{stem}.xml", self.format_voc(*args, **kwargs))

    def write_devkit(self, ids, subdirectory=".", **lists):
        for name in ids:
            self.write_image(f"{subdirectory}/JPEGImages/{name}.jpg")
            self.write_text(f"{subdirectory}/Annotations/{name}.xml", self.format_voc())
        for split, listed in lists.items():
            self.write_text(
                f"{subdirectory}/ImageSets/Main/{split}.txt", "\r\n".join(listed), "utf-8-sig"
            )

    def read_dataset(self, name="", **options):
        return read_dataset(self.root / name, **options)

    def read_splits(self, name="", **options):
        return {record.name: record.split for record in self.read_dataset(name, **options).pictures}

    def read_single_record(self):
        """Return the only record, asserting that there is no validation issue."""
        dataset = self.read_dataset()
        assert dataset.issues == []
        (record,) = dataset.pictures
        return record

    def read_single_issue(self, **options):
        (issue,) = self.read_dataset(**options).issues
        return issue


@pytest.fixture
def builder(tmp_path):
    return DatasetBuilder(tmp_path / "mes données")
