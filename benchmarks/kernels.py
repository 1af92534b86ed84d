"""The latency of detection's stages, and the kernels' throughput against the core's peak."""

import math
from functools import partial
from pathlib import Path

import click
import numpy as np
from timing import measure_matmul_gflops, print_table, time_interleaved, use_one_thread

from mixdet import Detector
from mixdet.features import hog
from mixdet.features.pyramid import build_pyramid
from mixdet.io.images import read_image
from mixdet.modeling import fft_correlation
from mixdet.modeling.fft_correlation import (
    BLOCK_BATCH_SIZE,
    FFT_BLOCK_SIZE,
    FFTWorkspace,
    pack_levels,
)
from mixdet.native.simd import SIMD_WIDTH
from mixdet.training.svm.coordinate_descent import compute_dot_products

# The usual count for a real transform of n points: 2.5 n log2 n.
FFT_OPERATIONS = 2.5 * FFT_BLOCK_SIZE**2 * math.log2(FFT_BLOCK_SIZE**2)
PRODUCT_OPERATIONS = 8 * FFT_BLOCK_SIZE * (FFT_BLOCK_SIZE // 2 + 1) * hog.HOG_CHANNELS
# Differences and energies 15, strongest colour 9, orientation 28, root 1, vote 8, normalising 8.
PIXEL_OPERATIONS = 69


@click.command()
@click.argument("image_path", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="voc2007-paper")
def main(image_path: Path, model: str) -> None:
    use_one_thread()
    image, full_detector = read_image(image_path), Detector.load(model)
    settings = full_detector.features
    pyramid = build_pyramid(image, settings)
    rows = []
    for detector in (Detector(full_detector.mixtures[:1], settings), full_detector):
        stages = [
            lambda pixels: build_pyramid(pixels, settings),
            lambda _, d=detector: d.inference.detect_in_pyramid(
                pyramid, min(d.thresholds.values())
            ),
        ]
        rows.append([len(detector.labels), *time_interleaved(stages, [image], 20)])
    print_table(["classes", "pyramid, ms", "scan and NMS, ms"], rows)

    strip, workspace = pack_levels(pyramid, 12, 12), FFTWorkspace.allocate_buffers()
    transform = partial(
        fft_correlation.transform_blocks,
        pyramid.cells,
        strip.cells,
        strip.block_starts[:BLOCK_BATCH_SIZE],
    )
    tiles, filters = (
        transform(),
        fft_correlation.transform_filters([np.ones((6, 10, hog.HOG_CHANNELS))] * SIMD_WIDTH, 1),
    )
    planes, level = hog.to_planes(image), pyramid.get_level(0).copy()
    windows, weights = np.ones((6000, 2240), np.uint8), np.ones((1, 2240), np.float32)
    kernels = {
        "HOG of one level": (
            lambda _: hog.fill_cells(planes, hog.CELL_SIZE, 255.0, 0.5, level),
            PIXEL_OPERATIONS * planes[0].size,
        ),
        "forward transform of 6 tiles": (
            lambda _: transform(),
            BLOCK_BATCH_SIZE * hog.HOG_CHANNELS * FFT_OPERATIONS,
        ),
        f"products and half the inverse, 6 tiles by {SIMD_WIDTH} filters": (
            lambda _: fft_correlation.correlate_spectra(tiles, filters, workspace),
            BLOCK_BATCH_SIZE * SIMD_WIDTH * (PRODUCT_OPERATIONS + FFT_OPERATIONS / 2),
        ),
        "solver's products, 6,000 windows": (
            lambda _: compute_dot_products(weights, windows, np.zeros(len(windows), int)),
            2 * windows.size,
        ),
    }
    peak = measure_matmul_gflops()
    times = time_interleaved([run for run, _ in kernels.values()], [None], 50)
    rates = [count / time / 1e6 for (_, count), time in zip(kernels.values(), times, strict=True)]
    shares = [f"{rate / peak:.0%}" for rate in rates]
    print_table(
        ["kernel", "ms", "Gop/s", f"of {peak:.0f} GFLOP/s"],
        zip(kernels, times, rates, shares, strict=True),
    )


if __name__ == "__main__":
    main()
