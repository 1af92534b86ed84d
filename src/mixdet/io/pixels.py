"""Conversion of pixels of any bit depth, colour mode and transparency to 8-bit RGB."""

import io
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base as Tag

ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transform that each EXIF orientation calls for."""

_SENSOR_LEVELS = [2**bits for bits in (8, 10, 12, 14, 16)]
_OUTLIER_SPANS = 10
_MIN_LIGHT_GREY = 192
_MAX_TIFF_PAGE_BYTES = 2_000_000_000
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK = 0, 1, 2, 3, 5  # PhotometricInterpretation
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2  # ExtraSamples


class TiffImage(TiffImagePlugin.TiffImageFile):
    """Pillow's TIFF reader, which also opens the pages that only `decode_rgb` can decode."""

    def _setup(self) -> None:
        try:
            super()._setup()
        except SyntaxError, IndexError:  # Pillow has no mode for float RGB, float64 or many bands.
            if not _needs_tifffile(self.tag_v2):
                raise
            self._mode, self.tile = "RGB", [ImageFile._Tile("raw", (0, 0, *self.size))]


def get_tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    """Return the tags of the current page, which are empty unless `image` is a TIFF."""
    return getattr(image, "tag_v2", {})


def decode_rgb(image: Image.Image) -> Image.Image:
    """Return the current frame of `image` as 8-bit RGB.

    Samples that Pillow would truncate or misread are decoded from the file, if not yet loaded.
    """
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp:
        raw_mode: Any = image.tile[0].args
        if _needs_tifffile(get_tiff_tags(image)):
            return convert_to_rgb(_decode_tiff(_read_file(image.fp), image.tell()))
        if image.mode in ("RGB", "RGBA") and (
            (image.format == "PNG" and ";16" in raw_mode)
            or (image.format == "PPM" and raw_mode[-1] == 65535)
        ):
            samples = _decode_16_bit_colour(_read_file(image.fp), image.tell())
            image.load()  # Reads the metadata that follows the pixels.
            return convert_to_rgb(convert_samples(samples[..., [2, 1, 0, 3][: len(image.mode)]]))
    image.load()
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these.
        image = Image.fromarray(_scale_to_uint8(np.asarray(image)))
    return convert_to_rgb(image)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return an 8-bit image as RGB, composited on white, or on black if all of it is light."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba = image.convert("RGBA")
    rgb, alpha = rgba.convert("RGB"), rgba.getchannel("A")
    if alpha.getextrema() in ((0, 0), (255, 255)):  # All zero is an unused channel.
        return rgb
    is_light = not any(rgb.convert("L").histogram(alpha)[:_MIN_LIGHT_GREY])
    background = Image.new("RGB", image.size, "black" if is_light else "white")
    return Image.composite(rgb, background, alpha)


def convert_samples(samples: np.ndarray) -> Image.Image:
    """Return an 8-bit image of (height, width, channels) samples: grey or RGB, then any alpha."""
    channel_count = samples.shape[2]
    if samples.dtype != np.uint8:
        colour, alpha = np.split(samples, [3 if channel_count > 2 else 1], axis=2)
        alpha = (alpha * (255 / max(alpha.max(initial=0), 1))).round().astype(np.uint8)
        samples = np.dstack([_scale_to_uint8(colour), alpha])
    return Image.fromarray(samples[..., 0] if channel_count == 1 else samples)


def _read_file(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _decode_16_bit_colour(content: bytes, frame_index: int) -> np.ndarray:
    """Return the BGR or BGRA samples of a PNG or PPM, of which Pillow keeps the upper 8 bits."""
    import cv2

    encoded, frame_range = np.frombuffer(content, np.uint8), (frame_index, frame_index + 1)
    _, frames = cv2.imdecodemulti(encoded, cv2.IMREAD_UNCHANGED, None, frame_range)
    if not frames:
        raise ValueError("its 16-bit samples cannot be decoded")
    return frames[0]


def _needs_tifffile(tags: Mapping[int, Any]) -> bool:
    """Return whether a TIFF page is deep, signed, planar or multi-band, which Pillow misreads."""
    photometric, band_count = (
        tags.get(Tag.PhotometricInterpretation),
        tags.get(Tag.SamplesPerPixel, 1),
    )
    return photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK) and (
        tags.get(Tag.BitsPerSample, (1,))[0] > 8
        or tags.get(Tag.SampleFormat, (1,))[0] != 1
        or (band_count > 1 and (tags.get(Tag.PlanarConfiguration) == 2 or photometric < _RGB))
        or band_count > 4
    )


def _decode_tiff(content: bytes, page_index: int) -> Image.Image:
    """Return a TIFF page as an 8-bit image with its orientation applied, as Pillow's pages are."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.get(page_index).aspage()
        if page.nbytes > _MAX_TIFF_PAGE_BYTES:
            raise ValueError(f"a page declares {page.nbytes} bytes")
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = planes.transpose(1, 2, 0, 3).reshape(*planes.shape[1:3], -1)
        transpose = ORIENTATION_TRANSPOSES.get(page.tags.valueof(Tag.Orientation))
        colormap = page.colormap
    if samples.dtype == np.int8:
        samples = samples.view(np.uint8) ^ 0x80
    if page.photometric == _PALETTE and colormap is not None:
        image = convert_samples(colormap.T[samples[..., 0]])
    elif page.photometric == _CMYK:
        inks = samples[..., :4] >> (page.bitspersample - 8)
        image = Image.frombytes("CMYK", inks.shape[1::-1], inks.astype(np.uint8).tobytes())
    else:
        colour_count = 3 if samples.shape[2] >= 3 else 1
        # OpenCV writes RGBA without the ExtraSamples tag.
        extra_samples = page.extrasamples or [_STRAIGHT_ALPHA]
        alpha_type = extra_samples[0] if samples.shape[2] > colour_count else None
        has_alpha = alpha_type in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
        image = convert_samples(samples[..., : colour_count + has_alpha])
        if alpha_type == _PREMULTIPLIED_ALPHA:
            premultiplied_mode = image.mode.replace("A", "a")
            image = Image.frombytes(premultiplied_mode, image.size, image.tobytes()).convert(
                image.mode
            )
        if page.photometric == _MIN_IS_WHITE:
            image = ImageOps.invert(convert_to_rgb(image))
    return image if transpose is None else image.transpose(transpose)


def _scale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale samples by their own range, since files seldom state their significant bits.

    Values that span a quarter of a sensor's range (or of 0 to 1) are scaled by that range, which
    reproduces the 8-bit image exactly. Others, such as temperatures, are min-max normalized;
    integers with a gain of at most 1, so as not to amplify noise.
    """
    low, high = _compute_inlier_range(values)
    is_integer = values.dtype.kind != "f"
    full_scale = next((levels for levels in _SENSOR_LEVELS if high < levels), np.inf)
    if not is_integer and high <= 1:
        full_scale = 1
    if low >= 0 and (high - low >= full_scale / 4 or (is_integer and full_scale == 256)):
        black_level, span = 0.0, full_scale
    else:
        black_level, span = low, max(high - low, 256) if is_integer else high - low or 1
    scaled = values.astype(np.promote_types(values.dtype, np.float32))
    scaled -= black_level
    scaled *= 256 / span
    return np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).astype(np.uint8)


def _compute_inlier_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of `values` without dead pixels, hot pixels and no-data fills.

    These are few distinct values, however many pixels have them, and lie far from the rest.
    """
    levels = np.unique_counts(values).values.astype(float)  # With counts it sorts, which is faster.
    levels = levels[np.isfinite(levels)]
    if not len(levels):
        return 0, 0
    low, high = levels[[len(levels) // 10, -1 - len(levels) // 10]]
    margin = _OUTLIER_SPANS * (high - low)
    levels = levels[(levels >= low - margin) & (levels <= high + margin)]
    return float(levels[0]), float(levels[-1])
