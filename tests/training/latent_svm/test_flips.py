import cv2
import numpy as np
import pytest

from mixdet.features.channels import EncodedImage
from mixdet.features.hog import HOG
from mixdet.training.latent_svm.flips import (
    are_clusters_aligned,
    estimate_flips,
    find_oriented_classes,
)


@pytest.fixture
def find_oriented(make_record, noise):
    """Return a function of the count a class, and each class's (letter, is_flipped) variants."""

    def find_classes(count, **variants):
        rng, images = np.random.default_rng(0), {}
        for label, glyphs in variants.items():
            for index in range(count):
                letter, is_flipped = glyphs[index % len(glyphs)]
                image = noise(100, 100, len(images)) // 2
                cv2.putText(image, letter, (20, 80), cv2.FONT_HERSHEY_SIMPLEX, 3, (255,) * 3, 8)
                box = np.array([15, 10, 85, 90]) + rng.uniform(-3, 3, 4)
                record = make_record(str(len(images)), [box], labels=[label])
                images[record] = EncodedImage(image[:, ::-1] if is_flipped else image)
        return sorted(find_oriented_classes(list(images), images.get, 0))

    return find_classes


@pytest.mark.parametrize("count", [5, 12, 40])
def test_find_oriented_classes_mirror_pair(find_oriented, count):
    both_sides = [("K", False), ("K", True)]
    assert find_oriented(count, a=[("P", False)], b=[("P", True)], c=both_sides) == ["a", "b"]


def test_find_oriented_classes_mirror_pair_with_opposite_variants(find_oriented):
    a, b = [("P", False), ("F", True)], [("P", True), ("F", False)]
    assert find_oriented(12, a=a, b=b) == ["a", "b"]


@pytest.mark.parametrize(("count", "expected"), [(5, []), (9, ["a"])])
def test_find_oriented_classes_single_orientation(find_oriented, count, expected):
    assert find_oriented(count, a=[("K", False)]) == expected


@pytest.mark.parametrize("count", [5, 12])
def test_find_oriented_classes_keeps_flips_for_ordinary_classes(find_oriented, count):
    assert find_oriented(count, a=[("P", False), ("P", True)], b=[("O", False)]) == []


@pytest.mark.parametrize("count", [1, 2, 30])
def test_estimate_flips_aligns_randomly_flipped_patches(count):
    rng = np.random.default_rng(count)
    originals = (rng.uniform(0, 60, (4, 6, 32)) + rng.uniform(0, 40, (count, 4, 6, 32))).astype(
        np.uint8
    )
    mixed = np.where(rng.random((count, 1, 1, 1)) < 0.5, originals, HOG.flip_features(originals))
    aligned = np.where(
        estimate_flips(mixed, HOG, rng)[:, None, None, None], HOG.flip_features(mixed), mixed
    )
    assert (aligned == originals).all() or (aligned == HOG.flip_features(originals)).all()


@pytest.mark.parametrize(
    ("clusters", "expected"),
    [([(40, 0), (1, 39)], True), ([(20, 20)], False), ([(3, 0)], False), ([(1, 0)] * 40, False)],
)
def test_are_clusters_aligned_needs_enough_agreeing_objects(clusters, expected):
    assert (
        are_clusters_aligned([np.repeat([True, False], counts) for counts in clusters]) == expected
    )
