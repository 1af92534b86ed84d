"""The style that all figures share, and their output as PNG, PDF and CSV."""

import csv
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from mixdet.evaluate.cells import escape_csv_field
from mixdet.training.clustering.measures import MEASURE_NAMES
from mixdet.utils.files import write_atomically

type Row = dict[str, Any]

PAGE_WIDTH = 7.2
"""The width of a page's text, in inches."""
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""The colour-blind-safe palette of Okabe and Ito."""
GREY = "#808080"
MEASURE_COLOURS = dict(zip(dict.fromkeys(["mmi", *MEASURE_NAMES]), cycle(COLOURS)))
MARKERS = "os^Dv<>"

_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 8.5,
    "font.size": 8,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    "savefig.bbox": "tight",
    "savefig.dpi": 200,
    "text.parse_math": False,  # A class may be called $x$.
}
_NOTE_CHARACTERS_PER_INCH = 21
_SCORED_ON = {
    "test": "Scored on the test split.",
    "val": "Trained on the train split and scored on val: the data has no test split.",
}

apply_style = matplotlib.style.context(["default", _STYLE])
"""Decorator for every function that creates or saves a figure."""


@dataclass(frozen=True)
class FigureResult:
    """A figure, the rows of data that it plots, and the notes printed beneath it."""

    figure: Figure
    rows: Sequence[Row]
    notes: Sequence[str] = ()

    @apply_style
    def save(self, png: Path, pdf: Path, csv: Path, *, synthetic: bool, split: str = "") -> None:
        """Write the three files. `split` names the evaluation split, if the figure shows AP."""
        figure, rows, lines = self.figure, self.rows, self.notes
        if split:
            rows, lines = [row | {"split": split} for row in rows], [_SCORED_ON[split], *lines]
        line_width = round(_NOTE_CHARACTERS_PER_INCH * figure.get_figwidth())
        notes = "\n".join(textwrap.fill(note, line_width) for note in lines)
        # Both lie outside the figure, which grows to hold them when it is saved.
        figure.text(0.01, -0.005, notes, va="top", size=6.5, color="#444444")
        if synthetic:
            figure.text(0.01, 1.005, "SYNTHETIC DATA", va="bottom", color="#b2182b")
        # Without a date, the same figure is the same bytes.
        for path, metadata in ((png, {}), (pdf, {"CreationDate": None})):
            with write_atomically(path) as temporary_path:
                figure.savefig(temporary_path, metadata=metadata)
        write_figure_csv(csv, rows, synthetic=synthetic)


def write_figure_csv(path: Path, rows: Sequence[Row], *, synthetic: bool) -> None:
    """Write `rows` to `path`, with `synthetic` as a last column."""
    columns = dict.fromkeys(column for row in rows for column in row)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*columns, "synthetic"])
        for row in rows:
            writer.writerow([*(_format_field(row.get(name)) for name in columns), synthetic])


def _format_field(value: object) -> object:
    if isinstance(value, str):
        return escape_csv_field(value)
    return round(value, 6) if isinstance(value, float) else value
