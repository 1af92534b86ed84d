"""Multi-object tracking and counting, on trackforge's SORT: a Kalman filter and IoU matching."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np

from mixdet.detections import NO_TRACK_ID, Detections
from mixdet.errors import InputError
from mixdet.ops.boxes import compute_sizes

_MAX_AGE = 30  # The time steps for which a track without a detection is kept.
_MIN_IOU = 0.2
_BOX_MARGIN = 0.3  # Padding per side, as a fraction of the size, so that fast objects overlap.
_INTERVAL_WINDOW = 15


@dataclass
class _Track:
    last_update: int
    track_id: int = NO_TRACK_ID
    label_counts: Counter[str] = field(default_factory=Counter)


class Tracker:
    """Assigns track ids to the detections of one video's frames, and counts the tracks by class.

    Matching uses only boxes, so it works for any kind of score, and survives a change of class.
    A track is confirmed, and gets its id, when it is detected in two consecutive updates.
    """

    def __init__(self) -> None:
        from trackforge import SORT

        self._sort = SORT(max_age=_MAX_AGE, min_hits=1, iou_threshold=_MIN_IOU)
        self._tracks: dict[int, _Track] = {}
        self._expired_counts: Counter[str] = Counter()
        self._intervals: deque[int] = deque(maxlen=_INTERVAL_WINDOW)
        self._frame_index: int | None = None
        self._update_count = self._last_track_id = 0

    @property
    def counts(self) -> dict[str, int]:
        """The number of confirmed tracks so far, by their most frequent class, sorted by name."""
        counts = self._expired_counts + _count_tracks(self._tracks.values())
        return dict(sorted(counts.items()))

    def update(self, detections: Detections, frame_index: int | None = None) -> Detections:
        """Return `detections` with `track_ids`. Call it for every processed frame, in order.

        `frame_index`, by default that of `detections`, is needed if frames are skipped irregularly.
        """
        frame_index = detections.frame_index if frame_index is None else frame_index
        for _ in range(self._count_time_steps(frame_index) - 1):
            self._sort.update([])
        self._update_count += 1
        sizes = np.maximum(compute_sizes(detections.boxes), 1)
        padded = np.hstack(
            [detections.boxes[:, :2] - _BOX_MARGIN * sizes, (1 + 2 * _BOX_MARGIN) * sizes]
        )
        matches = self._sort.update([(box, 1.0, 0) for box in padded.tolist()])
        track_ids = np.full(len(detections), NO_TRACK_ID)
        for row, key in sorted((row, key) for key, *_, row in matches if row is not None):
            track = self._tracks.setdefault(key, _Track(self._update_count))
            if track.track_id == NO_TRACK_ID and track.last_update == self._update_count - 1:
                track.track_id = self._last_track_id = self._last_track_id + 1
            track.last_update = self._update_count
            track.label_counts[detections.labels[row]] += 1
            track_ids[row] = track.track_id
        min_update = self._update_count - _MAX_AGE - 1
        expired_keys = [
            key for key, track in self._tracks.items() if track.last_update < min_update
        ]
        self._expired_counts += _count_tracks([self._tracks.pop(key) for key in expired_keys])
        return replace(detections, track_ids=track_ids)

    def _count_time_steps(self, frame_index: int | None) -> int:
        """Return the time since the last update, in median intervals between updates."""
        previous, self._frame_index = self._frame_index, frame_index
        if frame_index is None or previous is None:
            return 1
        if frame_index <= previous:
            self._frame_index = previous
            raise InputError(
                f"frame_index must be greater than the previous one, {previous}, "
                f"got {frame_index}; use a new Tracker for each video"
            )
        self._intervals.append(interval := frame_index - previous)
        return min(round(interval / median_low(self._intervals)), _MAX_AGE + 2)


def _count_tracks(tracks: Iterable[_Track]) -> Counter[str]:
    """Return the number of confirmed `tracks` by their most frequent class."""
    confirmed = (track for track in tracks if track.track_id != NO_TRACK_ID)
    return Counter(track.label_counts.most_common(1)[0][0] for track in confirmed)
