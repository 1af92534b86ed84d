"""Figures 1 to 5: the projections, neighbours, bases, components and spectra of MCI."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle
from matplotlib.ticker import MaxNLocator

from mixdet.experiments.figures.objects import (
    ClassObjects,
    RankedCluster,
    create_class_panels,
    create_image_grid,
    show_image,
)
from mixdet.experiments.figures.output import (
    COLOURS,
    GREY,
    MARKERS,
    MEASURE_COLOURS,
    PAGE_WIDTH,
    FigureResult,
    Row,
    apply_style,
)
from mixdet.features.channels import ChannelLayout
from mixdet.modeling.mixture import Mixture
from mixdet.visualization.glyphs import render_filter

_CLUSTER_COLOURS = (*COLOURS[:4], GREY)
_CROP_SIDE = 0.36
_RADII = (1.3, 0.7, 1.7, 0.3)
_AXIS_LIMIT = max(_RADII) + 0.6 * _CROP_SIDE
_PROJECTION_NOTE = (
    "Each dot is an object. The projection has unit length, so dots lie on a circle; "
    "a crop lies at its object's angle, moved inwards or outwards to avoid overlap."
)


class ClassProjection(NamedTuple):
    objects: ClassObjects
    points: np.ndarray
    """(objects, 2)."""
    clusters: list[RankedCluster]


@apply_style
def plot_projections(classes: Sequence[ClassProjection]) -> FigureResult:
    """Return figure 1: each class's objects at their 2-d spectral projection, by cluster."""
    figure, panels = create_class_panels(
        [data.objects.label for data in classes], PAGE_WIDTH / 2, 4.1
    )
    rows = []
    for panel, projection in zip(panels, classes, strict=True):
        rows += _plot_projection(panel.subplots(), projection)
    return FigureResult(figure, rows, [_PROJECTION_NOTE])


def _plot_projection(axes: Axes, projection: ClassProjection) -> list[Row]:
    objects, points, clusters = projection
    centres = _arrange_crops(points, clusters)
    axes.add_patch(Circle((0, 0), 1, fill=False, color="#cccccc", linewidth=0.6, zorder=0))
    rows = []
    for rank, (cluster, colour) in enumerate(zip(clusters, _CLUSTER_COLOURS, strict=False), 1):
        name = f"cluster {rank} ({len(cluster.members)})"
        xs, ys = points[cluster.members].T
        axes.scatter(xs, ys, s=10, color=colour, linewidths=0, label=name)
        for index in cluster.members.tolist():
            if index in centres:
                _draw_crop(axes, objects.crop_object(index), centres[index], colour)
            x, y = points[index].tolist()
            columns = {"cluster": rank, "x": x, "y": y, "pictured": index in centres}
            rows.append(objects.describe_object(index) | columns)
    axes.set(
        xlim=(-_AXIS_LIMIT, _AXIS_LIMIT),
        ylim=(-_AXIS_LIMIT, _AXIS_LIMIT),
        xticks=[-1, 0, 1],
        yticks=[-1, 0, 1],
    )
    axes.set(xlabel="eigenvector 1", ylabel="eigenvector 2", aspect=1)
    axes.legend(
        loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, handletextpad=0, columnspacing=0.4
    )
    return rows


def _arrange_crops(points: np.ndarray, clusters: Sequence[RankedCluster]) -> dict[int, np.ndarray]:
    """Return non-overlapping crop centres by object index, taking the clusters round-robin."""
    rounds = zip_longest(*(cluster.members.tolist() for cluster in clusters))
    centres: dict[int, np.ndarray] = {}
    for index in (index for indices in rounds for index in indices if index is not None):
        occupied = np.reshape(list(centres.values()), (-1, 2))
        for centre in np.outer(_RADII, points[index]):
            if (np.abs(occupied - centre).max(axis=1) > 1.08 * _CROP_SIDE).all():
                centres[index] = centre
                break
    return centres


def _draw_crop(axes: Axes, crop: np.ndarray, centre: np.ndarray, colour: str) -> None:
    height, width = _CROP_SIDE * np.array(crop.shape[:2]) / max(crop.shape[:2])
    left, bottom = centre[0] - width / 2, centre[1] - height / 2
    axes.imshow(crop, extent=(left, left + width, bottom, bottom + height))
    axes.add_patch(Rectangle((left, bottom), width, height, fill=False, color=colour, lw=1.4))


_NEIGHBOUR_COUNT = 5
_QUERY_NEIGHBOURS = 10
_NEIGHBOUR_HEADINGS = ("query", "1st", "2nd", "3rd", "4th", "5th")
_NEIGHBOURS_NOTE = (
    "Beneath each neighbour is its similarity to the query. Each measure has its own scale."
)


class ClassNeighbours(NamedTuple):
    objects: ClassObjects
    query: int
    nearest: dict[str, dict[int, float]]
    """For each measure, the nearest objects in order, with their similarity."""


def find_neighbours(objects: ClassObjects, affinities: Mapping[str, np.ndarray]) -> ClassNeighbours:
    """Return the neighbours of the object that is most similar to its 10 nearest under mmi."""
    mmi = affinities["mmi"].copy()
    np.fill_diagonal(mmi, 0)
    query = int(np.sort(mmi, axis=1)[:, -_QUERY_NEIGHBOURS:].sum(axis=1).argmax())
    nearest = {}
    for measure, matrix in affinities.items():
        order = np.argsort(-matrix[query], kind="stable")
        others = order[order != query][:_NEIGHBOUR_COUNT].tolist()
        nearest[measure] = {other: float(matrix[query, other]) for other in others}
    return ClassNeighbours(objects, query, nearest)


@apply_style
def plot_neighbours(classes: Sequence[ClassNeighbours]) -> FigureResult:
    """Return figure 2: one object's nearest neighbours under each measure."""
    figure, panels = create_class_panels(
        [data.objects.label for data in classes], 0.6 * PAGE_WIDTH, 3.6
    )
    rows = []
    for panel, (objects, query, nearest) in zip(panels, classes, strict=True):
        grid = create_image_grid(panel, len(nearest), 1 + _NEIGHBOUR_COUNT)
        for axes, heading in zip(grid[0], _NEIGHBOUR_HEADINGS, strict=True):
            axes.set_title(heading)
        for axes_row, (measure, similarities) in zip(grid, nearest.items(), strict=True):
            axes_row[0].set_ylabel(measure)
            show_image(axes_row[0], objects.crop_object(query))
            rows.append(objects.describe_object(query) | {"measure": measure, "rank": 0})
            for rank, (index, similarity) in enumerate(similarities.items(), 1):
                show_image(axes_row[rank], objects.crop_object(index), f"{similarity:.3f}")
                columns = {"measure": measure, "rank": rank, "similarity": similarity}
                rows.append(objects.describe_object(index) | columns)
    return FigureResult(figure, rows, [_NEIGHBOURS_NOTE])


_BASIS_NAMES = {"hog": "HOG", "svm": "exemplar\nSVM", "lda": "exemplar\nLDA"}
_BASES_NOTE = (
    "Beneath each basis is its response to x: a product for HOG, and the calibrated score for "
    "the exemplar. Filters show their positive weights."
)


class BasisResponses(NamedTuple):
    """The filters of one kind for a batch of n exemplars."""

    kind: str
    filters: list[np.ndarray]
    responses: np.ndarray
    """(n, objects)."""


class ClassBases(NamedTuple):
    objects: ClassObjects
    exemplars: np.ndarray
    """(n,) the exemplars' object indices."""
    plain: BasisResponses
    selective: BasisResponses


def choose_bases(responses: np.ndarray) -> list[int]:
    """Return the query x and five bases, from the exemplars' (n, n) `responses` to one another.

    x has the highest two responses. The bases are those two, and three more evenly spaced in rank.
    """
    others = responses.copy()
    np.fill_diagonal(others, -1)
    x = int(np.sort(others, axis=0)[-2:].sum(axis=0).argmax())
    ranked = np.argsort(-others[:, x], kind="stable")[:-1]
    ranks = {0, *np.linspace(1, len(ranked) - 1, 4).round().astype(int).tolist()}
    return [x, *(int(basis) for rank, basis in enumerate(ranked) if rank in ranks)]


@apply_style
def plot_bases(classes: Sequence[ClassBases]) -> FigureResult:
    """Return figure 3: one object against bases without and with feature selection."""
    figure, panels = create_class_panels(
        [data.objects.label for data in classes], PAGE_WIDTH, 3.8, max_columns=1
    )
    rows = []
    for panel, (objects, exemplars, *kinds) in zip(panels, classes, strict=True):
        shown = choose_bases(kinds[-1].responses[:, exemplars])
        x = exemplars[shown[0]]
        crops, *axes_rows = create_image_grid(panel, 1 + len(kinds), len(shown))
        crops[0].set_ylabel("object")
        for column, basis in enumerate(shown):
            show_image(crops[column], objects.crop_object(exemplars[basis]))
            crops[column].set_title(f"basis {column + 1}" if column else "x, and basis 1")
            row = objects.describe_object(exemplars[basis]) | {"basis": column + 1}
            for axes_row, bases in zip(axes_rows, kinds, strict=True):
                response = float(bases.responses[basis, x])
                axes_row[0].set_ylabel(_BASIS_NAMES[bases.kind])
                show_image(axes_row[column], render_filter(bases.filters[basis]), f"{response:.3f}")
                row[f"{bases.kind}_response"] = response
            rows.append(row)
    return FigureResult(figure, rows, [_BASES_NOTE])


_CLUSTER_COUNT = 4
_MEMBER_COUNT = 5
_COMPONENTS_NOTE = (
    "Beneath each member is its mean similarity (mmi) to the rest of its cluster. "
    "Filters show their positive weights, and are also used as their mirror images."
)


class ClassComponents(NamedTuple):
    objects: ClassObjects
    clusters: list[RankedCluster]
    mixture: Mixture
    channels: ChannelLayout


@apply_style
def plot_components(classes: Sequence[ClassComponents]) -> FigureResult:
    """Return figure 4: the most typical members of the tightest clusters, and their filters."""
    figure, panels = create_class_panels(
        [data.objects.label for data in classes], 0.6 * PAGE_WIDTH, 3.6
    )
    rows = []
    for panel, (objects, clusters, mixture, channels) in zip(panels, classes, strict=True):
        filters = dict(zip(mixture.training["clusters"], mixture.filters, strict=True))
        grid = create_image_grid(panel, _CLUSTER_COUNT, _MEMBER_COUNT + 1)
        grid[0, _MEMBER_COUNT // 2].set_title("members")
        grid[0, -1].set_title("filter")
        for rank, (axes_row, cluster) in enumerate(zip(grid, clusters, strict=False), 1):
            axes_row[0].set_ylabel(f"cluster {rank}\n{len(cluster.members)} objects", size=7)
            typical = zip(axes_row[:-1], cluster.members, cluster.similarities, strict=False)
            for axes, index, similarity in typical:
                show_image(axes, objects.crop_object(index), f"{similarity:.3f}")
                columns = {"cluster": rank, "size": len(cluster.members), "similarity": similarity}
                rows.append(objects.describe_object(index) | columns)
            if cluster.cluster_id in filters:
                show_image(axes_row[-1], render_filter(filters[cluster.cluster_id], channels))
            else:
                axes_row[-1].text(0, 0, "dropped in\ntraining", ha="center", va="center", size=6.5)
    return FigureResult(figure, rows, [_COMPONENTS_NOTE])


@apply_style
def plot_spectra(
    spectra: Mapping[str, Sequence[np.ndarray]], labels: Sequence[str]
) -> FigureResult:
    """Return figure 5: the Laplacian's eigenvalues in `spectra`, averaged over the classes."""
    count = min(len(values) for classes in spectra.values() for values in classes)
    figure = Figure(figsize=(PAGE_WIDTH, 2.7), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    rows = []
    for (measure, classes), marker in zip(spectra.items(), MARKERS, strict=False):
        means = np.mean([values[:count] for values in classes], axis=0)
        differences = np.diff(means)
        style = {"color": MEASURE_COLOURS[measure], "marker": marker, "ms": 2.5, "label": measure}
        left.plot(means, **style)
        right.plot(np.arange(1, count), differences, **style)
        rows += [
            {"measure": measure, "index": index, "eigenvalue": mean, "difference": difference}
            for index, (mean, difference) in enumerate(
                zip(means, [None, *differences], strict=True)
            )
        ]
    for axes, name in (
        (left, "mean eigenvalue"),
        (right, "difference from the previous eigenvalue"),
    ):
        axes.set(xlabel="index of the eigenvalue", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid()
    left.legend(loc="lower right")
    return FigureResult(figure, rows, [f"Mean over: {', '.join(labels)}."])
