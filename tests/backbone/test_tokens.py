"""The backbone's patch tokens."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from mixdet.backbone import tokens
from mixdet.backbone.config import BackboneConfig
from mixdet.backbone.tokens import compute_patch_tokens
from mixdet.errors import InputError


@pytest.mark.parametrize("grid", [(1, 1), (2, 2), (3, 17), (40, 40)])
def test_compute_patch_tokens_concatenates_layers(tiny_backbone, noise, grid):
    image = noise(50, 70)
    concatenated = compute_patch_tokens(tiny_backbone, image, *grid, (3, 1))
    assert concatenated.shape == (*grid, 128)
    assert concatenated.dtype == np.float32
    assert np.array_equal(
        concatenated[..., 64:], compute_patch_tokens(tiny_backbone, image, *grid, (1,))
    )
    assert not np.allclose(concatenated[..., :64], concatenated[..., 64:], atol=0.01)


def test_compute_patch_tokens_is_spatially_aligned(tiny_backbone):
    image = np.full((60, 100, 3), 128, np.uint8)
    baseline = compute_patch_tokens(tiny_backbone, image, 3, 5, (1,))
    image[20:40, 60:80] = 255, 0, 0
    change = np.linalg.norm(
        compute_patch_tokens(tiny_backbone, image, 3, 5, (1,)) - baseline, axis=2
    )
    assert np.argwhere(change > change.max() / 2).tolist() == [[1, 3]]


def test_compute_patch_tokens_is_thread_safe(tiny_backbone, noise):
    def encode_noise(seed):
        return compute_patch_tokens(tiny_backbone, noise(40, 40, seed), 4 + seed % 3, 5, (9, 12))

    with ThreadPoolExecutor(4) as pool:
        for seed, actual in enumerate(pool.map(encode_noise, range(12))):
            assert np.array_equal(actual, encode_noise(seed))


def test_compute_patch_tokens_cache_hit_needs_no_session(tiny_backbone, noise, monkeypatch):
    grey = np.full((28, 28, 3), 128, np.uint8)
    cases = [
        (noise(40, 40), 2, 3, (1,)),
        (noise(40, 40, seed=1), 2, 3, (1,)),
        (grey, 2, 3, (1,)),
        (grey, 3, 2, (1,)),
        (grey, 3, 2, (3, 1)),
    ]
    fresh = [compute_patch_tokens(tiny_backbone, *case) for case in cases]
    for _ in range(2):
        for case, expected in zip(cases, fresh, strict=True):
            assert np.array_equal(compute_patch_tokens(tiny_backbone, *case, cached=True), expected)
        monkeypatch.setattr(tokens, "_get_graph", None)


@pytest.mark.parametrize("layers", [(), (0,), (9, 13)])
def test_compute_patch_tokens_rejects_missing_layers(tiny_backbone, noise, layers):
    with pytest.raises(InputError, match=r"tiny\.safetensors.*layers"):
        compute_patch_tokens(tiny_backbone, noise(28, 28), 2, 2, layers)


def test_encode_pixels_folds_resize_into_patches(tiny_backbone, noise):
    image = np.asarray(Image.fromarray(noise(6, 8)).resize((64, 48), Image.Resampling.BICUBIC))
    actual = tokens.encode_pixels(BackboneConfig(tiny_backbone, (1,), 16), image)
    expected = compute_patch_tokens(tiny_backbone, image, 3, 4, (1,))
    assert np.abs(actual - expected).mean() < 0.02 * expected.std()
