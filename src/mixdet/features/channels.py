"""The channel extractor interface, its input, and the layout of a cell's 8-bit channels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from mixdet.native.simd import LANES
from mixdet.ops.resampling import resample_grid, resize_image

CELL_SIZE = 8
"""The side of a cell, in pixels."""

FEATURE_SCALE = 255
"""A cell stores each feature multiplied by this factor, as uint8."""


class PyramidLevel(NamedTuple):
    """The input and output arrays of one pyramid level during feature extraction."""

    planes: np.ndarray
    """(3, height, width) float32: the image, resized for this level."""
    cells: np.ndarray
    """(rows, columns, channels): the output of all extractors."""
    finer_cells: np.ndarray | None = None
    """The cells of the level one octave finer, if there is one."""

    @property
    def quantization(self) -> tuple[float, float]:
        """The gain and offset (for rounding) that convert a feature to a stored value."""
        return float(FEATURE_SCALE), 0.5 if self.cells.dtype == np.uint8 else 0.0


FillFunction = Callable[[PyramidLevel, slice], None]
"""Writes one extractor's channels, given as a slice, into a level's cells."""


class ChannelExtractor(ABC):
    """Computes a group of channels. A subclass is a frozen dataclass of scalars, strings and
    arrays, which the model file stores under `name`."""

    registry: ClassVar[dict[str, type[ChannelExtractor]]] = {}
    name: ClassVar[str]
    channel_count: int
    zero_point: ClassVar[int] = 0
    """The uint8 value that represents 0."""

    def __init_subclass__(cls) -> None:
        ChannelExtractor.registry[cls.name] = cls

    @property
    def padding_value(self) -> np.ndarray:
        """(channels,) the values of a cell outside the image."""
        return np.full(self.channel_count, self.zero_point)

    @property
    def flip_permutation(self) -> np.ndarray:
        """(channels,) the source channel of each channel of a horizontally flipped cell."""
        return np.arange(self.channel_count)

    @abstractmethod
    def prepare_image(self, encoded: EncodedImage, height: int, width: int) -> FillFunction:
        """Return the fill function for an image whose first level is `height` x `width` pixels."""


@dataclass(frozen=True)
class ChannelLayout:
    """The extractors of a cell's channels, in order. HOG is always the first."""

    extractors: tuple[ChannelExtractor, ...]

    def __post_init__(self) -> None:
        if (count := self.channel_count) % LANES:
            raise ValueError(f"channel_count must be a multiple of {LANES}, got {count}")

    @cached_property
    def channel_count(self) -> int:
        return sum(extractor.channel_count for extractor in self.extractors)

    @cached_property
    def channel_slices(self) -> list[slice]:
        """The slice of a cell's channels that each extractor fills."""
        bounds = accumulate((extractor.channel_count for extractor in self.extractors), initial=0)
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    @cached_property
    def zero_point(self) -> np.ndarray:
        values = [np.full(x.channel_count, x.zero_point, np.uint8) for x in self.extractors]
        return np.concatenate(values)

    @cached_property
    def padding_value(self) -> np.ndarray:
        return np.concatenate([x.padding_value for x in self.extractors]).astype(np.uint8)

    @cached_property
    def appearance_mask(self) -> np.ndarray:
        """(channels,) bool: False for channels that only indicate padding."""
        return self.padding_value == self.zero_point

    @cached_property
    def flip_permutation(self) -> np.ndarray:
        pairs = zip(self.extractors, self.channel_slices, strict=True)
        return np.concatenate([span.start + x.flip_permutation for x, span in pairs])

    def find_extractor[T: ChannelExtractor](self, cls: type[T]) -> T | None:
        return next((x for x in self.extractors if isinstance(x, cls)), None)

    def flip_features(self, templates: np.ndarray) -> np.ndarray:
        """Return features or filters, (..., rows, columns, channels), flipped horizontally."""
        if (count := templates.shape[-1]) != self.channel_count:
            raise ValueError(f"templates must have {self.channel_count} channels, got {count}")
        return np.ascontiguousarray(templates[..., ::-1, self.flip_permutation])

    def interleave_flips(self, templates: Sequence[np.ndarray], sides: int) -> list[np.ndarray]:
        """Return `templates`, each followed by its horizontal flip if `sides` is 2."""
        return [side for x in templates for side in (x, self.flip_features(x))[:sides]]


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """An image and, if the model has a backbone, its patch tokens."""

    image: np.ndarray
    """(height, width, 3) uint8 RGB."""
    tokens: np.ndarray | None = None
    """(rows, columns, features) float32, covering the whole image."""
    token_scale: tuple[float, float] = (1, 1)
    """The factors (x, y) by which `tokens` was resampled from the backbone's output."""

    def crop_region(self, region: np.ndarray, rows: int, columns: int, side: int) -> EncodedImage:
        """Return the integer box `region` resized to `rows` x `columns` cells of `side` pixels."""
        left, top, right, bottom = region.tolist()
        ys = np.clip(np.arange(top, max(bottom, top + 1)), 0, self.image.shape[0] - 1)
        xs = np.clip(np.arange(left, max(right, left + 1)), 0, self.image.shape[1] - 1)
        image = resize_image(self.image[ys][:, xs], side * columns, side * rows)
        if self.tokens is None:
            return EncodedImage(image)
        box = region / np.tile(self.image.shape[1::-1], 2)
        x, y = (columns, rows) / (box[2:] - box[:2] + 1e-6) / self.tokens.shape[1::-1]
        return EncodedImage(image, resample_grid(self.tokens, box, rows, columns), (x, y))
