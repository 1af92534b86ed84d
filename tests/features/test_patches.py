import cv2
import numpy as np

from mixdet.features.hog import PADDING_CHANNEL
from mixdet.features.patches import PatchExtractor
from mixdet.features.pyramid import build_pyramid
from mixdet.features.settings import FeatureSettings

WINDOW = np.array([64.0, 40, 128, 88])
SHAPE = (6, 8)


def compute_correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


def test_patch_extractor_root_matches_pyramid(noise):
    image = noise(160, 200)
    root = PatchExtractor(image, multiscale=False)(WINDOW, SHAPE, False).root
    level = build_pyramid(image, FeatureSettings()).get_level(0)
    # The outer normalisation blocks of the context lack votes from outside the patch.
    np.testing.assert_array_equal(root[1:-1, 1:-1], level[5:11, 8:16])
    assert compute_correlation(root, level[4:12, 7:17]) > 0.99


def test_patch_extractor_mirrored_matches_flipped_image(noise):
    image = noise(160, 200)
    mirrored = PatchExtractor(image, multiscale=True)(WINDOW, SHAPE, True)
    plain = PatchExtractor(image[:, ::-1].copy(), multiscale=True)(
        np.array([72.0, 40, 136, 88]), SHAPE, False
    )
    np.testing.assert_array_equal(mirrored.root, plain.root)
    assert compute_correlation(mirrored.fine, plain.fine) > 0.99


def test_patch_extractor_is_scale_invariant(noise):
    image = noise(160, 200)
    large = cv2.resize(image, None, fx=5, fy=5, interpolation=cv2.INTER_CUBIC)
    patch = PatchExtractor(large, multiscale=False)(5 * WINDOW, SHAPE, False)
    assert (
        compute_correlation(
            patch.fine, PatchExtractor(image, multiscale=False)(WINDOW, SHAPE, False).fine
        )
        > 0.95
    )


def test_patch_extractor_pads_outside_image(noise):
    root = PatchExtractor(noise(160, 200), multiscale=False)(
        WINDOW - [80, 0, 80, 0], SHAPE, False
    ).root
    assert root[0, :, PADDING_CHANNEL].tolist() == [255] * 3 + [0] * 7
    assert not root[:, :3, :PADDING_CHANNEL].any()
