"""`Detector`: the public interface of a trained model."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from mixdet.box_head.inference import BoxHeadInference
from mixdet.box_head.model import BoxHead
from mixdet.detections import Detections, check_classes
from mixdet.errors import InputError
from mixdet.features.settings import FeatureSettings
from mixdet.io.files import read_bytes
from mixdet.io.frames import FrameReader
from mixdet.io.images import MAX_IMAGE_BYTES, ImageLike, convert_image, count_pages, decode_image
from mixdet.io.urls import get_source_name, is_url
from mixdet.model_file import read_model, write_model
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.postprocessing import NMSOptions, postprocess_detections
from mixdet.modeling.scanner import ScannerInference
from mixdet.tracking import Tracker
from mixdet.utils.threads import limit_blas_threads, limit_thread_budget, map_in_order

type Threshold = float | Mapping[str, float] | None

_SHIPPED_DIRECTORY = Path(__file__).parent / "models"
_SHIPPED_MODELS = ("voc2007", "voc2007-fast", "voc2007-hog", "voc2007-paper")


def find_model_file(model: str | PathLike[str], *, shipped_only: bool = False) -> Path:
    """Return the path `model` if it is a file, or else that of the shipped model of that name."""
    if Path(model).is_file() and not shipped_only:
        return Path(model)
    if str(model) not in _SHIPPED_MODELS:
        names = ", ".join(_SHIPPED_MODELS)
        name = get_source_name(model) if is_url(model) else model
        raise InputError(f"{name}: no such model file. The shipped models are {names}")
    return _SHIPPED_DIRECTORY / f"{model}.h5"


class Detector:
    """Detects the objects of one or more classes. It is thread-safe.

    >>> detections = Detector.load("model.h5").detect("photo.jpg")
    >>> detections.boxes, detections.scores, detections.labels
    """

    def __init__(
        self,
        mixtures: Sequence[Mixture],
        features: FeatureSettings | BoxHead,
        *,
        cache_tokens: bool = False,
    ) -> None:
        """`cache_tokens` stores the backbone's output on disk, for images that are seen again."""
        self._mixtures, self.features, self.cache_tokens = tuple(mixtures), features, cache_tokens
        self.thresholds = {m.label: m.get_default_threshold(parts=True) for m in mixtures}
        """The default score threshold of each class. Assign to an item to change it."""
        self.agnostic_nms = all(m.training.get("agnostic_nms", False) for m in mixtures)
        """Whether NMS is class-agnostic by default. Assign to change it."""
        stored_names = self._mixtures[0].training.get("class_names", ())
        self._class_names = _ReadOnlyList(dict.fromkeys([*stored_names, *self.labels]))
        self.inference = (
            BoxHeadInference(self._mixtures, features, cache_tokens)
            if isinstance(features, BoxHead)
            else ScannerInference(self._mixtures, features, cache_tokens)
        )
        self._subsets: dict[frozenset[str], Detector] = {}

    @classmethod
    def load(cls, model: str | PathLike[str]) -> Detector:
        """Return the detector in the file `model`, or the shipped model of that name."""
        return cls(*read_model(find_model_file(model), is_detector=True))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model file to `path`, with the current `thresholds` and `agnostic_nms`."""
        self.check_options()
        write_model(Path(path), self.mixtures, self.features)

    def export(
        self, path: str | PathLike[str], threshold: Threshold = None, *, precision: str = "int8"
    ) -> None:
        """Write one ONNX file that gives the result of `detect(image, threshold)`.

        `precision` is int8 or float32. A model that scans, tiles or has parts raises `InputError`.
        """
        from mixdet.export import export_model

        thresholds = self.resolve_thresholds(threshold)
        arguments = self._mixtures, self.features, self.class_names, thresholds, precision
        export_model(Path(path), *arguments, agnostic_nms=self.agnostic_nms)

    def __repr__(self) -> str:
        return f"<Detector of {', '.join(self.labels)}>"

    @property
    def mixtures(self) -> tuple[Mixture, ...]:
        """The model of each class, with its entry of `thresholds`, and `agnostic_nms`."""
        mixtures = tuple(m.replace_threshold(self.thresholds.get(m.label)) for m in self._mixtures)
        if all(m.training.get("agnostic_nms", False) == self.agnostic_nms for m in mixtures):
            return mixtures
        metadata = {"agnostic_nms": bool(self.agnostic_nms)}
        return tuple(replace(m, training=m.training | metadata) for m in mixtures)

    @property
    def labels(self) -> list[str]:
        """The names of the classes that are detected. Read-only."""
        return _ReadOnlyList(mixture.label for mixture in self._mixtures)

    @property
    def class_names(self) -> list[str]:
        """The names by class id: the training data's list, with untrained classes. Read-only."""
        return self._class_names

    @property
    def min_sizes(self) -> dict[str, float]:
        """The side in pixels of the smallest square object of each class. Read-only."""
        return _ReadOnlyDict(zip(self.labels, self.inference.min_sizes, strict=True))

    def fits(self, width: int, height: int) -> bool:
        """Return whether an image of `width` x `height` pixels is large enough for an object."""
        return self.inference.fits(width, height)

    def only(self, classes: Iterable[str]) -> Detector:
        """Return a detector that scans only `classes`, with a copy of the current defaults."""
        names = [classes] if isinstance(classes, str) else list(classes)
        check_classes([*names, *self.thresholds], self.labels)
        if not names:
            raise InputError("classes must name at least one class, got an empty list")
        key = frozenset(names)
        if key not in self._subsets:
            first, *others = (mixture for mixture in self._mixtures if mixture.label in key)
            # The first mixture holds the metadata of the whole model.
            digests = self._mixtures[0].training.get("image_digests", "")
            metadata = {"class_names": list(self.class_names), "image_digests": digests}
            selected = [replace(first, training=first.training | metadata), *others]
            features = self.features
            if isinstance(features, BoxHead):
                features = features.add_rivals([m for m in self._mixtures if m.label not in key])
            self._subsets[key] = Detector(selected, features, cache_tokens=self.cache_tokens)
        subset = copy.copy(self._subsets[key])
        subset.thresholds = {name: value for name, value in self.thresholds.items() if name in key}
        subset.agnostic_nms = self.agnostic_nms
        return subset

    def resolve_thresholds(self, threshold: Threshold = None, *, parts: bool = True) -> list[float]:
        """Return the score threshold of each of `labels`: from `threshold`, or else the default.

        Raises `InputError` for an unknown class, or a value that the class's scores cannot have.
        """
        labels = self.labels
        if not isinstance(threshold, Mapping):
            threshold = {} if threshold is None else dict.fromkeys(labels, threshold)
        check_classes([*threshold, *self.thresholds], labels)
        values = list((self._get_default_thresholds(parts=parts) | dict(threshold)).values())
        for mixture, value in zip(self._mixtures, values, strict=True):
            if not isinstance(value, Real) or math.isnan(value):
                raise InputError(f"threshold must be a number, got {value!r} for {mixture.label!r}")
            if mixture.is_calibrated and not (0 <= value <= 1 or value == -math.inf):
                raise InputError(
                    "threshold must be a confidence from 0 to 1, or -inf for all detections, "
                    f"got {value} for {mixture.label!r}"
                )
        return values

    def _get_default_thresholds(self, *, parts: bool) -> dict[str, float]:
        """Return the default threshold by class name, for inference with or without `parts`."""
        mixtures = (m.replace_threshold(self.thresholds.get(m.label)) for m in self._mixtures)
        return {m.label: m.get_default_threshold(parts=parts) for m in mixtures}

    def check_options(self, threshold: Threshold = None, **options: Any) -> None:
        """Raise the `InputError` that `detect` would raise for these options on every image."""
        self._bind_options(threshold, **options)

    def detect(
        self,
        image: ImageLike,
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        min_size: float | None = None,
        parts: bool = True,
        iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
        cores: int | None = None,
    ) -> Detections:
        """Return the objects in `image`: a path, bytes, a file, a Pillow image or an RGB array.

        `threshold` is one score, or a score by class name; the default is `thresholds`, and
        `-math.inf` gives the full ranked list that average precision needs. Only `classes` are
        scanned, down to squares of `min_size` pixels. `parts=False` skips the part rescorer.

        NMS leaves no two boxes of a class, or of any classes if `agnostic_nms`, with an IoU above
        `iou`. Both default to the model's. The best `max_detections` are returned; by default all.
        If neither is given, the full ranked list keeps other classes' boxes at a confidence near 0.

        A model with a box head uses `cores` threads for this one image; by default all.
        """
        detect = self._bind_options(
            threshold,
            classes=classes,
            min_size=min_size,
            parts=parts,
            iou=iou,
            agnostic_nms=agnostic_nms,
            max_detections=max_detections,
        )
        if cores is not None and not (isinstance(cores, Integral) and cores >= 1):
            raise InputError(f"cores must be an integer of at least 1, got {cores!r}")
        with limit_thread_budget(cores):
            return detect(_snapshot_image(image))

    def detect_many(
        self,
        images: Iterable[ImageLike],
        threshold: Threshold = None,
        *,
        cores: int | None = None,
        track: bool | Tracker = False,
        **options: Any,
    ) -> Iterator[Detections]:
        """Yield `detect` of each of `images` in order, computed on `cores` threads (default: all).

        Each item is copied as it is read, so `images` may reuse one buffer. If it raises, the
        results of the earlier items are yielded first. A live `read_frames` is not read ahead.
        `track` adds `track_ids`; pass a `Tracker` instead of True to read its `counts`.
        """
        if isinstance(images, int | str | PathLike):
            name = get_source_name(images)
            raise InputError(f"{name}: detect_many takes a list of images, or read_frames(source)")
        detect = self._bind_options(threshold, **options)
        if isinstance(images, FrameReader):
            results = images.map_frames(
                lambda image, index: replace(detect(lambda: (image, image)), frame_index=index),
                cores,
            )
        else:
            results = map_in_order(detect, map(_snapshot_image, images), cores)
        tracker = Tracker() if track is True else track
        return (tracker.update(result) for result in results) if tracker else results

    def _bind_options(
        self,
        threshold: Threshold,
        *,
        classes: Iterable[str] | None = None,
        min_size: float | None = None,
        parts: bool = True,
        iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
    ) -> Callable[[_ImageSnapshot], Detections]:
        """Validate the options of `detect`, and return the function that detects with them."""
        is_calibrated = all(mixture.is_calibrated for mixture in self._mixtures)
        is_soft = is_calibrated and agnostic_nms is None and iou is None
        agnostic_nms = self.agnostic_nms if agnostic_nms is None else agnostic_nms
        nms_options = NMSOptions(iou, agnostic_nms, max_detections, is_soft)
        detector = self if classes is None else self.only(classes)
        labels = detector.labels
        if isinstance(threshold, Mapping):
            check_classes(list(threshold), self.labels)
            threshold = {name: threshold[name] for name in labels if name in threshold}
        thresholds = detector.resolve_thresholds(threshold, parts=parts)
        by_label = dict(zip(labels, thresholds, strict=True))
        defaults = detector._get_default_thresholds(parts=parts)
        if min_size is not None and not detector.inference.min_size_limit <= min_size < math.inf:
            bound = math.ceil(detector.inference.min_size_limit)
            raise InputError(f"min_size must be at least {bound} pixels and finite, got {min_size}")
        iou = None if iou is None else float(iou)

        @limit_blas_threads()
        def detect_snapshot(snapshot: _ImageSnapshot) -> Detections:
            image, source = snapshot()
            detections = detector.inference.detect_objects(
                image, thresholds, min_size, iou, parts=parts
            )
            detections = postprocess_detections(detections, by_label, defaults, nms_options)
            return replace(detections, classes=self.class_names, image=source)

        return detect_snapshot


type _ImageSnapshot = Callable[[], tuple[np.ndarray, Path | np.ndarray]]
"""Returns an image's pixels and the value for `Detections.image`."""


def _snapshot_image(image: ImageLike) -> _ImageSnapshot:
    """Copy the content that `image` has now. Decoding is left to the returned function."""
    if isinstance(image, str | PathLike) and not isinstance(image, Path) and not is_url(image):
        image = Path(image)  # A subclass of Path, such as a ZIP member's, is kept.
    if isinstance(image, Path) and not is_url(image) and count_pages(path := image) == 1:
        # The path is kept instead of the pixels, so that a list of many results stays small.
        content, source = read_bytes(path, MAX_IMAGE_BYTES), path.absolute()
        return lambda: (decode_image(content, path), source)
    if isinstance(image, bytes):
        return lambda: (decoded := convert_image(image), decoded)
    pixels = convert_image(image)
    pixels = pixels.copy() if pixels is image else pixels
    return lambda: (pixels, pixels)


def _reject_mutation(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "a detector's labels, class_names and min_sizes are read-only; "
        "pass classes= or min_size= to detect(), or modify a copy"
    )


class _ReadOnlyList(list[str]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = append = extend = insert = _reject_mutation
    clear = pop = remove = reverse = sort = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)


class _ReadOnlyDict(dict[str, float]):
    __setitem__ = __delitem__ = __ior__ = setdefault = update = _reject_mutation
    clear = pop = popitem = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)
