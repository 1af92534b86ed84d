"""The pixels and tokens of every view, in HDF5 shards that are mapped into memory on demand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from mixdet.backbone.cache import get_user_cache
from mixdet.backbone.tokens import encode_pixels
from mixdet.backbone.weights import get_default_weights
from mixdet.box_head.model import create_backbone_config
from mixdet.box_head.sampling import PIXELS_PER_TOKEN
from mixdet.data.records import ImageRecord
from mixdet.features.sources import read_record_image
from mixdet.ops.resampling import resize_image
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.box_head.views import View
from mixdet.training.executor import ProgressExecutor
from mixdet.training.feature_cache import write_missing_shards
from mixdet.utils import hdf5

_CACHED_IMAGE_COUNT = 100


class ViewCache:
    """Reads the shards in `directory`, so that memory does not grow with the dataset."""

    def __init__(self, directory: Path) -> None:
        self._arrays: dict[str, hdf5.ArrayLocation] = {}
        for path in directory.glob("[0-9]*.h5"):
            with hdf5.open_artifact(path, "views") as file:
                self._arrays |= {
                    name: hdf5.ArrayLocation.from_dataset(path, array)
                    for name, array in file.items()
                }

    def read_pixels(self, view: ImageRecord) -> np.ndarray:
        return self._arrays[f"{view.name} pixels"].map_array()

    def read_tokens(self, view: ImageRecord) -> np.ndarray:
        """Return (rows, columns, width) float16, the precision of the backbone's output."""
        return self._arrays[f"{view.name} tokens"].map_array()


def build_view_cache(
    plan: BoxHeadPlan, directory: Path, executor: ProgressExecutor, *, refit: bool = True
) -> ViewCache:
    """Encode the views of `plan` that `directory` lacks, and return the cache.

    One directory serves one value of `refit`, which `plan.select_views` takes.
    """
    # The tokens of a large dataset would evict those of all others from the user's cache.
    cached = plan.estimate_token_bytes() <= get_user_cache().max_bytes / 2
    backbone = create_backbone_config(get_default_weights(), plan.config.layers)
    tiles, max_area = set(plan.tiles), plan.token_count * (2 * PIXELS_PER_TOKEN * plan.zoom) ** 2

    @lru_cache(_CACHED_IMAGE_COUNT if plan.zoom == 1 else 1)
    def reduce_image(record: ImageRecord) -> np.ndarray:
        """Return the image at twice the views' resolution, if it is much larger than that."""
        image, scale = (
            read_record_image(record),
            math.sqrt(max_area / (record.width * record.height)),
        )
        size = (math.ceil(scale * length) for length in (record.width, record.height))
        return resize_image(image, *size) if scale < 1 / 2 else image

    def write_views(path: Path, shard: Sequence[View]) -> None:
        read_image = lru_cache(1)(read_record_image)  # The tiles of one image are consecutive.
        with hdf5.create_artifact(path, "views") as file:
            for view in executor.track_items(shard):
                if view in tiles:
                    pixels = view.compose_image(read_image)
                else:
                    pixels = _compose_from_reduced(view, reduce_image)
                file[f"{view.name} pixels"] = pixels
                tokens = encode_pixels(backbone, pixels, cached=cached)
                file[f"{view.name} tokens"] = tokens

    write_missing_shards(
        "Encoding images", write_views, plan.select_views(refit=refit), directory, executor
    )
    return ViewCache(directory)


def _compose_from_reduced(
    view: View, reduce_image: Callable[[ImageRecord], np.ndarray]
) -> np.ndarray:
    """Return the pixels of `view` from reduced images, so that a large one is seldom decoded."""
    images, crops = {}, []
    for crop in view.placements:
        images[crop.record] = image = reduce_image(crop.record)
        size = np.array(image.shape[1::-1])
        box = np.rint(crop.source_box * np.tile(size / [crop.record.width, crop.record.height], 2))
        start = np.minimum(box[:2], size - 1)
        crops.append(
            crop._replace(source_box=np.array([*start, *np.maximum(box[2:], start + 1)], int))
        )
    return replace(view, placements=tuple(crops)).compose_image(images.__getitem__)
