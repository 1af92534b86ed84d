import struct

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from mixdet.errors import InputError
from mixdet.io import images
from mixdet.io.images import find_images, read_image, read_image_metadata

GREY = np.arange(24 * 32).reshape(24, 32).astype(np.uint8)


def write_noise(path, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (80, 100), np.uint8)
    Image.fromarray(noise).save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "tif"), ("RGB", "BMP")],
)
def test_read_image_colour_modes(tmp_path, mode, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(GREY).convert(mode).save(path)
    pixels = read_image(path)
    assert pixels.dtype == np.uint8
    assert pixels.flags.c_contiguous
    np.testing.assert_array_equal(pixels, np.dstack([GREY] * 3))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_read_image_16_bit_grey(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(GREY.astype(np.uint16) * 257).save(path)
    np.testing.assert_array_equal(read_image(path)[..., 0], GREY)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_exif_orientation(tmp_path, orientation, suffix):
    path = write_noise(tmp_path / f"a.{suffix}", orientation=orientation)
    with path.open("rb") as file:
        expected = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    np.testing.assert_array_equal(read_image(path), expected)
    assert read_image_metadata(path, decode=True).display_size == expected.size
    assert read_image_metadata(path, decode=False).display_size == expected.size


def test_read_image_without_exif(tmp_path):
    assert read_image(write_noise(tmp_path / "a.jpg", orientation=6), apply_exif=False).shape == (
        80,
        100,
        3,
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.5, 0.95])
def test_read_image_truncated(tmp_path, suffix, kept_fraction):
    path = write_noise(tmp_path / f"truncated.{suffix}")
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(InputError, match=f"truncated.{suffix}"):
        read_image(path)
    with pytest.raises(InputError, match=f"truncated.{suffix}"):
        read_image_metadata(path, decode=True)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 100_000])
def test_read_image_pixel_limit(tmp_path, side):
    (tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255 ")
    with pytest.raises(InputError, match="120 megapixels"):
        read_image(tmp_path / "huge.pgm")


def test_read_image_byte_limit(tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(images.MAX_IMAGE_BYTES + 1)
    with pytest.raises(InputError, match="500 MB"):
        read_image(tmp_path / "huge.jpg")


def test_find_images_hidden_files_and_symlink_loop(tmp_path):
    for name in ["b.JPG", "a/c.png", "._b.JPG", ".git/d.jpg", "__MACOSX/e.jpg", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]


SCENE = (20 + GREY * 0.7).astype(np.uint8)


def save_tiff(path, values, bits=None, photometric=1, extra_tags=()):
    """Write a minimal TIFF with exactly these tags."""
    height, width = SCENE.shape
    data, sample_format = values.tobytes(), "uif".index(values.dtype.kind) + 1
    tags = {256: width, 257: height, 258: bits or 8 * values.itemsize, 262: photometric, 273: 8}
    tags = dict(sorted((tags | {279: len(data), 339: sample_format} | dict(extra_tags)).items()))
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    path.write_bytes(header + data + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize("gain", [1, 4, 16, 64, 256])
@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
@pytest.mark.parametrize("is_colour", [False, True])
def test_read_image_significant_bits(tmp_path, gain, suffix, is_colour):
    expected = np.dstack([SCENE, SCENE // 2, SCENE[::-1]] if is_colour else [SCENE] * 3)
    stored = expected[..., ::-1] if is_colour else SCENE
    cv2.imwrite(tmp_path / f"a.{suffix}", stored.astype(np.uint16) * gain)
    np.testing.assert_array_equal(read_image(tmp_path / f"a.{suffix}"), expected)


@pytest.mark.parametrize("outlier", [None, 0, 65535])
def test_read_image_thermal_with_outliers(tmp_path, outlier):
    counts = SCENE.astype(np.uint16) + 29500
    if outlier is not None:
        counts[-3:] = outlier
    pixels = read_image(save_tiff(tmp_path / "a.tif", counts))
    np.testing.assert_array_equal(pixels[:-3, :, 0], SCENE[:-3] - SCENE.min())


@pytest.mark.parametrize(
    ("values", "photometric"),
    [
        ((SCENE.astype(int) * 9 - 1024).astype(np.int16), 1),
        ((SCENE.astype(int) - 128).astype(np.int8), 1),
        (SCENE.astype(np.uint32) << 24, 1),
        (SCENE / np.float32(255), 1),
        (np.where(GREY, 290 + SCENE / np.float32(50), np.float32("nan")), 1),
        (~(SCENE.astype(np.uint16) * 257), 0),
        (4095 - SCENE.astype(np.uint16) * 16, 0),
        (~SCENE, 0),
    ],
)
def test_read_image_tiff_sample_formats(tmp_path, values, photometric):
    grey = read_image(save_tiff(tmp_path / "a.tif", values, photometric=photometric))[..., 0]
    assert np.corrcoef(grey.ravel(), SCENE.ravel())[0, 1] > 0.999
    assert np.ptp(grey) >= np.ptp(SCENE) - 1


def test_read_image_packed_12_bit_tiff(tmp_path):
    bits = np.pad(np.unpackbits(SCENE.reshape(-1, 1), axis=1), [(0, 0), (0, 4)])
    path = save_tiff(tmp_path / "a.tif", np.packbits(bits), bits=12)
    np.testing.assert_array_equal(read_image(path)[..., 0], SCENE)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_read_image_16_bit_colour_orientation(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    deep = np.dstack([SCENE] * 3).astype(np.uint16) * 4
    if suffix == "png":
        block = np.frombuffer(exif.tobytes()[6:], np.uint8)
        cv2.imwriteWithMetadata(path, deep, [cv2.IMAGE_METADATA_EXIF], [block])
    else:
        save_tiff(path, deep, photometric=2, extra_tags={274: orientation, 277: 3})
    rotated = np.rot90(SCENE, {3: 2, 6: -1}[orientation])
    np.testing.assert_array_equal(read_image(path)[..., 0], rotated)


@pytest.mark.parametrize(("foreground", "background"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("name", ["RGBA.png", "LA.png", "P.png", "RGBA.webp", "RGBA.tif"])
def test_read_image_transparent_background(tmp_path, name, foreground, background):
    image = Image.new("RGBA", (32, 24), (foreground, foreground, foreground, 0))
    image.paste((foreground, foreground, foreground, 255), (4, 4, 9, 9))
    image.convert(name.split(".")[0]).save(tmp_path / name, lossless=True)
    pixels = read_image(tmp_path / name)
    assert (pixels[5, 5, 0], pixels[20, 20, 0]) == (foreground, background)


@pytest.mark.parametrize("suffix", ["avif", "jp2", "heic", "tga", "qoi", "pcx"])
def test_read_image_other_formats(tmp_path, suffix):
    assert images.is_image(tmp_path / f"a.{suffix.upper()}")
    Image.fromarray(SCENE).convert("RGB").save(tmp_path / f"a.{suffix}", quality=95)
    assert np.abs(read_image(tmp_path / f"a.{suffix}")[..., 0] - SCENE.astype(int)).mean() < 3


def test_read_image_unsupported_formats(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_get_formats", lambda: ["JPEG"])
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match=r"a\.heic: .*pip install pillow-heif"):
        read_image(tmp_path / "a.heic")
    with pytest.raises(InputError, match=r"a\.NEF: .*export it"):
        read_image(write_noise(tmp_path / "a.tif").rename(tmp_path / "a.NEF"))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_read_pages_stride(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    first, *others = (Image.new("L", (9, 9), grey) for grey in (10, 20, 30))
    first.save(path, save_all=True, append_images=others, lossless=True)
    assert images.count_pages(path) == read_image_metadata(path, decode=True).page_count == 3
    assert [page[0, 0, 0] for page in images.read_pages(path)] == [10, 20, 30]
    assert [page[0, 0, 0] for page in images.read_pages(path, 2)] == [10, 30]


def test_count_pages_ignores_thumbnails(tmp_path):
    photo, thumbnail = Image.new("RGB", (40, 40)), Image.new("RGB", (4, 4))
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    for name in ("a.tif", "a.mpo"):
        photo.save(tmp_path / name, save_all=True, append_images=[thumbnail])
        assert images.count_pages(tmp_path / name) == 1


def test_inspect_image_exif_after_png_pixels(tmp_path):
    path = write_noise(tmp_path / "a.png", orientation=6)
    content = path.read_bytes()
    start, end = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
    path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])
    assert read_image_metadata(path, decode=False).display_size == (80, 100)
    assert read_image(path).shape == (100, 80, 3)


RGB = np.dstack([SCENE, SCENE // 2, SCENE[::-1]])


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize("band_count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(
    "layout",
    [
        {"planarconfig": "separate"},
        {"planarconfig": "separate", "byteorder": ">", "compression": "lzw", "predictor": True},
        {"planarconfig": "separate", "tile": (16, 16), "compression": "zlib"},
        {"planarconfig": "contig", "byteorder": ">", "tile": (16, 16), "compression": "zlib"},
    ],
)
def test_read_image_tiff_layouts(tmp_path, dtype, band_count, layout):
    colour = RGB if band_count > 2 else RGB[..., :1]
    bands = np.dstack([colour, *[np.full_like(SCENE, 255)] * (band_count - colour.shape[2])])
    samples = (bands * {"uint8": 1, "uint16": 257.0}.get(dtype, 1 / 255)).astype(dtype)
    if layout["planarconfig"] == "separate":
        samples = samples.transpose(2, 0, 1)
    photometric = "rgb" if band_count > 2 else "minisblack"
    tifffile.imwrite(tmp_path / "a.tif", samples.squeeze(), photometric=photometric, **layout)
    np.testing.assert_array_equal(
        read_image(tmp_path / "a.tif"), np.broadcast_to(colour, RGB.shape)
    )
    assert read_image_metadata(tmp_path / "a.tif", decode=True).display_size == (32, 24)


@pytest.mark.parametrize("photometric", ["palette", "separated", "rgb"])
def test_read_pages_16_bit_tiff_colour_spaces(tmp_path, photometric):
    deep, indices = RGB.astype(np.uint16) * 257, np.arange(SCENE.size, dtype=np.uint16)
    colormap = np.zeros((3, 2**16), np.uint16)
    colormap[:, indices] = deep.reshape(-1, 3).T
    samples, options = {
        "palette": (indices.reshape(SCENE.shape), {"colormap": colormap}),
        "separated": (np.dstack([~deep, 0 * SCENE]), {}),
        "rgb": (deep.transpose(2, 0, 1), {"planarconfig": "separate"}),
    }[photometric]
    for page in (0 * samples, samples):
        tifffile.imwrite(tmp_path / "a.tif", page, photometric=photometric, append=True, **options)
    _, second_page = images.read_pages(tmp_path / "a.tif")
    np.testing.assert_array_equal(second_page, RGB)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
def test_read_image_truncated_exif(tmp_path, suffix):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "a long name"
    entries_end = 6 + 8 + 2 + 2 * 12  # The prefix, header, entry count and two entries.
    for length in range(1, len(exif.tobytes())):
        Image.fromarray(RGB).save(path, exif=exif.tobytes()[:length], lossless=True, quality=100)
        expected = np.rot90(RGB, -1) if length >= entries_end else RGB
        assert np.abs(read_image(path) - expected.astype(int)).mean() < 15
        assert read_image_metadata(path, decode=False).display_size == expected.shape[1::-1]


@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
def test_read_image_tiff_with_dangling_exif_pointer(tmp_path):
    path = save_tiff(tmp_path / "a.tif", SCENE, extra_tags={ExifTags.IFD.Exif: 60000})
    np.testing.assert_array_equal(read_image(path)[..., 0], SCENE)
