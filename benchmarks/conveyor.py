"""Tracking on a synthetic conveyor: exact counts and id switches, by speed and dropped frames.

python benchmarks/conveyor.py
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import print_table

import mixdet
from mixdet.data.conveyor import Conveyor
from mixdet.ops.boxes import compute_iou

OBJECT_COUNT, SPEED = 12, 4
SPACINGS_BY_SEED = {11: 8, 12: 8, 13: 15, 14: 30, 15: 30, 16: 80}
FRAME_INTERVALS = [(1, 1), (2, 2), (4, 4), (6, 6), (8, 8), (10, 10), (1, 3), (1, 6), (3, 8)]


def detect_in_conveyor(detector, conveyor):
    """Return each frame's detections, with the index of the object that each one overlaps most."""
    frames = map(conveyor.render_frame, range(conveyor.frame_count))
    results = ((replace(detector.detect(image), image=None), boxes) for image, boxes in frames)
    return [(result, compute_iou(result.boxes, boxes).argmax(axis=1)) for result, boxes in results]


def score_tracking(conveyor, frames, low, high):
    """Return whether the counts are exact, and the id switches, at intervals of `low` to `high`."""
    tracker, pairs = mixdet.Tracker(), set()
    indices = np.cumsum(np.random.default_rng(0).integers(low, high + 1, len(frames)))
    for index in indices[indices < len(frames)].tolist():
        detections, object_indices = frames[index]
        track_ids = tracker.update(detections, index).track_ids
        pairs |= set(zip(object_indices[track_ids > 0], track_ids[track_ids > 0], strict=True))
    return tracker.counts == Counter(conveyor.labels), len(pairs) - len(dict(pairs))


def main():
    with TemporaryDirectory() as directory:
        Conveyor(40, seed=0, speed=130).write_dataset(Path(directory))
        detector = mixdet.train(directory, features="hog", quiet=True)
    conveyors = [
        Conveyor(OBJECT_COUNT, seed=seed, speed=SPEED, spacing=spacing)
        for seed, spacing in SPACINGS_BY_SEED.items()
    ]
    runs = [(conveyor, detect_in_conveyor(detector, conveyor)) for conveyor in conveyors]
    rows = []
    for low, high in FRAME_INTERVALS:
        exact_count, switch_count = np.sum([score_tracking(*run, low, high) for run in runs], 0)
        motion = " to ".join(str(SPEED * interval) for interval in sorted({low, high}))
        rows.append([motion, f"{exact_count} of {len(runs)}", switch_count])
    print_table(["pixels per processed frame", "exact counts", "id switches"], rows)


if __name__ == "__main__":
    main()
