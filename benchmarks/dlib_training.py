"""mixdet against dlib's train_simple_object_detector, both trained on one data set.

    python benchmarks/dlib_training.py DATA [--model model.h5]

Neither sees the test split before it is scored. docs/training.md has the results.
"""

import math
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from xml.etree.ElementTree import Element, ElementTree, SubElement

import click
import cv2
import dlib
import numpy as np
from joblib import Memory
from PIL import Image
from platformdirs import user_cache_path
from threadpoolctl import threadpool_limits

import mixdet
from mixdet.data.read import read_dataset
from mixdet.data.records import SPLITS, ImageRecord, collect_positives
from mixdet.data.statistics import find_classes_with_enough_boxes
from mixdet.detections import Detections
from mixdet.evaluate.ap import precision_recall
from mixdet.evaluate.table import DetectionTable
from mixdet.features.sources import read_record_image
from mixdet.ops import boxes as geometry
from mixdet.utils import seeding

DEFAULT_WINDOW_AREA = 80 * 80
MIN_WINDOW_AREA = 30 * 30
LOW_THRESHOLD = -1.0
# A positive's minimum IoU with the window, by the number of times that dlib rejected its image.
MIN_WINDOW_IOUS = (0.65, 0.85, math.inf)


@dataclass(frozen=True)
class DlibSetting:
    c: float
    upsampling: float
    epsilon: float


@dataclass(frozen=True)
class DlibResult:
    """One dlib detector, as the detections that it made and what it cost to train."""

    detections: DetectionTable
    cpu_seconds: float


def choose_window_area(boxes: np.ndarray) -> int:
    """Return dlib's default window area, reduced so that 90% of `boxes` are at least as large."""
    return int(min(DEFAULT_WINDOW_AREA, np.quantile(geometry.compute_areas(boxes), 0.1)))


def filter_upsampling_factors(factors: Sequence[float], boxes: np.ndarray) -> list[float]:
    """Return the `factors` whose windows are distinct and at least MIN_WINDOW_AREA."""
    by_window = {
        choose_window_area(factor * boxes): factor for factor in sorted(factors, reverse=True)
    }
    useful = [factor for area, factor in by_window.items() if area >= MIN_WINDOW_AREA]
    return sorted(useful) or [max(factors)]


def compute_window_iou(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return each box's IoU with a centred `window` (width, height), enlarged to its area."""
    sides = geometry.compute_sizes(boxes)
    growth = np.sqrt(np.maximum(sides.prod(axis=1, keepdims=True) / window.prod(), 1))
    intersection_area = np.minimum(sides, growth * window).prod(axis=1)
    return intersection_area / (
        sides.prod(axis=1) + (growth * window).prod(axis=1) - intersection_area
    )


def write_imglab(
    path: Path,
    records: Sequence[ImageRecord],
    label: str,
    upsampling: float,
    rejection_counts: Counter,
) -> None:
    """Mark the boxes that dlib's one window cannot match as `ignore`: one would stop training."""
    positives = upsampling * collect_positives(records, label)
    shape = geometry.compute_sizes(positives).mean(axis=0)
    window = shape * math.sqrt(choose_window_area(positives) / shape.prod())
    dataset = Element("dataset")
    images = SubElement(dataset, "images")
    for index, record in enumerate(records):
        image = SubElement(images, "image", file=f"{index}.bmp")
        min_iou = MIN_WINDOW_IOUS[rejection_counts[f"{index}.bmp"]]
        boxes = upsampling * record.get_boxes(label)
        difficult = record.difficult[record.get_class_mask(label)]
        ignored = difficult | (compute_window_iou(boxes, window) < min_iou)
        for box, ignore in zip(boxes, ignored, strict=True):
            values = (str(round(value)) for value in (*box[:2], *geometry.compute_sizes(box)))
            attributes = dict(zip(("left", "top", "width", "height"), values, strict=True))
            SubElement(image, "box", attributes | ({"ignore": "1"} if ignore else {}))
    ElementTree(dataset).write(path)


def read_upsampled(record: ImageRecord, factor: float) -> np.ndarray:
    return cv2.resize(read_record_image(record), None, fx=factor, fy=factor)


def train_dlib(
    directory: Path, records: Sequence[ImageRecord], label: str, setting: DlibSetting
) -> tuple[dlib.fhog_object_detector, float]:
    """Return a detector, and the CPU seconds of the dlib call that trained it."""
    options = dlib.simple_object_detector_training_options()
    options.C, options.epsilon = setting.c, setting.epsilon
    options.num_threads, options.upsample_limit = 1, 0
    options.detection_window_size = choose_window_area(
        setting.upsampling * collect_positives(records, label)
    )
    for index, record in enumerate(records):
        Image.fromarray(read_upsampled(record, setting.upsampling)).save(directory / f"{index}.bmp")
    labels, model = directory / "labels.xml", directory / "model.svm"
    rejection_counts: Counter[str] = Counter()
    while True:
        write_imglab(labels, records, label, setting.upsampling, rejection_counts)
        start = time.process_time()
        try:
            dlib.train_simple_object_detector(str(labels), str(model), options)
        except RuntimeError as error:
            # dlib names the images that hold impossible boxes, but not the boxes.
            if not (images := re.findall(r"\d+\.bmp", str(error))):
                raise
            rejection_counts.update(images)
        else:
            return dlib.fhog_object_detector(str(model)), time.process_time() - start


def fit_dlib(
    trained_on: Sequence[ImageRecord],
    scored_on: Sequence[ImageRecord],
    label: str,
    setting: DlibSetting,
) -> DlibResult:
    with tempfile.TemporaryDirectory() as directory:
        detector, seconds = train_dlib(Path(directory), trained_on, label, setting)

    def detect_objects(record: ImageRecord) -> Detections:
        rectangles, scores, _ = detector.run(
            read_upsampled(record, setting.upsampling), 0, LOW_THRESHOLD
        )
        corners = [(box.left(), box.top(), box.right() + 1, box.bottom() + 1) for box in rectangles]
        boxes = np.reshape(corners, (-1, 4)) / setting.upsampling
        clipped = geometry.clip_boxes(boxes, record.width, record.height)
        return Detections(clipped, np.array(scores), [label] * len(scores))

    table = DetectionTable.from_detections(
        (record.name, detect_objects(record)) for record in scored_on
    )
    return DlibResult(table, seconds)


def compute_ap(records: Sequence[ImageRecord], table: DetectionTable, label: str) -> float:
    return precision_recall(records, table, label).ap_all_points


def sample_class_records(
    records: Sequence[ImageRecord], label: str, count: int
) -> list[ImageRecord]:
    """Return `count` random records, those with `label` first."""
    shuffled = [records[i] for i in seeding.create_rng(0, label).permutation(len(records))]
    return sorted(shuffled, key=lambda record: not len(record.get_positives(label)))[:count]


def run_mixdet(
    data: Path, model: Path | None, test: Sequence[ImageRecord]
) -> tuple[DetectionTable, float | None]:
    """Return mixdet's detections, and its training's CPU seconds unless `model` is given."""
    before = sum(os.times()[:4])
    with tempfile.TemporaryDirectory() as directory:
        detector = (
            mixdet.Detector.load(model)
            if model
            else mixdet.train(data, Path(directory, "model.h5"))
        )
    seconds = None if model else sum(os.times()[:4]) - before
    detections = (
        (record.name, detector.detect(read_record_image(record), -math.inf)) for record in test
    )
    return DetectionTable.from_detections(detections), seconds


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--model", type=click.Path(exists=True, path_type=Path), help="Trained on DATA.")
@click.option("--c", "costs", multiple=True, default=(1.0, 3.0, 10.0), show_default=True)
@click.option("--upsampling", "factors", multiple=True, default=(0.5, 1, 2), show_default=True)
@click.option("--epsilon", default=0.1, show_default=True, help="dlib's stopping tolerance.")
@click.option("--grid-images", default=20, show_default=True, help="Train images for dlib's grid.")
@click.option("--cache", type=Path, default=user_cache_path("mixdet") / "dlib", help="For fits.")
def main(
    data: Path,
    model: Path | None,
    costs: tuple[float, ...],
    factors: tuple[float, ...],
    epsilon: float,
    grid_images: int,
    cache: Path,
) -> None:
    """Print the all-point test AP of mixdet and of dlib for each class of DATA."""
    cv2.setNumThreads(1)
    threadpool_limits(1)
    dataset = read_dataset(data)
    dataset.raise_if_broken()
    train, val, test = ([p for p in dataset.pictures if p.split == split] for split in SPLITS)
    learnable, _ = find_classes_with_enough_boxes(dataset.pictures)
    labels = [label for label in learnable if any(len(p.get_positives(label)) for p in test)]
    fit = Memory(cache, verbose=0).cache(fit_dlib)

    best_settings, finals, grid_seconds = {}, {}, 0.0
    for label in labels:
        useful = filter_upsampling_factors(factors, collect_positives(train, label))
        grid = [DlibSetting(c, factor, epsilon) for factor in useful for c in costs]
        sample = sample_class_records(train, label, grid_images)
        trials = {setting: fit(sample, val, label, setting) for setting in grid}
        scores = {key: compute_ap(val, trial.detections, label) for key, trial in trials.items()}
        for setting, score in scores.items():
            click.echo(f"{label}, {setting}: val AP {score:.3f}", err=True)
        grid_seconds += sum(trial.cpu_seconds for trial in trials.values())
        best_settings[label] = max(scores, key=scores.get)
        finals[label] = fit(train + val, test, label, best_settings[label])

    detections, seconds = run_mixdet(data, model, test)
    mixdet_aps = {label: compute_ap(test, detections, label) for label in labels}
    dlib_aps = {label: compute_ap(test, finals[label].detections, label) for label in labels}
    print("| class | mixdet | dlib | dlib's C | dlib's upsampling |\n|---|---|---|---|---|")
    for label, setting in best_settings.items():
        print(
            f"| {label} | {mixdet_aps[label]:.3f} | {dlib_aps[label]:.3f} "
            f"| {setting.c:g} | {setting.upsampling:g} |"
        )
    print(f"| mean | {fmean(mixdet_aps.values()):.3f} | {fmean(dlib_aps.values()):.3f} | | |")
    final_seconds = sum(final.cpu_seconds for final in finals.values())
    print(f"\ndlib: {grid_seconds:.0f} CPU s for the grid, {final_seconds:.0f} for the final fits")
    print("mixdet: trained already" if seconds is None else f"mixdet: {seconds:.0f} CPU s in all")


if __name__ == "__main__":
    main()
