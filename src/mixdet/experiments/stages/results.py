"""A grid's result table, `ap.csv`, and its summary."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from mixdet.evaluate.cells import escape_csv_field
from mixdet.experiments.grid import GridPoint
from mixdet.experiments.stages.evaluation import load_curve
from mixdet.model_file import read_model
from mixdet.utils import hdf5
from mixdet.utils.files import write_atomically

_COLUMNS = (
    *("class", "measure", "components", "variant", "ap", "ap_all_points"),
    *("c", "overlap", "weights", "objective", "converged", "model"),
    *("parts", "kernel", "multiscale", "weighted", "window_ap", "seed", "split"),
)
_MIXTURE_COLUMNS = ("measure", "components", "variant", "c", "overlap")
_RESCORER_COLUMNS = ("parts", "kernel", "multiscale", "weighted")
_MAX_CLASS_COLUMNS = 6


def tabulate_results(
    *,
    points: list[GridPoint],
    models: list[Path],
    curves: list[Path],
    split: str,
    synthetic: bool,
    table: Path,
    summary: Path,
    classified: Sequence[Path] = (),
) -> None:
    """Write the AP of the grid `points` as the CSV `table` and the text `summary`."""
    rows = read_result_rows(points, models, curves, classified)
    with write_atomically(table) as path, path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(
            row | {"class": escape_csv_field(row["class"]), "split": split} for row in rows
        )
    text = (
        f"11-point AP on the {split} split{' of the synthetic scenes' * synthetic}:\n\n"
        f"{_format_summary(rows)}\n\n"
        f"Every grid point, with the path of its model: {table}\n"
        f"Plots, models and logs: {table.parent}\n"
    )
    with write_atomically(summary) as path:
        path.write_text(text, encoding="utf-8")


def read_result_rows(
    points: list[GridPoint], models: list[Path], curves: list[Path], classified: Sequence[Path] = ()
) -> list[dict[str, Any]]:
    """Return the table's rows, without `split`. `classified` is for the `points` with parts."""
    window_paths = dict(zip([point for point in points if point.parts], classified, strict=True))
    rows = []
    for point, model, curve in zip(points, models, map(load_curve, curves), strict=True):
        (mixture,), _ = read_model(model)
        row = {
            "class": point.label,
            **{key: getattr(point, key) for key in (*_MIXTURE_COLUMNS, *_RESCORER_COLUMNS, "seed")},
            "ap": round(curve.ap_11_point, 6),
            "ap_all_points": round(curve.ap_all_points, 6),
            "weights": sum(weights.size for weights in mixture.filters),
            "objective": round(mixture.training["objective"], 6),
            "converged": mixture.converged,
            "model": model.as_posix(),
            "window_ap": _compute_window_ap(window_paths[point]) if point.parts else None,
        }
        rows.append(row)
    return rows


def _compute_window_ap(path: Path) -> float | None:
    windows = hdf5.load_artifact(path, "classified")
    is_object = windows["is_object"][np.argsort(-windows["scores"], kind="stable")]
    if is_object.all() or not is_object.any():
        return None
    precision = np.cumsum(is_object) / np.arange(1, len(is_object) + 1)
    return round(float(precision[is_object].mean()), 6)


def _format_summary(rows: Sequence[dict[str, Any]]) -> str:
    """Return a text table with each setting's AP by class and its mean, averaged over seeds."""
    keys = (*_MIXTURE_COLUMNS, *(_RESCORER_COLUMNS if any(row["parts"] for row in rows) else ()))
    by_setting: dict[tuple[Any, ...], dict[str, list[float]]] = defaultdict(dict)
    for row in rows:
        by_setting[tuple(row[key] for key in keys)].setdefault(row["class"], []).append(row["ap"])
    labels = list(dict.fromkeys(row["class"] for row in rows))
    shown_labels = labels if len(labels) <= _MAX_CLASS_COLUMNS else []
    table = [[*keys, *shown_labels, "mean", "classes", "seeds"]]
    for setting, seed_aps in by_setting.items():
        aps = {label: fmean(values) for label, values in seed_aps.items()}
        counts = len(aps), min(map(len, seed_aps.values()))
        fields = [f"{aps[label]:.3f}" if label in aps else "" for label in shown_labels]
        table.append([*map(str, setting), *fields, f"{fmean(aps.values()):.3f}", *map(str, counts)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in table]
    if count := sum(not row["converged"] for row in rows):
        lines.append(f"\nTraining did not converge at {count} grid points: their AP is unreliable.")
    return "\n".join(lines)
