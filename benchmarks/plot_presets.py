"""Accuracy against latency: the means over the datasets in a results.csv of `training.py --yolo`.

python benchmarks/plot_presets.py docs/results/presets.csv docs/results/presets.png
"""

import csv
import sys
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from mixdet.training.config import PRESETS

# From a separate run, at 416 pixels in PyTorch: see docs/performance.md.
YOLOV5N_LATENCY_RATIO, YOLOV5N_MAP = 32 / 67, 0.317


def main(results: Path, output: Path) -> None:
    with results.open(newline="") as file:
        rows = list(csv.DictReader(file))

    def compute_mean(model: str, column: str) -> float:
        return fmean(float(row[column]) for row in rows if row["model"] == model)

    reference = compute_mean("yolo26n", "latency_ms")
    ratios = [compute_mean(preset, "latency_ms") / reference for preset in PRESETS]
    maps = [compute_mean(preset, "map50_95") for preset in PRESETS]
    figure = Figure((6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(ratios, maps, "o-", label="mixdet")
    for preset, point in zip(PRESETS, zip(ratios, maps, strict=True), strict=True):
        text = f"{preset}, {compute_mean(preset, 'cpu_seconds'):.0f} s"
        axes.annotate(text, point, xytext=(4, -13), textcoords="offset points")
    axes.plot(
        YOLOV5N_LATENCY_RATIO, YOLOV5N_MAP, "s", label="YOLOv5n, 9 to 14 min;\nfrom a separate run"
    )
    axes.axvline(1, color="grey", linestyle=":", label="YOLO26n; accuracy\nnot measured")
    axes.set(xscale="log", xlim=(0.35, 70), ylabel="mean mAP50-95 on test")
    axes.set(xlabel="latency over YOLO26n's, on one AVX2 core", title="With CPU time to train")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], map(str, ticks))
    axes.margins(y=0.15)
    axes.legend(loc="lower right")
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
