"""The classes and grid points that each figure target shows. The Snakefile imports this module."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from mixdet.errors import InputError
from mixdet.experiments.figures import grid_selection
from mixdet.experiments.grid import GridPoint, expand_grid, slugify_label
from mixdet.experiments.plan import JobContext

PAPER_FIGURES = [*(f"figure{index}" for index in range(1, 8)), "table1"]
SHOWN_CLUSTERING = {"measure": "mmi", "components": 5}
"""That of figures 1 and 4, as in the paper."""


def get_shown_classes(job: JobContext) -> list[str]:
    """Return the classes of figures 1 to 4."""
    requested = job.plan.config["figures"].get("classes")
    return job.plan.select_classes(requested) if requested else job.plan.select_classes()[:2]


def get_spectrum_classes(job: JobContext) -> list[str]:
    """Return the classes of figure 5."""
    return job.plan.select_classes(job.plan.config["figures"].get("spectrum_classes"))


def _select_figure4_points(job: JobContext) -> list[GridPoint]:
    """Return a point for each shown class: the grid's if it has one, to reuse its model."""
    config, classes = job.plan.config, {"classes": job.plan.select_classes()}
    grid = expand_grid([classes | block for block in config["grid"]], config)
    reusable = [point for point in grid if point.seed == job.seed and not point.parts]
    block = {
        "classes": get_shown_classes(job),
        "measures": [SHOWN_CLUSTERING["measure"]],
        "components": [SHOWN_CLUSTERING["components"]],
        "variants": ["latent"],
    }
    return [
        next((point for point in reusable if point[:4] == default[:4]), default)
        for default in expand_grid([block], config)
    ]


def _select_class_points(job: JobContext) -> list[GridPoint]:
    if points := [point for point in job.plan.scored_points if point.label == job.class_name]:
        return points
    raise InputError(f"class {job.class_name!r} has no point in `grid`, or no evaluation objects")


def _select_part_model_points(job: JobContext) -> list[GridPoint]:
    """Return each class's first point with parts: from the grid, or else from an experiment."""
    grids = [job.plan.config["grid"], *job.plan.config["experiments"].values()]
    by_label: dict[str, GridPoint] = {}
    for point in job.plan.expand_blocks(block for grid in grids for block in grid):
        if point.parts:
            by_label.setdefault(point.label, point)
    if not by_label:
        raise InputError("part_models needs a grid point with parts: add `parts: [6]` to a block")
    return list(by_label.values())


def _select_mixture_points(
    select: Callable[[Sequence[GridPoint]], list[GridPoint]], job: JobContext
) -> list[GridPoint]:
    return select([point for point in job.plan.scored_points if not point.parts])


POINTS: dict[str, Callable[[JobContext], list[GridPoint]]] = {
    "tabulate": lambda job: job.plan.get_points("grid"),
    "validation": lambda job: job.plan.get_points("validation"),
    "precision_recall": _select_class_points,
    "figure4": _select_figure4_points,
    "figure6": partial(_select_mixture_points, grid_selection.select_figure6_points),
    "figure7": partial(_select_mixture_points, grid_selection.select_figure7_points),
    "table1": partial(_select_mixture_points, grid_selection.select_table1_points),
    "claims": partial(_select_mixture_points, grid_selection.select_claims_points),
    "experiment": lambda job: job.plan.expand_blocks(
        job.plan.config["experiments"][job.experiment]
    ),
    "part_models": _select_part_model_points,
}
"""By rule."""


def get_point_paths(rule: str, name: str, job: JobContext) -> list[str]:
    """Return the file `name` of each point of `rule`. Only points with parts classify windows."""
    points = [point for point in POINTS[rule](job) if point.parts or name != "classified.h5"]
    return [job.get_point_path(point, name) for point in points]


def get_class_paths(
    get_classes: Callable[[JobContext], list[str]], pattern: str, job: JobContext
) -> list[str]:
    """Return `pattern` for each class, with the other wildcards of `job`."""
    return [job.format_path(pattern, label=slugify_label(label)) for label in get_classes(job)]


def get_default_figures(job: JobContext) -> list[Path]:
    """Return the precision-recall plots, which the default target draws."""
    labels = dict.fromkeys(point.label for point in job.plan.scored_points)
    directory = job.plan.results / "figures" / "precision_recall"
    return [directory / f"{slugify_label(label)}.png" for label in labels]


def find_report_figures(job: JobContext) -> list[Path]:
    """Return a file of each existing figure whose points are still configured, else the default."""
    names = [f"experiments/{name}" for name in job.plan.config["experiments"]]
    for name in [*PAPER_FIGURES, "claims", "part_models"]:
        with suppress(InputError):
            if name not in POINTS or POINTS[name](job):
                names.append(name)
    defaults = get_default_figures(job)
    paths = [*defaults, *(job.plan.results / "figures" / f"{name}.csv" for name in names)]
    return [path for path in paths if path.exists()] or defaults
