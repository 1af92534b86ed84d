"""Decoding of images from files, bytes, Pillow images and arrays to uint8 RGB."""

import hashlib
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from mixdet.errors import InputError
from mixdet.io.files import MEGABYTE, FileError, find_files, read_bytes
from mixdet.io.pixels import (
    ORIENTATION_TRANSPOSES,
    TiffImage,
    convert_samples,
    convert_to_rgb,
    decode_rgb,
    get_tiff_tags,
)
from mixdet.io.urls import get_source_name, is_url

MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 500 * MEGABYTE

# Pillow identifies these, but they need an external decoder or are not ordinary images.
_EXCLUDED_FORMATS = {"BUFR", "CUR", "EPS", "GRIB", "HDF5", "ICNS", "ICO", "IPTC", "MPEG", "WMF"}
_HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
_UNSUPPORTED_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),  # Pillow reads a thumbnail.
    *(".dcm", ".emf", ".eps", ".exr", ".hdr", ".ico", ".jxl", ".pdf", ".svg", ".wmf"),
}
_SINGLE_PAGE_FORMATS = {"MPO", "PSD"}  # Their other frames are previews, depth maps or layers.
_PNG_ORIENTATION_CHUNKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_THUMBNAIL_SIZE = (32, 32)
_PIXEL_LIMIT_MESSAGE = f"larger than the limit of {MAX_PIXELS // 1_000_000} megapixels"

# MAX_PIXELS replaces the first warning. The others report malformed metadata, which is ignored.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


@dataclass(frozen=True)
class ImageMetadata:
    """The metadata of an image file."""

    stored_size: tuple[int, int]
    """(width, height) before the EXIF orientation is applied."""
    orientation: int
    """The EXIF orientation, 1 to 8. From 5 on, it swaps width and height."""
    digest: str
    page_count: int = 1
    thumbnail: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.uint8), compare=False)
    """(32, 32) uint8 grey with the orientation applied; empty unless the image was decoded."""

    @property
    def display_size(self) -> tuple[int, int]:
        """(width, height) after the EXIF orientation is applied."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size


def is_image(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image format, in any letter case."""
    return path.suffix.lower() in _get_suffixes()


def is_unsupported_image(path: Path) -> bool:
    """Return whether `path` has the suffix of an unsupported image format, such as camera raw."""
    return path.suffix.lower() in _UNSUPPORTED_SUFFIXES


def find_images(directory: Path) -> list[Path]:
    """Return the sorted paths of the images under `directory`, without hidden files."""
    return [path for path in find_files(directory) if is_image(path)]


def read_image(path: Path, *, apply_exif: bool = True) -> np.ndarray:
    """Return the first page as (height, width, 3) uint8 RGB, by default in its EXIF orientation.

    Raises InputError if the file is truncated, unreadable or too large.
    """
    return decode_image(read_bytes(path, MAX_IMAGE_BYTES), path, apply_exif=apply_exif)


def decode_image(content: bytes, name: Path, *, apply_exif: bool = True) -> np.ndarray:
    """Return what `read_image` does for a file with this `content`. Errors cite `name`."""
    with _open_image(name, content) as image:
        return decode_frame(image, name, apply_exif=apply_exif)


def read_pages(path: Path, stride: int = 1) -> Iterator[np.ndarray]:
    """Yield pages 0, `stride`, 2 `stride`, ... of a document, stack or animation as uint8 RGB."""
    with _open_image(path, read_bytes(path, MAX_IMAGE_BYTES)) as image:
        for frame_index in _find_page_frames(image)[::stride]:
            image.seek(frame_index)
            yield decode_frame(image, path)


def count_pages(path: Path) -> int:
    """Return the page count from the headers, or 1 if they cannot be read."""
    with suppress(FileError):
        if path.is_file():
            with _open_image(path) as image:
                return len(_find_page_frames(image))
    return 1


def read_image_metadata(path: Path, *, decode: bool) -> ImageMetadata:
    """Return an image's metadata. With `decode`, add a thumbnail and fail as `read_image` would."""
    content = read_bytes(path, MAX_IMAGE_BYTES)
    with _open_image(path, content) as image:
        size = image.size
        thumbnail = _create_thumbnail(image) if decode else np.zeros((0, 0), np.uint8)
        if image.format == "PNG" and any(map(content.count, _PNG_ORIENTATION_CHUNKS)):
            image.load()  # These chunks may follow the pixel data.
        digest, orientation = hashlib.sha256(content).hexdigest()[:32], _get_orientation(image)
        return ImageMetadata(size, orientation, digest, len(_find_page_frames(image)), thumbnail)


def decode_frame(image: Image.Image, name: Path, *, apply_exif: bool = True) -> np.ndarray:
    """Return the current frame of `image` as uint8 RGB. `name` identifies it in errors."""
    with _translate_errors(name):
        _check_pixel_count(image, name)
        rgb = decode_rgb(image)
        return np.array(_apply_orientation(rgb, image) if apply_exif else rgb)


@contextmanager
def _open_image(path: Path, content: bytes | None = None) -> Iterator[Image.Image]:
    """Open `content`, or else the file at `path`. Decoding errors become FileError."""
    if is_unsupported_image(path):
        raise FileError(path, f"{path.suffix} files are not supported; export it as PNG or JPEG")
    with (
        _translate_errors(path),
        path.open("rb") if content is None else io.BytesIO(content) as file,
    ):
        is_tiff = file.read(4) in TiffImagePlugin.PREFIXES
        file.seek(0)
        with TiffImage(file) if is_tiff else Image.open(file, formats=_get_formats()) as image:
            _check_pixel_count(image, path)
            yield image


def _create_thumbnail(image: Image.Image) -> np.ndarray:
    # At a reduced scale a JPEG decodes much faster, and is still read to its end.
    image.draft("L", (64, 64))
    decoded = image if (image.format, image.mode) == ("JPEG", "L") else decode_rgb(image)
    if min(decoded.size) > 2048:  # A million samples suffice.
        decoded = decoded.resize((1024, 1024), Image.Resampling.NEAREST)
    small = decoded.convert("L").resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR, reducing_gap=4)
    return np.array(_apply_orientation(small, image))


@cache
def _get_formats() -> list[str]:
    with suppress(ImportError):
        import_module("pillow_heif").register_heif_opener()
    Image.preinit()  # Registers the common formats first.
    Image.init()
    return [name for name in Image.ID if name not in _EXCLUDED_FORMATS]


@cache
def _get_suffixes() -> set[str]:
    formats, extensions = {*_get_formats(), "MPO"}, Image.registered_extensions()
    return {suffix for suffix, name in extensions.items() if name in formats} | _HEIC_SUFFIXES


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except Image.DecompressionBombError as error:
        raise FileError(path, _PIXEL_LIMIT_MESSAGE) from error
    except UnidentifiedImageError as error:
        if path.suffix.lower() in _HEIC_SUFFIXES and "HEIF" not in _get_formats():
            raise FileError(path, "to read HEIC, pip install pillow-heif") from error
        raise FileError(path, "not a readable image: damaged, or an unknown format") from error
    except Exception as error:  # Every decoder raises its own types, struct.error among them.
        raise FileError(path, f"truncated or damaged image ({error})") from error


def _check_pixel_count(image: Image.Image, path: Path) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise FileError(path, _PIXEL_LIMIT_MESSAGE)


def _find_page_frames(image: Image.Image) -> Sequence[int]:
    """Return the indices of the frames that are pages, and not a TIFF's thumbnails or masks."""
    indices = range(1 if image.format in _SINGLE_PAGE_FORMATS else getattr(image, "n_frames", 1))
    if image.format != "TIFF":
        return indices
    page_indices = [0]
    for index in indices[1:]:
        image.seek(index)
        if not get_tiff_tags(image).get(ExifTags.Base.NewSubfileType, 0) & 0b101:
            page_indices.append(index)
    return page_indices


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied. Malformed EXIF data counts as 1."""
    if image.format != "TIFF":  # Decoding a TIFF applies it.
        with suppress(Exception):
            # The base class's method, because the PNG plug-in's would decode the whole image.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            if orientation in ORIENTATION_TRANSPOSES:
                return int(orientation)
    return 1


def _apply_orientation(decoded: Image.Image, source: Image.Image) -> Image.Image:
    transpose = ORIENTATION_TRANSPOSES.get(_get_orientation(source))
    return decoded if transpose is None else decoded.transpose(transpose)


type ImageLike = str | PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray

_TYPE_HINTS = {
    type(None): "; cv2.imread returns None when it cannot read a file",
    list: "; for several images, use detect_many",
    io.TextIOWrapper: '; open the file with "rb"',
}


def convert_image(image: ImageLike) -> np.ndarray:
    """Return `image` as (height, width, 3) uint8 RGB. An array in that form is not copied."""
    match image:
        case np.ndarray():
            return _convert_array(image)
        case str() | PathLike():
            if is_url(image):
                name = get_source_name(image)
                raise InputError(f"{name}: is a URL; use detect_many(read_frames(url))")
            path = image if isinstance(image, Path) else Path(image)  # It may be a subclass.
            if (count := count_pages(path)) > 1:
                raise InputError(f"{image}: has {count} pages; use detect_many(read_frames(path))")
            return read_image(path)
        case Image.Image() if all(image.size):
            return decode_frame(image, Path(getattr(image, "filename", "") or "<Pillow image>"))
        case bytes() | bytearray() | memoryview():
            return decode_image(bytes(image), Path("<bytes>"))
        case _ if hasattr(image, "read") and not isinstance(image, io.TextIOBase):
            return convert_image(image.read(MAX_IMAGE_BYTES))
    raise InputError(
        "image must be a path, bytes, a binary file, a non-empty Pillow image or an array, got "
        f"{'None' if image is None else type(image).__name__}{_TYPE_HINTS.get(type(image), '')}"
    )


def _convert_array(array: np.ndarray) -> np.ndarray:
    has_valid_shape = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4))
    if not has_valid_shape or array.dtype.name not in ("uint8", "uint16", "int16"):
        raise InputError(
            "image must be a uint8, uint16 or int16 array of shape (height, width) or "
            f"(height, width, 1 to 4 channels), got {array.dtype} {array.shape}"
        )
    if array.dtype == np.uint8 and array.shape[2:] == (3,):
        return array
    return np.array(convert_to_rgb(convert_samples(np.atleast_3d(array))))
