"""Backbone channels, tested with synthetic patch tokens."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from mixdet.features.backbone_channels import BackboneChannels, apply_linear
from mixdet.features.channels import EncodedImage
from mixdet.features.projection import fit_backbone_channels, rasterize_boxes
from mixdet.features.pyramid import build_pyramid, warp_box
from mixdet.features.settings import FeatureSettings
from mixdet.ops.resampling import resample_grid

UNIT_BOX = np.array([0, 0, 1, 1])


@pytest.fixture
def grid():
    return np.random.default_rng(0).normal(size=(6, 8, 5)).astype(np.float32)


@pytest.fixture
def settings():
    projection = np.random.default_rng(1).normal(0, 0.05, (6, 8)).astype(np.float32)
    # Every token predicts an object of 3 x 4.24 tokens.
    size_head = np.float32([*np.zeros((5, 3)), [1, np.log(3), np.log(3 * 2**0.5)]])
    extractor = replace(
        BackboneChannels.create_unfitted(16), projection=projection, size_head=size_head
    )
    return FeatureSettings(levels_per_octave=1).with_extractor(extractor)


def test_resample_grid_is_identity_at_same_size(grid):
    np.testing.assert_allclose(resample_grid(grid, UNIT_BOX, 6, 8), grid, atol=1e-6)
    crop = resample_grid(grid, np.array([1 / 4, 1 / 2, 3 / 4, 1]), 3, 4)
    np.testing.assert_allclose(crop, grid[3:, 2:6], atol=1e-6)


def test_resample_grid_upsamples_bilinearly(grid):
    expected = cv2.resize(grid, (19, 15), interpolation=cv2.INTER_LINEAR)
    np.testing.assert_allclose(resample_grid(grid, UNIT_BOX, 15, 19), expected, atol=1e-5)


def test_resample_grid_downsamples_without_aliasing():
    stripes = np.resize(np.float32([1, -1]), (4, 60, 1))
    assert np.abs(resample_grid(stripes, UNIT_BOX, 2, 12)).max() < 0.1


def test_resample_grid_replicates_border(grid):
    outside = resample_grid(grid, np.array([1, 0, 1.25, 1]), 6, 2)
    np.testing.assert_allclose(outside, grid[:, [-1, -1]], atol=1e-6)


def test_build_pyramid_stores_projected_tokens(settings: FeatureSettings, grid, noise):
    pyramid = build_pyramid(EncodedImage(noise(96, 128), grid), settings)
    expected = 128 + 255 * apply_linear(
        grid, settings.channels.find_extractor(BackboneChannels).projection
    )
    assert np.abs(pyramid.get_level(1)[..., 32:40] - expected.clip(0, 255)).max() <= 0.501
    assert (
        pyramid.cells[0, 32:].tolist() == settings.channels.zero_point[32:].tolist() == [128] * 16
    )


def test_build_pyramid_encodes_object_size_in_cells(settings, grid, noise):
    pyramid = build_pyramid(EncodedImage(noise(96, 128), grid), settings, dtype=np.float32)
    # The size bins are 3, 6, 12 and 24 cells. A token is 2 cells wide in level 0, and 1 in level 1.
    expected = [[0, 1, 0, 0, 0, 0.5, 0.5, 0], [1, 0, 0, 0, 0.5, 0.5, 0, 0]]
    actual = [(pyramid.get_level(i)[2, 3, 40:] - 128) / 127.5 for i in range(2)]
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_flip_features_matches_flipped_tokens(settings, grid, noise):
    image = noise(96, 128)
    original, flipped = (
        build_pyramid(encoded, settings, dtype=np.float32).get_level(0)
        for encoded in (
            EncodedImage(image, grid),
            EncodedImage(image[:, ::-1].copy(), grid[:, ::-1]),
        )
    )
    np.testing.assert_allclose(
        settings.channels.flip_features(original)[..., 32:], flipped[..., 32:], atol=0.01
    )


def test_warp_box_matches_pyramid_cells(settings, grid, noise):
    encoded = EncodedImage(noise(96, 128), grid)
    warped = warp_box(encoded, np.array([24.0, 16, 88, 64]), 6, 8, settings.channels)
    cells = build_pyramid(encoded, settings).get_level(0)[2:8, 3:11]
    np.testing.assert_allclose(warped[..., 32:].astype(int), cells[..., 32:], atol=1)


def test_rasterize_boxes_averages_over_tokens(make_record):
    record = make_record("a", [(0, 0, 75, 50), (50, 50, 100, 100)], labels=["cat", "dog"])
    targets = rasterize_boxes(record, "cat", (2, 2), lambda x, y: [np.ones_like(x), y])
    assert targets.tolist() == [[[1, 0.5], [0.5, 0.25]], [[0, 0], [0, 0]]]


def fit_extractor(records, encoder):
    unfitted = FeatureSettings().with_extractor(BackboneChannels.create_unfitted(10, count=8))
    return fit_backbone_channels(unfitted, records, ["cat"], encoder).channels.find_extractor(
        BackboneChannels
    )


def test_fit_backbone_channels_learns_objectness_and_size(make_record):
    def encode_record(record):
        """Feature 0 marks the tokens of a narrow object, and feature 1 those of a wide one."""
        tokens = np.random.default_rng(0).normal(0, 0.01, (10, 10, 16)).astype(np.float32)
        right = int(record.boxes[0, 2]) // 10
        tokens[2:6, :right, right // 8] = 1
        return EncodedImage(None, tokens)

    records = [make_record("a", [(0, 20, right, 60)]) for right in (20, 80)]
    size_head = fit_extractor(records, encode_record).size_head
    narrow, wide = (apply_linear(encode_record(record).tokens, size_head) for record in records)
    assert abs(wide[8, 8, 0]) < 0.1 < 0.6 < wide[3, 1, 0]
    sides = np.exp([narrow[3, 1, 1:], wide[3, 1, 1:]]) - 0.5
    np.testing.assert_allclose(sides, [[2, 4], [8, 4]], rtol=0.05)


def test_fit_backbone_channels_finds_low_variance_signal(make_record):
    rng, inside = np.random.default_rng(0), np.zeros((10, 10), bool)
    inside[2:6, 3:7] = True

    def sample_tokens():
        """Only the last of 40 features indicates objects, and it has the lowest variance."""
        noise = rng.normal(3, [2] * 39 + [0.2], (10, 10, 40))
        return (noise + 2 * inside[..., None] * np.eye(40)[-1]).astype(np.float32)

    record = make_record("a", [(30, 20, 70, 60)])
    projection = fit_extractor(
        [record] * 60, lambda _: EncodedImage(None, sample_tokens())
    ).projection
    assert projection.shape == (41, 8)
    channels = np.stack([apply_linear(sample_tokens(), projection) for _ in range(20)])
    # The leading principal components are noise, some of which the ridge term admits.
    assert abs(np.corrcoef(channels[..., 0].ravel(), np.resize(inside, 2000))[0, 1]) > 0.6
    deviations = channels.std(axis=(0, 1, 2))
    assert deviations.max() < 1.5 * deviations.min()


def test_fit_backbone_channels_with_constant_tokens_and_no_boxes(make_record):
    extractor = fit_extractor(
        [make_record("a")], lambda _: EncodedImage(None, np.ones((4, 4, 16), np.float32))
    )
    assert np.isfinite(np.hstack([extractor.projection, extractor.size_head])).all()
