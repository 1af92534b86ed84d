from collections import Counter

import numpy as np
import pytest

import mixdet
from mixdet import Detections, InputError, Tracker
from mixdet.data.conveyor import Conveyor
from mixdet.ops.boxes import compute_iou


def create_detections(*positions, label="cat", score=0.9):
    """Return a 40-pixel square at each x of `positions`."""
    boxes = np.array([[x, 0, x + 40, 40] for x in positions], float).reshape(-1, 4)
    return Detections(boxes, np.full(len(boxes), score), [label] * len(boxes))


def collect_track_ids(tracker, frames):
    return [tracker.update(detections).track_ids.tolist() for detections in frames]


@pytest.mark.parametrize("score", [0.9, 0.01, -0.8, 3.0])
def test_update_confirms_on_second_frame_at_any_score(score):
    frames = [create_detections(*xs, score=score) for xs in [(0,), (200, 10), (20, 210), (), (40,)]]
    assert collect_track_ids(tracker := Tracker(), frames) == [[-1], [-1, 1], [1, 2], [], [1]]
    assert tracker.counts == {"cat": 2}


def test_counts_ignore_flickers_and_use_majority_class():
    collect_track_ids(tracker := Tracker(), [create_detections(300), create_detections()] * 5)
    assert tracker.counts == {}
    frames = [create_detections(0, label=label) for label in ["cat", "dog", "dog", "dog", "cat"]]
    assert collect_track_ids(tracker, frames)[1:] == [[1]] * 4
    assert tracker.counts == {"dog": 1}


def test_update_predicts_across_dropped_frames():
    tracker = Tracker()
    for index in [*range(10), 18]:  # Each object moves to where its neighbour was last.
        detections = tracker.update(create_detections(10 * index, 10 * index + 90), index)
    assert detections.track_ids.tolist() == [1, 2]


def test_update_forgets_expired_tracks_but_counts_them():
    tracker = Tracker()
    for index in range(1000):
        tracker.update(create_detections(index // 2 * 100))
    assert tracker.counts == {"cat": 500}
    assert len(tracker._tracks) < 20


def test_update_rejects_an_earlier_frame():
    (tracker := Tracker()).update(create_detections(), 5)
    with pytest.raises(InputError, match="previous one, 5, got 0"):
        tracker.update(create_detections(), 0)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    directory = tmp_path_factory.mktemp("belt")
    Conveyor(40, seed=0, speed=130).write_dataset(directory)
    return mixdet.train(directory, features="hog", components=1, cores=1, quiet=True)


@pytest.mark.parametrize(
    ("seed", "speed", "spacing", "stride"), [(1, 10, 8, 1), (2, 5, 30, 4), (3, 28, 80, 1)]
)
def test_detect_many_counts_a_conveyor_exactly(detector, tmp_path, seed, speed, spacing, stride):
    conveyor, tracker, pairs = (
        Conveyor(8, seed=seed, speed=speed, spacing=spacing),
        Tracker(),
        set(),
    )
    conveyor.write_video(tmp_path / "belt.mp4")
    frames = mixdet.read_frames(tmp_path / "belt.mp4", stride)
    for detections in detector.detect_many(frames, track=tracker, cores=2):
        confirmed = detections[detections.track_ids > 0]
        ious = compute_iou(confirmed.boxes, conveyor.render_frame(detections.frame_index).boxes)
        pairs |= set(zip(ious.argmax(axis=1), confirmed.track_ids, strict=True))
    assert tracker.counts == Counter(conveyor.labels)
    object_indices, track_ids = map(sorted, zip(*pairs, strict=True))
    assert (object_indices, track_ids) == (list(range(8)), list(range(1, 9)))
