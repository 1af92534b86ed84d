"""Figures of AP: figures 6 and 7, precision-recall curves and second-stage experiments."""

from collections.abc import Mapping, Sequence
from itertools import cycle, product
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from mixdet.evaluate.ap import MatchStatus, PrecisionRecallCurve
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
from mixdet.experiments.figures.settings import (
    ORACLE_NOTE,
    BySetting,
    Series,
    find_oracles,
    format_point_names,
    get_all_classes,
    group_by_series,
)
from mixdet.experiments.grid import GridPoint

_PLAIN_VARIANTS = ("fixed", "latent")
_VARIANT_MARKERS = {"": "o", "fine": "s", "noflip": "v", "fine-noflip": "^"}
_NOTATION = "+L: latent components. +S: a second, finer scale. -F: no mirrored filters."


@apply_style
def plot_mean_ap(aps: BySetting[float], weights: BySetting[float]) -> FigureResult:
    """Return figure 6: mean AP against the number of components and the number of `weights`."""
    plain = {setting: aps[setting] for setting in aps if setting.variant in _PLAIN_VARIANTS}
    sized = {
        setting: aps[setting]
        for setting in aps
        if setting not in plain or setting.series in (("ar", "latent"), ("mmi", "latent"))
    }
    figure = Figure(figsize=(PAGE_WIDTH, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    _plot_by_components(left, plain or aps)
    _plot_by_size(right, sized or aps, weights)
    oracle_rows = _plot_oracles(right, sized or aps, weights)
    left.set_ylabel("mean AP")
    for axes in (left, right):
        axes.grid()
        axes.margins(0.08)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, handlelength=2.6)
    rows = [
        _create_mean_ap_row(
            str(setting), setting.series, setting.components, aps[setting], weights[setting]
        )
        for setting in aps
    ]
    notes = [f"Mean 11-point AP over: {', '.join(get_all_classes(aps))}.", _NOTATION]
    return FigureResult(figure, rows + oracle_rows, [*notes, ORACLE_NOTE] if oracle_rows else notes)


def _plot_by_components(axes: Axes, aps: BySetting[float]) -> None:
    for series, settings in group_by_series(aps).items():
        means = [fmean(aps[setting].values()) for setting in settings]
        axes.plot([setting.components for setting in settings], means, **_get_line_style(series))
    axes.set(xlabel="components", xticks=sorted({setting.components for setting in aps}))


def _plot_by_size(axes: Axes, aps: BySetting[float], weights: BySetting[float]) -> None:
    for series, settings in group_by_series(aps).items():
        points = [
            (fmean(weights[setting].values()), fmean(aps[setting].values())) for setting in settings
        ]
        axes.plot(*zip(*points, strict=True), **_get_line_style(series))
        for setting, point in zip(settings, points, strict=True):
            name, colour = str(setting.components), MEASURE_COLOURS[series.measure]
            axes.annotate(name, point, (3, -8), textcoords="offset points", size=6, color=colour)
    axes.set(xscale="log", xlabel="weights in a model (numbers: components)")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _plot_oracles(axes: Axes, aps: BySetting[float], weights: BySetting[float]) -> list[Row]:
    rows = []
    for oracle in find_oracles(aps):
        row = _create_mean_ap_row(
            str(oracle),
            oracle.series,
            None,
            oracle.select_values(aps),
            oracle.select_values(weights),
        )
        hollow: dict[str, Any] = {"label": str(oracle), "linestyle": "none", "mfc": "none", "ms": 8}
        axes.plot(row["weights"], row["mean_ap"], **_get_line_style(oracle.series) | hollow)
        rows.append(row)
    return rows


def _get_line_style(series: Series) -> dict[str, Any]:
    assignment, _, extras = series.variant.partition("-")
    style: dict[str, Any] = {
        "color": MEASURE_COLOURS[series.measure],
        "marker": _VARIANT_MARKERS[extras],
    }
    if assignment == "fixed":
        style |= {"linestyle": "--", "mfc": "white", "ms": 5.5}
    elif "noflip" in extras:
        style |= {"linestyle": ":"}
    return style | {"label": str(series)}


def _create_mean_ap_row(
    name: str,
    series: Series,
    components: int | None,
    aps: dict[str, float],
    weights: dict[str, float],
) -> Row:
    return {
        "setting": name,
        **series._asdict(),
        "components": components,
        "oracle": components is None,
        "mean_ap": fmean(aps.values()),
        "weights": fmean(weights.values()),
        "classes": "; ".join(aps),
    }


@apply_style
def plot_variation(aps: BySetting[float]) -> FigureResult:
    """Return figure 7: AP, and the gain of mmi over the one ar setting, by class variation."""
    (baseline,) = (setting for setting in aps if setting.measure == "ar")
    methods = {setting: aps[setting] for setting in aps if setting != baseline}
    labels, ranked_by = _rank_by_variation(methods)
    figure = Figure(figsize=(PAGE_WIDTH, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    rows = []
    for setting, colour, marker in zip(methods, cycle(COLOURS), cycle(MARKERS)):
        ap = np.array([aps[setting][label] for label in labels])
        gain = ap - [aps[baseline][label] for label in labels]
        columns = {
            "ap": ap,
            "ap_fitted": _plot_with_fit(left, ap, colour, marker, str(setting)),
            "gain": gain,
            "gain_fitted": _plot_with_fit(right, gain, colour, marker, str(setting)),
        }
        rows += [
            {"class": label, "rank": i + 1, "setting": str(setting), "baseline": str(baseline)}
            | {name: values[i] for name, values in columns.items()}
            for i, label in enumerate(labels)
        ]
    right.axhline(0, color=GREY, linewidth=0.8, zorder=1.6)
    for axes, name in ((left, "AP"), (right, f"gain in AP over {baseline}")):
        axes.set_xticks(range(len(labels)), labels, rotation=60, ha="right", size=7)
        axes.set(xlabel="classes, by rising variation", ylabel=name, xlim=(-0.5, len(labels) - 0.5))
        axes.grid(axis="y")
    for tick in (*left.get_xticklabels(), *right.get_xticklabels()):
        tick.set_rotation_mode("anchor")
    left.legend()
    note = (
        f"Variation is not measured: classes are ranked by falling AP of {ranked_by}. "
        "Solid lines are least-squares fits."
    )
    return FigureResult(figure, rows, [note])


def _rank_by_variation(methods: BySetting[float]) -> tuple[list[str], str]:
    """Return the classes by descending AP, and the name of the setting that ranks them."""
    best = [(str(oracle), oracle.select_values(methods)) for oracle in find_oracles(methods)]
    name, aps = (best or [(str(setting), methods[setting]) for setting in methods])[0]
    return sorted(aps, key=lambda label: -aps[label]), name


def _plot_with_fit(
    axes: Axes, values: np.ndarray, colour: str, marker: str, name: str
) -> np.ndarray:
    """Plot `values` at 0, 1, ... with their least-squares line, and return that line's values."""
    ranks = np.arange(len(values))
    fitted = np.polyval(np.polyfit(ranks, values, min(len(values) - 1, 1)), ranks)
    axes.plot(values, "--", color=colour, marker=marker, ms=3, linewidth=0.6, label=name)
    axes.plot(fitted, color=colour)
    return fitted


_LINE_STYLES = list(product((1.3, 0.7, 2.0), ("-", "--", ":", "-."), COLOURS))
_LEGEND_LINES = 20


@apply_style
def plot_curves(label: str, curves: Mapping[GridPoint, PrecisionRecallCurve]) -> FigureResult:
    """Return one class's precision-recall `curves`, one for each grid point."""
    legend_columns = -(-len(curves) // _LEGEND_LINES)
    figure = Figure(figsize=(3.6, 3.6), layout="constrained")
    axes = figure.subplots()
    names, rows = format_point_names(list(curves)), []
    ranked = sorted(curves, key=lambda point: -curves[point].ap_11_point)
    for point, (width, dashes, colour) in zip(ranked, cycle(_LINE_STYLES)):
        curve = curves[point]
        ranks = _find_corner_ranks(curve)
        name = f"{curve.ap_11_point:.3f}  {names[point]}"
        recall, precision = curve.recall[ranks], curve.precision[ranks]
        axes.plot(recall, precision, color=colour, ls=dashes, lw=width, label=name)
        columns = point._asdict()
        described = {"class": columns.pop("label"), **columns}
        rows += [
            described | {"score": score, "recall": x, "precision": y}
            for score, x, y in zip(curve.scores[ranks].tolist(), recall, precision, strict=True)
        ]
    axes.set(title=label, xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.grid()
    # Beside the figure, which grows to hold a legend of any size when it is saved.
    figure.legend(
        loc="upper left", bbox_to_anchor=(1, 0.97), ncols=legend_columns, title="11-point AP"
    )
    return FigureResult(figure, rows)


def _find_corner_ranks(curve: PrecisionRecallCurve) -> np.ndarray:
    """Return the ranks of each true positive, of the detection before it, and of the last."""
    is_true_positive = curve.outcomes == MatchStatus.TRUE_POSITIVE
    is_corner = is_true_positive | np.append(is_true_positive[1:], True)
    # Precision is undefined until the first detection that counts.
    return np.flatnonzero(is_corner & (np.cumsum(curve.outcomes != MatchStatus.IGNORED) > 0))


_EXPERIMENT_PANELS = {"ap": "detection AP (11-point)", "window_ap": "window classification AP"}
_EXPERIMENT_NOTE = (
    "Classification is of one window on each object against one random window in each image "
    "without the class, and is scored for second stages only."
)


@apply_style
def plot_experiment(grid_points: Sequence[GridPoint], results: Sequence[Row]) -> FigureResult:
    """Return each second-stage setting's AP as a detector and as a window classifier."""
    names = format_point_names(grid_points)
    lines = list(dict.fromkeys(names.values()))
    labels = list(dict.fromkeys(point.label for point in grid_points))
    figure = Figure(figsize=(PAGE_WIDTH, 0.9 + 0.3 * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(_EXPERIMENT_PANELS), sharey=True)
    for axes, (column, title) in zip(panels, _EXPERIMENT_PANELS.items(), strict=True):
        for i, label in enumerate(labels):
            points = [
                (row[column], lines.index(names[point]))
                for point, row in zip(grid_points, results, strict=True)
                if point.label == label and row[column] is not None
            ]
            style = {"color": COLOURS[i % len(COLOURS)], "marker": MARKERS[i % len(MARKERS)]}
            axes.plot(*zip(*points, strict=True), lw=0.6, label=label, **style)
        axes.set(xlabel=title, yticks=range(len(lines)), yticklabels=lines)
        axes.set_ylim(len(lines) - 0.5, -0.5)
        axes.locator_params("x", nbins=3)
        axes.grid()
    figure.legend(panels[0].lines, labels, loc="outside upper center", ncols=6)
    return FigureResult(figure, results, [_EXPERIMENT_NOTE])
