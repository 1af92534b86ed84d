"""A class's training objects and their clusters, and the image grids that show them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from PIL import Image

from mixdet.data.records import ImageRecord
from mixdet.experiments.figures.output import Row
from mixdet.features.sources import read_record_image

_MAX_CROP_SIDE = 200


class ClassObjects:
    """The positives of a class, indexed as in every stage."""

    def __init__(self, records: Sequence[ImageRecord], label: str) -> None:
        self.label = label
        self._objects = [(record, box) for record in records for box in record.get_positives(label)]

    def crop_object(self, index: int) -> np.ndarray:
        record, box = self._objects[index]
        left, top = np.floor(box[:2]).astype(int)
        right, bottom = np.ceil(box[2:]).astype(int)
        image = Image.fromarray(read_record_image(record)[top:bottom, left:right])
        image.thumbnail((_MAX_CROP_SIDE, _MAX_CROP_SIDE))
        return np.asarray(image)

    def describe_object(self, index: int) -> Row:
        """Return the CSV columns that locate object `index`."""
        record, box = self._objects[index]
        corners = zip(("xmin", "ymin", "xmax", "ymax"), box.round(2).tolist(), strict=True)
        return {"class": self.label, "object": index, "image": record.name, **dict(corners)}


def create_class_panels(
    labels: Sequence[str], width: float, height: float, *, max_columns: int = 2
) -> tuple[Figure, list[SubFigure]]:
    """Return a figure, and its titled panel of `width` x `height` inches for each label."""
    rows, columns = -(-len(labels) // max_columns), min(len(labels), max_columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    panels = list(figure.subfigures(rows, columns, squeeze=False, wspace=0.04).flat)[: len(labels)]
    for panel, label in zip(panels, labels, strict=True):
        panel.suptitle(label, weight="bold")
    return figure, panels


def create_image_grid(panel: SubFigure, rows: int, columns: int) -> np.ndarray:
    """Return (rows, columns) square axes without ticks or frame, for `show_image`."""
    grid = panel.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], xlim=(-1, 1), ylim=(-1, 1), frame_on=False, aspect=1)
    return grid


def show_image(axes: Axes, image: np.ndarray, caption: str = "") -> None:
    """Draw an RGB or grey `image` in square `axes`, above `caption`."""
    height, width = np.array(image.shape[:2]) / max(image.shape[:2])
    axes.imshow(image, cmap="gray", vmin=0, vmax=255, extent=(-width, width, -height, height))
    axes.set_xlabel(caption, size=6.5, labelpad=1)


@dataclass(frozen=True, eq=False)
class RankedCluster:
    cluster_id: int
    members: np.ndarray
    """Object indices, by descending similarity."""
    similarities: np.ndarray
    """Each member's mean similarity to the others; 0 in a cluster of one."""

    @property
    def mean_similarity(self) -> float:
        return float(self.similarities.mean())


def rank_clusters(affinities: np.ndarray, clusters: np.ndarray) -> list[RankedCluster]:
    """Return the clusters by descending mean similarity of their members (section 2.3)."""
    ranked = []
    for cluster_id in np.unique(clusters).tolist():
        members = np.flatnonzero(clusters == cluster_id)
        within = affinities[np.ix_(members, members)].astype(float)
        similarities = (within.sum(axis=1) - within.diagonal()) / max(len(members) - 1, 1)
        order = np.argsort(-similarities, kind="stable")
        ranked.append(RankedCluster(cluster_id, members[order], similarities[order]))
    return sorted(ranked, key=lambda cluster: -cluster.mean_similarity)
