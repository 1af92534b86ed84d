import io

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from mixdet.errors import InputError
from mixdet.io.images import convert_image

GREY = np.arange(24 * 32).reshape(24, 32).astype(np.uint8)


def test_convert_image_exif_in_every_form(tmp_path):
    path, exif = tmp_path / "a.jpg", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(GREY).save(path, exif=exif)
    with path.open("rb") as file, Image.open(path) as image:
        for form in (str(path), path.read_bytes(), file, image):
            np.testing.assert_array_equal(convert_image(form), convert_image(path))
    assert convert_image(path).shape == (32, 24, 3)


@pytest.mark.parametrize(
    "array",
    [GREY, GREY[..., None], np.dstack([GREY] * 3 + [GREY * 0 + 255]), GREY.astype(np.uint16) * 16],
)
def test_convert_image_grey_16_bit_and_rgba_arrays(array):
    np.testing.assert_array_equal(convert_image(array), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "got None; cv2.imread"),
        (["a.jpg"], "got list; .*detect_many"),
        (7, "got int"),
        (io.StringIO(), "got StringIO"),
        (b"", "<bytes>: not a readable image"),
        (Image.new("RGB", (0, 0)), "non-empty Pillow image"),
        (GREY / 255, r"got float64 \(24, 32\)"),
    ],
)
def test_convert_image_invalid_input(image, message):
    with pytest.raises(InputError, match=message):
        convert_image(image)


def test_convert_image_multi_page_path(tmp_path):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    with pytest.raises(InputError, match=r"has 2 pages; .*read_frames"):
        convert_image(tmp_path / "a.tif")


def test_convert_image_planar_tiff_opened_by_pillow(tmp_path):
    planes = np.stack([GREY, GREY[::-1], ~GREY])
    tifffile.imwrite(tmp_path / "a.tif", planes * np.uint16(257), photometric="rgb")
    with Image.open(tmp_path / "a.tif") as image:
        np.testing.assert_array_equal(convert_image(image), planes.transpose(1, 2, 0))
