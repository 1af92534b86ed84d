"""Containers for the detections of one image file and of many images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from mixdet.detections import Detections
from mixdet.ops.columns import ColumnTable


@dataclass(frozen=True, eq=False)
class ImageResult:
    """The detections in one image file, or in one of its frames."""

    image: str
    """The path as the user gave it."""
    width: int
    height: int
    detections: Detections
    frame: int | None = None
    """The 0-based index in a video or a multi-page file."""

    def iterate_rows(self) -> Iterator[tuple[str, float, list[float], int | None]]:
        """Return each detection's label, score, box and any track id, at the files' precision."""
        scores = self.detections.scores.astype(float).round(6).tolist()
        boxes = self.detections.boxes.astype(float).round(2).tolist()
        ids = self.detections.track_ids
        track_ids = (
            [None] * len(scores) if ids is None else [i if i >= 0 else None for i in ids.tolist()]
        )
        return zip(self.detections.labels, scores, boxes, track_ids, strict=True)


def format_frame_name(image: str, frame: int) -> str:
    """Return `image` for frame 0, which is the frame that labels describe; else a new name."""
    return f"{image} (frame {frame})" if frame else image


@dataclass(frozen=True, eq=False)
class DetectionTable(ColumnTable):
    """n detections, one per row. Score ties are ranked in row order."""

    images: np.ndarray
    """(n,) str: the name of each row's image record."""
    labels: np.ndarray
    """(n,) str."""
    scores: np.ndarray
    boxes: np.ndarray
    """(n, 4) 0-based continuous corners."""

    @classmethod
    def from_columns(
        cls, images: ArrayLike, labels: ArrayLike, scores: ArrayLike, boxes: ArrayLike
    ) -> Self:
        """Return a table from lists or arrays, which may be empty."""
        return cls(
            images=np.asarray(images, dtype=object),
            labels=np.asarray(labels, dtype=object),
            scores=np.asarray(scores, dtype=float),
            boxes=np.asarray(boxes, dtype=float).reshape(-1, 4),
        )

    @classmethod
    def from_detections(cls, results: Iterable[tuple[str, Detections]]) -> Self:
        """Return the table of `results`, which are pairs of an image name and its detections."""
        tables = [
            cls.from_columns([name] * len(d), d.labels, d.scores, d.boxes) for name, d in results
        ]
        return cls.concatenate(tables)

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Return the rows of `tables`, which may be empty, in order."""
        return cls.concatenate_rows(tables or [cls.from_columns([], [], [], [])])
