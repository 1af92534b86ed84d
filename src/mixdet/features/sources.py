"""Sources of pyramids and encoded images for training: HDF5 shards, or on-demand computation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.errors import InputError
from mixdet.features.backbone_channels import encode_image
from mixdet.features.channels import EncodedImage
from mixdet.features.composite import CompositeRecord
from mixdet.features.hog import FineHogChannels
from mixdet.features.pyramid import (
    Pyramid,
    build_pyramid,
    compute_level_sizes,
    count_cells,
    create_pyramid_view,
)
from mixdet.features.settings import FeatureSettings
from mixdet.io.images import read_image
from mixdet.utils import hdf5

ImageEncoder = Callable[[ImageRecord], EncodedImage]


class PyramidSource(Protocol):
    """Supplies the pyramid and the encoded image of any record."""

    @property
    def settings(self) -> FeatureSettings: ...

    def __call__(self, record: ImageRecord, *, level_stride: int = 1) -> Pyramid:
        """Return the pyramid of `record`, keeping one level in `level_stride`."""

    def get_encoded_image(self, record: ImageRecord) -> EncodedImage: ...


def read_record_image(record: ImageRecord) -> np.ndarray:
    """Return the RGB image of `record`, in the orientation of its annotations."""
    if isinstance(record, CompositeRecord):
        return record.compose_image(read_record_image)
    image = read_image(record.path, apply_exif=record.exif_applied)
    if image.shape[:2] != (record.height, record.width):
        raise InputError(f"{record.path}: changed during the run; start the run again")
    return image


def write_encoded_images(path: Path, pairs: Iterable[tuple[ImageRecord, EncodedImage]]) -> None:
    """Write the tokens of each (record, encoded image) pair, and the pixels of composites."""
    with hdf5.create_artifact(path, "sights") as file:
        names = []
        for index, (record, encoded) in enumerate(pairs):
            names.append(record.name)
            if isinstance(record, CompositeRecord) and not record.is_identity:
                file[f"images/{index}"] = encoded.image
            if encoded.tokens is not None:
                # Lossless: the backbone's output is float16.
                file[f"tokens/{index}"] = encoded.tokens.astype(np.float16)
        hdf5.write_group(file, {"names": names})


class StoredEncodedImages:
    """Reads encoded images from the shards that `write_encoded_images` wrote."""

    def __init__(self, shards: Iterable[Path]) -> None:
        self._arrays: dict[str, dict[str, hdf5.ArrayLocation]] = {}
        for path in shards:
            with hdf5.open_artifact(path, "sights") as file:
                for i, name in enumerate(file["names"].asstr()[()]):
                    self._arrays[name] = {
                        key: hdf5.ArrayLocation.from_dataset(path, file[f"{key}/{i}"])
                        for key in ("images", "tokens")
                        if f"{key}/{i}" in file
                    }

    def __call__(self, record: ImageRecord) -> EncodedImage:
        image, tokens = self.read_pixels(record), self._arrays[record.name].get("tokens")
        return EncodedImage(image, tokens.map_array().astype(np.float32) if tokens else None)

    def read_pixels(self, record: ImageRecord) -> np.ndarray:
        image = self._arrays[record.name].get("images")
        return image.map_array() if image else read_record_image(record)


@dataclass(frozen=True)
class ComputedPyramids:
    """Pyramids computed on demand."""

    settings: FeatureSettings
    encoder: ImageEncoder | None = None

    def __call__(self, record: ImageRecord, *, level_stride: int = 1) -> Pyramid:
        levels_per_octave = self.settings.levels_per_octave // level_stride
        settings = replace(self.settings, levels_per_octave=levels_per_octave)
        return build_pyramid(self.get_encoded_image(record), settings)

    def get_encoded_image(self, record: ImageRecord) -> EncodedImage:
        if self.encoder:
            return self.encoder(record)
        return encode_image(read_record_image(record), self.settings, cached=True)


def write_shard(
    path: Path,
    records: Sequence[ImageRecord],
    settings: FeatureSettings,
    encoder: ImageEncoder | None = None,
    scales: Mapping[str, float] | None = None,
) -> None:
    """Write the uint8 pyramids of `records`. `scales` overrides `settings.scale` by name."""
    per_image = [replace(settings, scale=scales[r.name]) if scales else settings for r in records]
    jobs = list(zip(records, per_image, strict=True))
    counts = [count_cells(compute_level_sizes(r.width, r.height, s)) for r, s in jobs]
    bounds, channel_count = np.cumsum([0, *counts]), settings.channels.channel_count
    with hdf5.create_artifact(path, "features") as file:
        settings.write_to_hdf5(file)
        names, used_scales = [r.name for r in records], [s.scale for s in per_image]
        hdf5.write_group(file, {"names": names, "scales": used_scales, "bounds": bounds})
        cells = file.create_dataset("cells", (bounds[-1], channel_count), np.uint8)
        for (record, image_settings), (start, end) in zip(jobs, pairwise(bounds), strict=True):
            cells[start:end] = ComputedPyramids(image_settings, encoder)(record).cells


class StoredPyramids:
    """Reads one pyramid at a time from shards, so memory does not grow with the dataset."""

    def __init__(self, shards: Iterable[Path], encoder: ImageEncoder | None = None) -> None:
        self.encoder = encoder
        self._arrays: dict[str, tuple[hdf5.ArrayLocation, float]] = {}
        for path in shards:
            with hdf5.open_artifact(path, "features") as file:
                self.settings = FeatureSettings.read_from_hdf5(file)
                cells, bounds = (
                    hdf5.ArrayLocation.from_dataset(path, file["cells"]),
                    file["bounds"][()].tolist(),
                )
                columns = file["names"].asstr()[()], file["scales"][()].tolist(), pairwise(bounds)
                for name, scale, rows in zip(*columns, strict=True):
                    self._arrays[name] = cells.slice_rows(*rows), scale

    def __call__(self, record: ImageRecord, *, level_stride: int = 1) -> Pyramid:
        array, scale = self._arrays[record.name]
        settings = replace(self.settings, scale=scale)
        sizes = compute_level_sizes(record.width, record.height, settings)
        if array.shape[0] != count_cells(sizes):
            raise InputError(f"{array.path}: does not match {record.path}; delete it and run again")
        pyramid = create_pyramid_view(array.map_array(), record.width, record.height, settings)
        return pyramid.select_levels(slice(0, None, level_stride))

    def get_encoded_image(self, record: ImageRecord) -> EncodedImage:
        return ComputedPyramids(self.settings, self.encoder).get_encoded_image(record)


def open_pyramids(
    shards: Iterable[Path], token_shards: Sequence[Path] = (), *, two_scales: bool
) -> PyramidSource:
    """Return the pyramids in `shards`, or computed ones if they lack channels for `two_scales`."""
    stored = StoredPyramids(shards, StoredEncodedImages(token_shards) if token_shards else None)
    if two_scales and not stored.settings.channels.find_extractor(FineHogChannels):
        return ComputedPyramids(stored.settings.with_fine_hog(), stored.encoder)
    return stored


def open_model_pyramids(features: FeatureSettings, shards: Iterable[Path]) -> PyramidSource:
    """Return the pyramid source for a model with the settings `features`."""
    return open_pyramids(shards, two_scales=bool(features.channels.find_extractor(FineHogChannels)))
