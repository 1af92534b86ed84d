"""mixdet against dlib and OpenCV, on one thread: `make benchmark ARGS=VOC2007_DIRECTORY`."""

import math
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click
import cv2
import dlib
import numpy as np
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
from mixdet.features.hog import compute_hog
from mixdet.features.pyramid import Pyramid, build_pyramid, compute_level_sizes
from mixdet.features.sources import read_record_image
from mixdet.modeling.filter_bank import FilterBank
from mixdet.ops.boxes import compute_sizes

ROWS, COLUMNS = 6, 10


@click.command()
@click.argument("voc", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="voc2007-paper", help="Its classes are repeated to make 20.")
@click.option("--with-parts", multiple=True, help="A two-stage model, to time against its mixture.")
@click.option("--also", multiple=True, help="A model to time beside the shipped ones.")
@click.option("--rounds", default=3)
def main(
    voc: Path, model: str, with_parts: Sequence[str], also: Sequence[str], rounds: int
) -> None:
    """Time detection on eight 500 x 375 photographs of VOC, whose cars also train dlib."""
    use_one_thread()
    records = read_dataset(voc, need_images=False, only_test=True).pictures
    selected = [record for record in records if (record.width, record.height) == (500, 375)][:8]
    images = [read_record_image(record) for record in selected]
    trained = Detector.load(model)
    cells = np.mean([weights[..., 0].size for m in trained.mixtures for weights in m.filters])
    print(f"float32 matrix product: {measure_matmul_gflops():.0f} GFLOP/s")
    print(f"mean filter: {cells:.0f} cells")
    comparisons = [
        *list_detection_comparisons(trained, train_dlib(records), images),
        *list_feature_comparisons(trained, images),
    ]
    print_table(
        ["work", "mixdet, ms", "peer", "peer, ms", "times as fast"],
        (compare_latency(*comparison, rounds) for comparison in comparisons),
    )
    names = [*also, "voc2007", "voc2007-hog", model]
    times = time_interleaved([Detector.load(name).detect for name in names], images, rounds)
    print_table(["model", "ms"], zip(names, times, strict=True))
    if with_parts:
        print_table(
            ["model", "both stages, ms", "mixture, ms", "ratio"],
            time_rescoring(with_parts, records),
        )
    print_table(["command", "wall s", "CPU s"], time_commands(model, selected[0].path))


def compare_latency(
    work: str, peer: str, functions: Sequence[Any], inputs: Sequence[Any], rounds: int
) -> list[Any]:
    mixdet_ms, peer_ms = time_interleaved(functions, inputs, rounds)
    return [work, mixdet_ms, peer, peer_ms, peer_ms / mixdet_ms]


def train_dlib(records: Sequence[ImageRecord]) -> Any:
    """Return a trained dlib filter of 60 cells. dlib's speed depends on the filter's rank."""

    def is_suitable(record: ImageRecord) -> bool:
        widths, heights = compute_sizes(record.get_boxes("car")).T
        return len(widths) == 1 and widths[0] > 100 and 1.4 < widths[0] / heights[0] < 2

    selected = list(islice(filter(is_suitable, records), 12))
    boxes = [
        [dlib.rectangle(*record.get_boxes("car")[0].astype(int).tolist())] for record in selected
    ]
    options = dlib.simple_object_detector_training_options()
    options.detection_window_size, options.C, options.num_threads = 64 * ROWS * COLUMNS, 5, 1
    options.upsample_limit = 0
    return dlib.train_simple_object_detector(
        [read_record_image(record) for record in selected], boxes, options
    )


def list_detection_comparisons(
    trained: Detector, peer: Any, images: list[np.ndarray]
) -> Iterator[tuple[Any, ...]]:
    """Yield (work, peer, functions, inputs) from a decoded image to final boxes."""
    first = trained.mixtures[0]
    single = replace(first, filters=first.filters[:1], biases=first.biases[:1], mirrored=False)
    # Four levels an octave is a step of 1.19: slightly more levels than dlib's 1.2.
    single_filter = Detector([single], replace(trained.features, levels_per_octave=4))
    yield "1 filter, step 1.2", "dlib", [single_filter.detect, peer], images
    for classes in (1, 20):
        detector = Detector(list(islice(cycle(trained.mixtures), classes)), trained.features)
        count = sum(2 * len(mixture.filters) for mixture in detector.mixtures)

        def run_dlib(image: np.ndarray, count: int = count) -> Any:
            return dlib.simple_object_detector.run_multiple([peer] * count, image, 0)

        yield f"{count} filters", "dlib `run_multiple`", [detector.detect, run_dlib], images
    yield (
        f"{count} filters, the whole ranked list",
        "dlib `run_multiple`",
        [lambda image: detector.detect(image, -math.inf), run_dlib],
        images[:3],
    )


def list_feature_comparisons(
    trained: Detector, images: list[np.ndarray]
) -> Iterator[tuple[Any, ...]]:
    settings = trained.features
    yield "one HOG level", "OpenCV", [compute_hog, compute_opencv_hog], images
    # OpenCV gets its levels ready-made; mixdet resizes its own.
    sizes = compute_level_sizes(500, 375, settings)[:, ::-1].tolist()
    levels = [[cv2.resize(image, size) for size in sizes] for image in images]
    functions = [
        lambda item: build_pyramid(item[0], settings),
        lambda item: [*map(compute_opencv_hog, item)],
    ]
    yield f"pyramid of {len(sizes)} levels", "OpenCV, not resizing", functions, levels
    filters = np.random.default_rng(0).normal(size=(400, ROWS, COLUMNS, 32)).astype(np.float32)
    functions = [
        FilterBank(list(filters), np.zeros(400)).compute_scores,
        lambda item: compute_direct_scores(item, filters),
    ]
    yield (
        "all scores of 400 random filters",
        "float32 matrix product",
        functions,
        [build_pyramid(images[0], settings)],
    )


def time_rescoring(models: Sequence[str], records: Sequence[ImageRecord]) -> Iterator[list[Any]]:
    """Yield each model's latency with and without parts, on test images of its class."""
    for model in models:
        detector = Detector.load(model)
        class_records = (p for p in records if p.split == "test" and detector.labels[0] in p.labels)
        functions = [detector.detect, partial(detector.detect, parts=False)]
        both, first = time_interleaved(
            functions, [*map(read_record_image, islice(class_records, 25))], 1
        )
        yield [detector.labels[0], both, first, both / first]


def compute_opencv_hog(image: np.ndarray) -> np.ndarray:
    height, width = (side // 8 * 8 for side in image.shape[:2])
    descriptor = cv2.HOGDescriptor((width, height), (16, 16), (8, 8), (8, 8), 9)
    return descriptor.compute(image[:height, :width])


def compute_direct_scores(pyramid: Pyramid, filters: np.ndarray) -> list[np.ndarray]:
    """Return the scores of the filter bank's windows, by one matrix product a level."""
    margins = ((ROWS // 2, (ROWS - 1) // 2), (COLUMNS // 2, (COLUMNS - 1) // 2), (0, 0))
    flat, scores = filters.reshape(len(filters), -1).T, []
    for index in range(len(pyramid.level_offsets)):
        level = np.pad(pyramid.get_level(index), margins).astype(np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(level, filters.shape[1:])
        scores.append(windows.reshape(-1, len(flat)) @ flat)
    return scores


def time_commands(model: str, image: Path) -> Iterator[list[Any]]:
    for name, arguments in {
        "--help": ["--help"],
        "detect, one image": ["detect", model, image],
    }.items():
        runs = [measure_command([sys.executable, "-m", "mixdet", *arguments]) for _ in range(6)]
        yield [f"`mixdet {name}`", *np.median(runs[1:], axis=0)[:2].tolist()]
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-m", "mixdet", "detect", model, image]
        usage = measure_command(command, env=os.environ | {"NUMBA_CACHE_DIR": empty})
    yield ["the same on a new machine", usage.wall, usage.cpu]


if __name__ == "__main__":
    main()
