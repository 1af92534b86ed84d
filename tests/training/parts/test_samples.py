import numpy as np

from mixdet.features.hog import HOG
from mixdet.features.pyramid import build_pyramid
from mixdet.features.settings import FeatureSettings
from mixdet.modeling.templates import TemplateBank
from mixdet.training.parts.samples import select_classification_windows


def test_select_classification_windows_skips_ignore_regions(make_record, noise):
    pyramid = build_pyramid(noise(100, 100), FeatureSettings(levels_per_octave=2))
    templates = TemplateBank([np.ones((3, 3, 32), np.float32)], np.zeros(1), HOG, mirrored=False)

    def sample_boxes(record):
        rng = np.random.default_rng(0)
        windows = [
            select_classification_windows(record, "cat", pyramid, templates, rng) for _ in range(30)
        ]
        return np.concatenate([window.boxes for window in windows])

    all_boxes, kept_boxes = (
        sample_boxes(make_record("a")),
        sample_boxes(make_record("a", ignore_regions=[(0, 0, 41, 100)])),
    )
    assert len(all_boxes) == 30 > len(kept_boxes) > 0
    np.testing.assert_array_equal(kept_boxes, all_boxes[all_boxes[:, 0] >= 41])
