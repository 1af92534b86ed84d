from dataclasses import replace

import numpy as np
from PIL import Image

from mixdet.features.sources import read_record_image
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.box_head.view_cache import build_view_cache
from mixdet.training.config import TrainingConfig
from mixdet.training.executor import ProgressExecutor


def test_build_view_cache_decodes_a_large_image_twice(
    make_record, tiny_backbone, tmp_path, monkeypatch
):
    image = np.zeros((900, 1200, 3), np.uint8)
    image[300:600, 200:700] = 255
    Image.fromarray(image).save(tmp_path / "a.png")
    record = make_record("a", [(200, 300, 700, 600)], path=tmp_path / "a.png", split="train")
    config = TrainingConfig(flip="both", rotate=True, token_limits=(48, 48))
    plan, decoded = BoxHeadPlan([replace(record, width=1200, height=900)], ["cat"], config), []
    monkeypatch.setattr(
        "mixdet.training.box_head.view_cache.read_record_image",
        lambda source: decoded.append(source) or image,
    )
    views = build_view_cache(plan, tmp_path / "views", ProgressExecutor(1))
    assert (len(plan.samples), len(decoded)) == (9, 2)
    for view in plan.samples:
        assert views.read_tokens(view).shape == (6, 8, 256)
        errors = views.read_pixels(view).astype(int) - view.compose_image(read_record_image)
        assert np.abs(errors).mean() < 2
