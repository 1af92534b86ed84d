"""Measuring a detector's latency on this machine, for `mixdet info` and `mixdet train`."""

import time
from collections.abc import Sequence
from statistics import median

import numpy as np

from mixdet.detector import Detector

TIMED_IMAGE_COUNT = 3


def measure_latency(detector: Detector, images: Sequence[np.ndarray]) -> float:
    """Return the median CPU milliseconds of `detector` for one of `images`, on one thread."""
    durations = []
    for image in [images[0], *images]:  # The first call loads the graphs or kernels.
        start = time.thread_time()
        detector.detect(image, cores=1)
        durations.append(time.thread_time() - start)
    return 1000 * median(durations[1:])
