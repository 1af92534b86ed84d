"""Table 1 (measured and published AP by class) and the test of the paper's claims."""

import tomllib
from collections.abc import Sequence
from importlib.resources import files
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure

from mixdet.errors import InputError
from mixdet.experiments.figures.bootstrap import Estimate, average_estimates
from mixdet.experiments.figures.grid_selection import find_claim_pairs
from mixdet.experiments.figures.output import FigureResult, Row, apply_style
from mixdet.experiments.figures.settings import (
    ORACLE_NOTE,
    BySetting,
    Setting,
    find_oracles,
    get_all_classes,
    get_shared_classes,
)


class PublishedResults(NamedTuple):
    source: str
    aps: dict[str, dict[str, float]]
    """By method and class."""


def load_published_results(labels: Sequence[str]) -> PublishedResults:
    """Return the paper's VOC2007 AP for the classes in `labels`."""
    table = tomllib.loads(
        (files("mixdet.experiments.figures") / "published.toml").read_text(encoding="utf-8")
    )
    if unknown := [label for label in labels if label not in table["classes"]]:
        raise InputError(
            f"VOC2007 has no class {unknown[0]!r}: remove `published` from the config's `figures`"
        )
    aps = {
        method: {label: values[table["classes"].index(label)] for label in labels}
        for method, values in table["ap"].items()
    }
    return PublishedResults(table["source"], aps)


# In inches.
_NAME_WIDTH = 2.2
_COLUMN_WIDTH = 0.42
_LINE_HEIGHT = 0.18


class _TableSection(NamedTuple):
    heading: str
    source: str
    aps: dict[str, dict[str, float]]
    """By method and class."""


@apply_style
def plot_table(aps: BySetting[float], published: PublishedResults | None) -> FigureResult:
    """Return table 1: the measured `aps` by class, their oracles and any `published` rows."""
    labels = get_all_classes(aps)
    sections = [
        _TableSection("Measured", "measured", {str(setting): aps[setting] for setting in aps})
    ]
    notes = ["11-point AP. The mean is over the classes shown."]
    if oracle_aps := {str(oracle): oracle.select_values(aps) for oracle in find_oracles(aps)}:
        sections.append(_TableSection("Measured, with an oracle", "measured", oracle_aps))
    if published:
        sections.append(_TableSection("Published", "published", published.aps))
        notes.append(f"Published rows are copied from {published.source}.")
    if oracle_aps or published:
        notes.append(ORACLE_NOTE)
    rows: list[Row] = [
        {"method": method, "source": section.source, "class": label, "ap": ap}
        | {"mean_ap": _compute_mean_ap(by_class, labels)}
        for section in sections
        for method, by_class in section.aps.items()
        for label, ap in by_class.items()
    ]
    return FigureResult(_draw_table(sections, labels), rows, notes)


def _compute_mean_ap(aps: dict[str, float], labels: Sequence[str]) -> float | None:
    """Return the mean of `aps`, or None if it lacks one of `labels`."""
    return fmean(aps.values()) if len(aps) == len(labels) else None


def _draw_table(sections: Sequence[_TableSection], labels: Sequence[str]) -> Figure:
    line_count = sum(1 + len(section.aps) for section in sections)
    width = _NAME_WIDTH + _COLUMN_WIDTH * (len(labels) + 1)
    figure = Figure(figsize=(width, _LINE_HEIGHT * (line_count + 0.5)))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(line_count, -0.5))
    axes.set_axis_off()
    centres = [_NAME_WIDTH + _COLUMN_WIDTH * (column + 0.5) for column in range(len(labels) + 1)]
    for x, heading in zip(centres, [*labels, "mean"], strict=True):
        axes.text(x - 0.05, -0.8, heading, rotation=45, rotation_mode="anchor")
    line = 0
    for section in sections:
        axes.axhline(line - 0.5, color="black", linewidth=0.5 if line else 1, clip_on=False)
        axes.text(0.03, line + 0.1, section.heading, va="center", style="italic")
        line += 1
        for method, aps in section.aps.items():
            axes.text(0.12, line, method, va="center")
            for x, ap in zip(
                centres, [*map(aps.get, labels), _compute_mean_ap(aps, labels)], strict=True
            ):
                digits = "-" if ap is None else f"{ap:.3f}".removeprefix("0")
                axes.text(x, line, digits, ha="center", va="center")
            line += 1
    axes.axhline(line - 0.4, color="black", linewidth=1)
    axes.axvspan(width - _COLUMN_WIDTH, width, ymin=0.4 / (line_count + 0.5), color="#f0f0f0", lw=0)
    return figure


def evaluate_claims(aps: BySetting[Estimate], seed_counts: BySetting[int]) -> list[Row]:
    """Return a row for each claim's mean gain in AP, then one for each of its pairs of settings."""

    def evaluate_pairs(claim: str, comparison: str, pairs: list[tuple[Setting, Setting]]) -> Row:
        shared = {pair: get_shared_classes(aps, pair) for pair in pairs}
        gain = average_estimates(
            [
                average_estimates([aps[better][label] - aps[worse][label] for label in labels])
                for (better, worse), labels in shared.items()
            ]
        )
        low, high = gain.interval
        return {
            "claim": claim,
            "comparison": comparison,
            "classes": len(set().union(*shared.values())),
            "difference": gain.value,
            "low": low,
            "high": high,
            "verdict": "confirmed" if low > 0 else "not confirmed",
            "seeds": min(
                seed_counts[s][label] for pair in pairs for s in pair for label in shared[pair]
            ),
        }

    rows = []
    for claim, pairs in find_claim_pairs(aps).items():
        rows.append(evaluate_pairs(claim, "overall", pairs))
        rows += [evaluate_pairs(claim, "{} against {}".format(*pair), [pair]) for pair in pairs]
    return rows
