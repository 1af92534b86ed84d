"""The accuracy, training time and latency of `mixdet train`, on several datasets.

    python benchmarks/training.py OUT DATA... [--model NAME]... [--peer PYTHON] [--yolo ONNX]

A NAME is a preset, or hog. Each model is trained on one thread with an empty token cache, two at a
time, and scored on test. A peer is another installation with its own defaults. Its model detects
with this installation's code. All models of a dataset, and YOLO's network, are timed interleaved.
OUT keeps the models and results.csv; a second run resumes the first.
"""

import csv
import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import click
import numpy as np
import onnxruntime
from timing import (
    measure_command,
    measure_matmul_gflops,
    print_table,
    time_interleaved,
    use_one_thread,
)

from mixdet import Detector
from mixdet.data.read import read_dataset
from mixdet.data.records import ImageRecord
from mixdet.evaluate.ap import MatchStatus
from mixdet.evaluate.summary import Evaluation, detect_unthresholded
from mixdet.features.sources import read_record_image
from mixdet.training.config import DEFAULT_PRESET, PRESETS

TRAIN = "import sys, mixdet; mixdet.train(*sys.argv[1:3], cores=1, quiet=True, **{!r})"
OPTIONS = {name: {"preset": name} for name in PRESETS} | {"hog": {"features": "hog"}}
TIMED_IMAGE_COUNT = 8


def read_test_split(data: Path) -> list[ImageRecord]:
    return [record for record in read_dataset(data).pictures if record.split == "test"]


def train_model(python: str, data: Path, model: Path, options: dict[str, str]) -> dict[str, float]:
    """Return the cost of training `model`, which is stored beside it."""
    if not (path := model.with_suffix(".cost.json")).exists():
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"MIXDET_CACHE": cache}
            usage = measure_command(
                [python, "-c", TRAIN.format(options), data, model], env=environment
            )
        path.write_text(
            json.dumps({"cpu_seconds": round(usage.cpu), "megabytes": round(usage.megabytes)})
        )
    return json.loads(path.read_text())


def score_model(data: Path, model: Path) -> dict[str, float]:
    """Return the test metrics over the classes of `model`, which are stored beside it."""
    if not (path := model.with_suffix(".test.json")).exists():
        detector, records = Detector.load(model), read_test_split(data)
        detections = detect_unthresholded(detector, records, "test", cores=1)
        evaluation = Evaluation.from_detections(records, detections, detector.thresholds, "test")
        summary, curves = evaluation.summary, evaluation.curves.values()
        outcomes = np.concatenate([c.outcomes[np.abs(c.scores - 0.8) <= 0.1] for c in curves])
        labels = [label for label in detector.labels if label in summary.objects]
        metrics = {
            "map50": round(fmean(summary.ap_all_points[label] for label in labels), 3),
            "map50_95": round(fmean(summary.ap_coco[label] for label in labels), 3),
            "true_at_70_to_90": int(np.sum(outcomes == MatchStatus.TRUE_POSITIVE)),
            "false_at_70_to_90": int(np.sum(outcomes == MatchStatus.FALSE_POSITIVE)),
        }
        path.write_text(json.dumps(metrics))
    return json.loads(path.read_text())


def create_yolo_runner(path: Path) -> Callable[[np.ndarray], object]:
    """Return a function that runs YOLO's network alone, without its resizing, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    (port,) = session.get_inputs()
    inputs = {port.name: np.random.default_rng(0).random(port.shape, np.float32)}
    return lambda _: session.run(None, inputs)


def measure_latencies(data: Path, functions: Sequence[Callable]) -> list[float]:
    """Return the mean CPU milliseconds of each of `functions`, on evenly spaced test images."""
    records = read_test_split(data)
    images = [read_record_image(r) for r in records[:: max(len(records) // TIMED_IMAGE_COUNT, 1)]]
    return time_interleaved(functions, images, 1, fmean)


@click.command()
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.argument("sets", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--model", "names", type=click.Choice(list(OPTIONS)), multiple=True, default=[DEFAULT_PRESET]
)
@click.option("--peer", type=click.Path(exists=True, dir_okay=False))
@click.option("--yolo", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(
    out: Path, sets: Sequence[Path], names: Sequence[str], peer: str | None, yolo: Path | None
) -> None:
    use_one_thread()
    out.mkdir(parents=True, exist_ok=True)
    pythons = dict.fromkeys(names, sys.executable) | ({"peer": peer} if peer else {})

    def get_model_path(data: Path, name: str) -> Path:
        return out / f"{data.name}-{name}.h5"

    def measure_model(data: Path, name: str) -> dict[str, object]:
        model = get_model_path(data, name)
        cost = train_model(pythons[name], data, model, OPTIONS.get(name, {}))
        scores = score_model(data, model) if name in names else {}
        return {"dataset": data.name, "model": name} | cost | scores

    with ThreadPoolExecutor(2) as pool:
        futures = {
            data: [pool.submit(measure_model, data, name) for name in pythons] for data in sets
        }
    rows = []
    for data, by_model in futures.items():
        results = [future.result() for future in by_model]
        detectors = (Detector.load(get_model_path(data, name)) for name in pythons)
        functions = [partial(detector.detect, cores=1) for detector in detectors]
        if yolo:
            results.append({"dataset": data.name, "model": yolo.stem})
            functions.append(create_yolo_runner(yolo))
        latencies = measure_latencies(data, functions)
        rows += [
            row | {"latency_ms": round(ms)} for row, ms in zip(results, latencies, strict=True)
        ]
    with (out / "results.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(f"Matrix product: {measure_matmul_gflops():.0f} GFLOP/s")
    print_table(list(rows[0]), ([row.get(key, "") for key in rows[0]] for row in rows))


if __name__ == "__main__":
    main()
