"""mixdet: object detection on a CPU, with mixtures of templates that are trained on boxes."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mixdet.cli.pipeline import detect_files
    from mixdet.detections import Detections
    from mixdet.detector import Detector
    from mixdet.errors import InputError
    from mixdet.io.frames import read_frames
    from mixdet.tracking import Tracker
    from mixdet.training.pipeline import train

__all__ = [
    "Detections",
    "Detector",
    "InputError",
    "Tracker",
    "detect_files",
    "read_frames",
    "train",
]

# Imported on first use: the command line and the Snakefile must start without numpy and numba.
_LAZY_EXPORTS = {
    "Detections": "mixdet.detections:Detections",
    "Detector": "mixdet.detector:Detector",
    "InputError": "mixdet.errors:InputError",
    "Tracker": "mixdet.tracking:Tracker",
    "detect_files": "mixdet.cli.pipeline:detect_files",
    "read_frames": "mixdet.io.frames:read_frames",
    "train": "mixdet.training.pipeline:train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'mixdet' has no attribute {name!r}")
    return resolve_name(_LAZY_EXPORTS[name])
