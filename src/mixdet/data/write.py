"""Writing labelled images as a new dataset, in formats that labelling tools import."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from mixdet.data.archive import is_zip_name, write_prelabel_archive
from mixdet.data.formats import coco, voc, yolo
from mixdet.data.paths import normalise_name
from mixdet.errors import InputError
from mixdet.io.images import read_image, read_image_metadata
from mixdet.utils.files import create_temp_directory, fill_empty_directory

WRITERS = {"yolo": yolo, "voc": voc, "coco": coco}
"""For each format, the module that defines its `IMAGE_DIRECTORY` and `write_labels`."""

_JPEG_SUFFIXES = (".jpg", ".jpeg")
_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f-\x9f<>:"/\\|?*]|^[.#\s]|\s$|\.(?=boxes$)')
_MAX_STEM_BYTES = 200


class ImageDirectory:
    """The flat image directory of a new dataset, in which file stems are unique."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True)
        self._path = path
        self._used_stems: set[str] = set()

    def add_image(self, source: Path, name: str, page: np.ndarray | None = None) -> Path:
        """Copy `source`, or save its `page`, under a stem based on `name`; return the new path.

        Tools disagree on EXIF orientation and rare formats, so those images are re-encoded.
        """
        base = _UNSAFE_CHARACTERS.sub("_", name.encode()[-_MAX_STEM_BYTES:].decode(errors="ignore"))
        stems = (f"{base}-{n}" if n > 1 else base for n in count(1))
        stem = next(stem for stem in stems if normalise_name(stem) not in self._used_stems)
        self._used_stems.add(normalise_name(stem))
        suffix = source.suffix.lower()
        path = self._path / f"{stem}{suffix if suffix in _JPEG_SUFFIXES else '.png'}"
        is_same_format = page is None and suffix == path.suffix
        if is_same_format and read_image_metadata(source, decode=False).orientation == 1:
            shutil.copyfile(source, path)
        else:
            Image.fromarray(read_image(source) if page is None else page).save(path, quality=95)
        return path


@contextmanager
def create_dataset_directory(output: Path) -> Iterator[Path]:
    """Yield a temporary directory that becomes `output`, a directory or a ZIP file, on success."""
    if not is_zip_name(output):
        with fill_empty_directory(output) as root:
            yield root
        return

    def require_new_file() -> None:
        if output.exists(follow_symlinks=False):
            raise InputError(f"{output}: exists and may contain labels; choose a new file name")

    require_new_file()
    output.parent.mkdir(parents=True, exist_ok=True)
    with create_temp_directory(output.parent) as temp_directory:
        (root := temp_directory / "dataset").mkdir()
        yield root
        write_prelabel_archive(root, archive := temp_directory / "dataset.zip")
        require_new_file()
        archive.rename(output)
