"""Evaluating a detector, or a table of detections, on one split of a dataset."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.detections import Detections
from mixdet.errors import InputError
from mixdet.evaluate.ap import PrecisionRecallCurve, compute_coco_aps, compute_curves
from mixdet.evaluate.matching import MatchCandidates, find_match_candidates
from mixdet.evaluate.records import apply_exif_orientation, find_training_images, match_image_names
from mixdet.evaluate.table import DetectionTable
from mixdet.io.images import read_image
from mixdet.ops.boxes import MATCH_IOU_THRESHOLD
from mixdet.utils.threads import map_in_order

if TYPE_CHECKING:
    from mixdet.detector import Detector, Threshold

log = logging.getLogger(__name__)

# A list without a score threshold ends in false positives, at a confidence near 0 or, for
# uncalibrated scores, below the SVM margin of -1.
_MIN_TRUNCATED_PRECISION = 0.1
_MIN_TRUNCATED_CONFIDENCE = 0.05
_MIN_TRUNCATED_SVM_SCORE = -0.95
_AP_ROUNDING_ERROR = 1e-9


@dataclass(frozen=True)
class Summary:
    """The metrics of one split. Dictionaries are keyed by the classes that have objects in it."""

    split: str
    images: int
    images_with_detections: int
    iou: float
    """The IoU at which `ap_11_point`, `ap_all_points`, `precision` and `recall` match boxes."""
    ap_11_point: dict[str, float]
    ap_all_points: dict[str, float]
    ap_coco: dict[str, float]
    mean_ap_11_point: float
    mean_ap_all_points: float
    mean_ap_coco: float
    ap50: dict[str, float]
    """The all-point AP at IoU 0.5, whatever `iou` is."""
    map50: float
    thresholds: dict[str, float]
    """The score thresholds for precision and recall. An absent class uses all its detections."""
    precision: dict[str, float]
    """0 if no detection exceeds the threshold."""
    recall: dict[str, float]
    negative_images: int
    """The number of images without objects."""
    flagged_negative_images: int
    """The number of them with a detection above its class's threshold."""
    negative_false_positives: dict[str, int]
    """The number of those detections, by every class that has any."""
    false_positives_per_negative_image: float | None
    """None if there is no negative image."""
    appears_truncated: bool
    """Whether a score threshold appears to have been applied, which makes each AP a lower bound."""
    objects: dict[str, int]
    """Difficult objects are not counted."""
    detections: dict[str, int]
    unscored_by_split: dict[str, int]
    """Detections in the images of other splits; under "unknown", those outside the dataset."""
    unscored_by_class: dict[str, int]
    """Detections of classes that have no objects in this split."""
    held_out: bool | None
    """Whether the model was trained on none of the scored images; None if that is unknown."""
    training_images: int | None
    """The number of scored images that the model was trained on; None if that is unknown."""
    excluded_training_images: int
    """The number of images of the split that were not scored because of training on them."""
    min_map50: float | None
    passed: bool | None
    """Whether `map50` reaches `min_map50`; None without one. Training images make it False, except
    in split train, where they are intended."""


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The EXIF-oriented records of one split, and a table of detections under their names."""

    split: str
    records: Sequence[ImageRecord]
    table: DetectionTable
    thresholds: Mapping[str, float]
    is_complete: bool = False
    """Whether `table` is known to have no score threshold applied."""
    unscored_by_split: dict[str, int] = field(default_factory=dict)
    training_images: int | None = None
    excluded_training_images: int = 0
    iou: float = MATCH_IOU_THRESHOLD
    min_map50: float | None = None

    @classmethod
    def from_table(
        cls,
        dataset: Sequence[ImageRecord],
        table: DetectionTable,
        split: str | None = None,
        *,
        skip_unknown: bool = False,
    ) -> Evaluation:
        """Evaluate `table`, whose images are paths, file names or stems from any split."""
        split, records = choose_split(dataset, split)
        records_by_image = match_image_names(table.images, dataset, skip_unknown=skip_unknown)
        table, omitted_counts = _filter_by_split(table, records_by_image, split)
        _get_scored_classes(records, set(table.labels), split)
        records = [apply_exif_orientation(record) for record in records]
        return cls(split, records, table, {}, unscored_by_split=omitted_counts)

    @classmethod
    def from_detections(
        cls,
        records: Sequence[ImageRecord],
        detections: Iterable[Detections],
        thresholds: Mapping[str, float],
        split: str,
    ) -> Evaluation:
        """Evaluate `detections`, one unthresholded result per item of `records`."""
        names = [record.name for record in records]
        table = DetectionTable.from_detections(zip(names, detections, strict=True))
        records = [apply_exif_orientation(record) for record in records]
        return cls(split, records, table, thresholds, is_complete=True)

    @cached_property
    def candidates(self) -> MatchCandidates:
        labels, min_iou = _get_labelled_classes(self.records), min(self.iou, MATCH_IOU_THRESHOLD)
        return find_match_candidates(self.records, self.table, labels, min_iou)

    @cached_property
    def curves(self) -> dict[str, PrecisionRecallCurve]:
        return compute_curves(self.candidates, self.iou)

    def get_threshold(self, label: str) -> float:
        return self.thresholds.get(label, -math.inf)

    def _select_detections(self, image_names: Collection[str]) -> DetectionTable:
        """Return the detections in `image_names` that score above their class's threshold."""
        table = self.table[np.array([name in image_names for name in self.table.images], bool)]
        return table[table.scores > [self.get_threshold(label) for label in table.labels]]

    def _reaches_map50(self, map50: float) -> bool | None:
        """Return `Summary.passed` for this `map50`."""
        if self.min_map50 is None:
            return None
        is_leaked = bool(self.training_images) and self.split != "train"
        return not is_leaked and map50 >= self.min_map50 - _AP_ROUNDING_ERROR

    @cached_property
    def summary(self) -> Summary:
        curves, detections = self.curves, Counter(self.table.labels)
        objects = {label: len(curve.object_boxes) for label, curve in curves.items()}
        thresholds = {label: self.get_threshold(label) for label in curves}
        counts = {label: curves[label].count_positives(thresholds[label]) for label in curves}
        ap_11_point = {label: curve.ap_11_point for label, curve in curves.items()}
        ap_all_points = {label: curve.ap_all_points for label, curve in curves.items()}
        ap_coco = compute_coco_aps(self.candidates)
        is_default_iou = self.iou == MATCH_IOU_THRESHOLD
        curves50 = (
            curves if is_default_iou else compute_curves(self.candidates, MATCH_IOU_THRESHOLD)
        )
        ap50 = {label: curve.ap_all_points for label, curve in curves50.items()}
        # An ignore region stands for an object whose annotation could not be used.
        negatives = {r.name for r in self.records if not (r.labels or len(r.ignore_regions))}
        false_positives = self._select_detections(negatives)
        return Summary(
            split=self.split,
            images=len(self.records),
            images_with_detections=len(set(self.table.images)),
            iou=self.iou,
            ap_11_point=ap_11_point,
            ap_all_points=ap_all_points,
            ap_coco=ap_coco,
            mean_ap_11_point=fmean(ap_11_point.values()),
            mean_ap_all_points=fmean(ap_all_points.values()),
            mean_ap_coco=fmean(ap_coco.values()),
            ap50=ap50,
            map50=fmean(ap50.values()),
            thresholds={key: value for key, value in thresholds.items() if math.isfinite(value)},
            precision={label: tp / max(tp + fp, 1) for label, (tp, fp) in counts.items()},
            recall={label: tp / objects[label] for label, (tp, _) in counts.items()},
            negative_images=len(negatives),
            flagged_negative_images=len(set(false_positives.images)),
            negative_false_positives=dict(Counter(false_positives.labels).most_common()),
            false_positives_per_negative_image=(
                len(false_positives.scores) / len(negatives) if negatives else None
            ),
            appears_truncated=not self.is_complete and _appears_truncated(curves50.values()),
            objects=objects,
            detections={label: detections[label] for label in objects},
            unscored_by_split=self.unscored_by_split,
            unscored_by_class={key: detections[key] for key in sorted(detections.keys() - objects)},
            held_out=None if self.training_images is None else not self.training_images,
            training_images=self.training_images,
            excluded_training_images=self.excluded_training_images,
            min_map50=self.min_map50,
            passed=self._reaches_map50(fmean(ap50.values())),
        )


def check_scoring_options(iou: float, min_map50: float | None) -> None:
    """Raise an InputError unless `iou` is in (0, 1] and `min_map50` is None or in [0, 1]."""
    if not 0 < iou <= 1:
        raise InputError(f"iou must be above 0 and at most 1, got {iou}")
    if min_map50 is not None and not 0 <= min_map50 <= 1:
        raise InputError(f"min_map50 must be from 0 to 1, got {min_map50}")


def score_detector(
    detector: Detector,
    pictures: Sequence[ImageRecord],
    *,
    iou: float = MATCH_IOU_THRESHOLD,
    min_map50: float | None = None,
    threshold: Threshold = None,
    nms_iou: float | None = None,
    agnostic_nms: bool | None = None,
    max_detections: int | None = None,
    cores: int | None = None,
) -> Summary:
    """Return the metrics of `detector` on all the image records `pictures`, matched at `iou`.

    `threshold` and the NMS options are those of `Detector.detect`, whose `iou` is `nms_iou` here.
    """
    check_scoring_options(iou, min_map50)
    detector = replace_defaults(detector, threshold, agnostic_nms)
    splits = {record.split for record in pictures}
    split = splits.pop() if len(splits) == 1 else "all"
    detections = detect_unthresholded(
        detector, pictures, split, cores, iou=nms_iou, max_detections=max_detections
    )
    evaluation = Evaluation.from_detections(pictures, detections, detector.thresholds, split)
    evaluation = replace(evaluation, iou=iou, min_map50=min_map50)
    if (trained_on := find_training_images(detector.mixtures, pictures)) is None:
        return evaluation.summary
    if trained_on:
        log.warning("not held out: the model was trained on %d of the images", len(trained_on))
    return replace(evaluation, training_images=len(trained_on)).summary


def replace_defaults(
    detector: Detector, threshold: Threshold, agnostic_nms: bool | None
) -> Detector:
    """Return a copy of `detector` with these defaults, which also order class-agnostic NMS."""
    result = copy.copy(detector)
    result.thresholds = dict(
        zip(detector.labels, detector.resolve_thresholds(threshold), strict=True)
    )
    result.agnostic_nms = detector.agnostic_nms if agnostic_nms is None else agnostic_nms
    return result


def evaluate_held_out(
    detector: Detector,
    dataset: Sequence[ImageRecord],
    split: str | None,
    cores: int | None,
    track_progress: Callable[[Iterator[Detections], int], Iterator[Detections]],
    **options: Any,
) -> Evaluation:
    """Run `detector` on `split`, without its training images unless `split` is "train" or "all".

    The result has no records if the other images have no object of the detector's classes.
    `options` go to `Detector.detect`.
    """
    trained_on = find_training_images(detector.mixtures, dataset)
    excluded = trained_on if trained_on and split not in ("train", "all") else set()
    split, candidates = choose_split(dataset, split)
    records = [record for record in candidates if record not in excluded]
    excluded_count = len(candidates) - len(records)
    detections: Iterable[Detections] = ()
    if excluded_count and set(detector.labels).isdisjoint(_get_labelled_classes(records)):
        records = []
    else:
        detections = track_progress(
            detect_unthresholded(detector, records, split, cores, **options), len(records)
        )
    return replace(
        Evaluation.from_detections(records, detections, detector.thresholds, split),
        training_images=None if trained_on is None else len(trained_on.intersection(records)),
        excluded_training_images=excluded_count,
    )


def summarise(
    dataset: Sequence[ImageRecord],
    table: DetectionTable,
    split: str | None = None,
    *,
    iou: float = MATCH_IOU_THRESHOLD,
    min_map50: float | None = None,
    skip_unknown: bool = False,
) -> Summary:
    """Return the metrics of `table`, whose images are paths, file names or stems, on `split`."""
    check_scoring_options(iou, min_map50)
    evaluation = Evaluation.from_table(dataset, table, split, skip_unknown=skip_unknown)
    return replace(evaluation, iou=iou, min_map50=min_map50).summary


def detect_unthresholded(
    detector: Detector,
    records: Sequence[ImageRecord],
    split: str,
    cores: int | None,
    **options: Any,
) -> Iterator[Detections]:
    """Yield the detections in each of `records`, unthresholded for the classes that they contain.

    Other classes are scanned only where they matter: in images without objects, and if they can
    displace a detection. `options` go to `Detector.detect`.
    """
    scored_classes = _get_scored_classes(records, detector.labels, split)
    thresholds = dict.fromkeys(scored_classes, -math.inf)
    do_classes_compete = detector.agnostic_nms or options.get("max_detections")
    subset = detector if do_classes_compete else detector.only(scored_classes)

    def detect_all(record: ImageRecord) -> Detections:
        selected = subset if record.labels else detector
        return replace(selected.detect(read_image(record.path), thresholds, **options), image=None)

    return map_in_order(detect_all, records, cores)


def choose_split(
    dataset: Sequence[ImageRecord], requested: str | None
) -> tuple[str, list[ImageRecord]]:
    """Return a split's name and records. The default is "test" or, without one, "all"."""
    splits = list(dict.fromkeys(record.split for record in dataset))
    split = requested or ("test" if "test" in splits else "all")
    records = [record for record in dataset if split in (record.split, "all")]
    if not records:
        raise InputError(f"no images in split {split}; choose from {', '.join([*splits, 'all'])}")
    return split, records


def _get_scored_classes(
    records: Sequence[ImageRecord], detected: Iterable[str], split: str
) -> list[str]:
    """Return the `detected` classes that have objects. Raise an InputError if none has."""
    labelled, detected = _get_labelled_classes(records), sorted(detected)
    if not labelled:
        raise InputError(f"split {split} has no labelled objects, so AP is undefined")
    common = sorted({*detected} & {*labelled})
    if detected and not common:
        raise InputError(
            f"no detected class ({', '.join(detected)}) "
            f"is a class of split {split} ({', '.join(labelled)})"
        )
    return common


def _get_labelled_classes(records: Sequence[ImageRecord]) -> list[str]:
    """Return the sorted classes that have an object that is not difficult."""
    labels = (compress(record.labels, (~record.difficult).tolist()) for record in records)
    return sorted(set(chain.from_iterable(labels)))


def _appears_truncated(curves: Collection[PrecisionRecallCurve]) -> bool:
    """Return whether objects are missed while the list ends at a high precision and score."""
    scores = np.concatenate([curve.scores for curve in curves])
    is_confidence = ((scores >= 0) & (scores <= 1)).all()
    if (scores < (_MIN_TRUNCATED_CONFIDENCE if is_confidence else _MIN_TRUNCATED_SVM_SCORE)).any():
        return False
    counts = [(*curve.count_positives(-math.inf), len(curve.object_boxes)) for curve in curves]
    tp, fp, object_count = np.sum(counts, axis=0)
    return bool(tp < object_count and tp >= _MIN_TRUNCATED_PRECISION * (tp + fp))


def _filter_by_split(
    table: DetectionTable, records_by_image: Mapping[str, ImageRecord], split: str
) -> tuple[DetectionTable, dict[str, int]]:
    """Return the rows of `split`, renamed to their records, and other splits' row counts."""
    split_names = {
        image: record.name
        for image, record in records_by_image.items()
        if split in (record.split, "all")
    }
    names = np.array([split_names.get(image, "") for image in table.images], dtype=object)
    is_kept = names.astype(bool)
    omitted_counts = Counter(
        records_by_image[image].split if image in records_by_image else "unknown"
        for image in table.images[~is_kept]
    )
    if omitted_counts and not is_kept.any():
        raise InputError(
            f"all detections are in {' and '.join(omitted_counts)} images, none in split {split}; "
            "see --split"
        )
    return replace(table, images=names)[is_kept], dict(omitted_counts)
