import numpy as np
import pytest

from mixdet.features import colour
from mixdet.features.channels import FEATURE_SCALE, EncodedImage
from mixdet.features.pyramid import build_pyramid, warp_box
from mixdet.features.settings import FeatureSettings

COLOUR_SETTINGS = FeatureSettings.from_config(colour=True)
CELL_SUM = colour.HISTOGRAM_SUM * FEATURE_SCALE


def get_colours(level):
    return level[..., -colour.COLOUR_COUNT :]


@pytest.mark.parametrize(("channel", "rgb"), [*enumerate(colour.PALETTE.values())])
def test_colour_channels_of_uniform_image(channel, rgb):
    pyramid = build_pyramid(np.full((90, 131, 3), rgb, np.uint8), COLOUR_SETTINGS)
    assert not get_colours(pyramid.cells[0]).any()
    for level in (get_colours(pyramid.get_level(i)) for i in range(len(pyramid.level_offsets))):
        assert level[1:-1, 1:-1, channel].min() > 0.7 * CELL_SUM
        assert level.sum() == level[1:-1, 1:-1].sum()


@pytest.mark.parametrize("scale", [0.5, 1, 2])
def test_colour_channels_split_at_boundary(scale):
    side = round(80 / scale)
    image = np.full((side, side, 3), colour.PALETTE["red"], np.uint8)
    image[:, round(36 / scale) :] = colour.PALETTE["blue"]
    row = get_colours(
        build_pyramid(image, FeatureSettings.from_config(scale=scale, colour=True)).get_level(0)
    )[4]
    red, blue = (row[3:6, list(colour.PALETTE).index(name)] / CELL_SUM for name in ("red", "blue"))
    np.testing.assert_allclose([red, blue], [[1, 0.5, 0], [0, 0.5, 1]], atol=0.05)


@pytest.mark.parametrize("fine", [False, True])
def test_colour_channels_leave_hog_unchanged(noise, fine):
    image = noise(96, 120)
    plain, coloured = (
        build_pyramid(image, settings.with_fine_hog() if fine else settings)
        for settings in (FeatureSettings(), COLOUR_SETTINGS)
    )
    np.testing.assert_array_equal(coloured.cells[:, : -colour.COLOUR_COUNT], plain.cells)


def test_flip_features_preserves_colours(noise):
    image = noise(48, 60).repeat(2, axis=0).repeat(2, axis=1)
    original, flipped = (
        build_pyramid(pixels, COLOUR_SETTINGS).get_level(0) for pixels in (image, image[:, ::-1])
    )
    np.testing.assert_array_equal(
        get_colours(COLOUR_SETTINGS.channels.flip_features(original)), get_colours(flipped)
    )


def test_warp_box_matches_pyramid_colours(noise):
    image = noise(96, 120)
    warped = warp_box(
        EncodedImage(image), np.array([16.0, 24, 64, 56]), 4, 6, COLOUR_SETTINGS.channels
    )
    level = build_pyramid(image, COLOUR_SETTINGS).get_level(0)
    np.testing.assert_array_equal(get_colours(warped), get_colours(level[3:7, 2:8]))


def test_fill_histograms_tolerates_overflow(noise):
    sums, levels = (
        colour._integrate_colours(noise(32, 32), colour._build_lookup_table()),
        np.zeros((2, 8, 8, 8), np.uint8),
    )
    colour._fill_histograms(sums, 64, 64, 255.0, 0.5, levels[0], 0)
    colour._fill_histograms(sums - np.uint32(5000), 64, 64, 255.0, 0.5, levels[1], 0)
    np.testing.assert_array_equal(*levels)
