"""The detections in one image."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from mixdet.errors import InputError

if TYPE_CHECKING:
    from PIL import Image

    from mixdet.io.images import ImageLike

NO_PARTS = np.zeros((0, 4))
CORNERS = ("xmin", "ymin", "xmax", "ymax")
NO_TRACK_ID = -1

_NOTEBOOK_SIZE = (900, 900)


class Detection(NamedTuple):
    """One detected object."""

    label: str
    score: float
    box: np.ndarray
    """(4,) xmin, ymin, xmax, ymax."""


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The objects detected in one image, by decreasing score."""

    boxes: np.ndarray
    """(n, 4) xmin, ymin, xmax, ymax in pixels: 0-based continuous corners."""
    scores: np.ndarray
    """(n,) confidences from 0 to 1. An uncalibrated model gives SVM scores instead."""
    labels: list[str]
    """The class name of each box."""
    parts: Sequence[np.ndarray] = ()
    """The (parts, 4) boxes of each object's parts: empty without a part rescorer."""
    classes: Sequence[str] = ()
    """The detector's `class_names`. A class's index here is its id, and selects its colour."""
    image: ImageLike | None = None
    """What `plot` draws on: the path of the input file, or else a copy of its pixels."""
    track_ids: np.ndarray | None = None
    """(n,) ids from 1, or `NO_TRACK_ID` until a track is confirmed. None without tracking."""
    frame_index: int | None = None
    """The source's frame number, in the results of `detect_many(read_frames(...))`."""

    @staticmethod
    def merge_ranked(groups: Sequence[Detections]) -> Detections:
        """Return the detections of all `groups`, sorted by decreasing score."""
        merged = Detections(
            np.concatenate([np.zeros((0, 4)), *(group.boxes for group in groups)]),
            np.concatenate([np.zeros(0), *(group.scores for group in groups)]),
            [label for group in groups for label in group.labels],
            [boxes for group in groups for boxes in group.parts],
        )
        return merged[np.argsort(-merged.scores, kind="stable")]

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Detection]:
        return map(Detection, self.labels, self.scores.tolist(), self.boxes, strict=True)

    @overload
    def __getitem__(self, index: int | np.integer) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | str | list[int] | np.ndarray) -> Detections: ...
    def __getitem__(self, index: Any) -> Detection | Detections:
        """Return one detection by index, or those of a slice, mask, index list or class name."""
        if isinstance(index, bool):  # The result of `detections.labels == "cat"`.
            raise InputError('index must not be a bool; select a class with detections["name"]')
        if isinstance(index, int | np.integer):
            return Detection(self.labels[index], float(self.scores[index]), self.boxes[index])
        if isinstance(index, str):
            check_classes([index], self.classes or [index])
            index = [label == index for label in self.labels]
        rows = np.arange(len(self))[index]
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=[self.labels[i] for i in rows.tolist()],
            parts=[self.parts[i] for i in rows.tolist()] if len(self.parts) else (),
            track_ids=None if self.track_ids is None else self.track_ids[rows],
        )

    def __repr__(self) -> str:
        counts = [f"{count} {label}" for label, count in Counter(self.labels).most_common()]
        return f"<Detections: {', '.join(counts) or 'none'}>"

    @property
    def class_ids(self) -> np.ndarray:
        """(n,) the index of each label in `classes`."""
        ids_by_label = {
            label: i for i, label in enumerate(self.classes or sorted(set(self.labels)))
        }
        return np.array([ids_by_label[label] for label in self.labels], dtype=int)

    def records(self) -> list[dict[str, Any]]:
        """Return a plain dict per detection, for `pandas.DataFrame` or `json.dumps`."""
        records = [
            {"label": label, "score": score, **dict(zip(CORNERS, box.tolist(), strict=True))}
            for label, score, box in self
        ]
        if self.track_ids is not None:
            for record, track_id in zip(records, self.track_ids.tolist(), strict=True):
                record["track_id"] = None if track_id == NO_TRACK_ID else track_id
        return records

    def supervision_fields(self) -> dict[str, Any]:
        """Return the keyword arguments of `supervision.Detections`."""
        return {
            "xyxy": self.boxes.astype(float),
            "confidence": self.scores.astype(float),
            "class_id": self.class_ids,
            "data": {"class_name": np.array(self.labels, dtype=str)},
        } | ({} if self.track_ids is None else {"tracker_id": self.track_ids.copy()})

    def plot(self, image: ImageLike | None = None) -> Image.Image:
        """Return a copy of `image`, by default the input image, with the boxes drawn on it."""
        # Imported on use, since inference needs this module but no drawing.
        from mixdet.io.images import convert_image
        from mixdet.visualization.drawing import draw_detections

        source = self.image if image is None else image
        if source is None:
            raise InputError("these detections have no image: pass it to plot()")
        return draw_detections(convert_image(source), self)

    def _repr_png_(self) -> bytes | None:
        """Return the PNG that a notebook displays."""
        if self.image is None:
            return None
        drawing, buffer = self.plot(), io.BytesIO()
        drawing.thumbnail(_NOTEBOOK_SIZE)
        drawing.save(buffer, "png")
        return buffer.getvalue()


def check_classes(names: Sequence[str], known_names: Sequence[str]) -> None:
    """Raise `InputError` if any of `names` is not in `known_names`."""
    if unknown := [name for name in names if name not in known_names]:
        allowed = ", ".join(known_names)
        raise InputError(f"the model has no class {unknown[0]!r}; it finds {allowed}")
