"""Matching detections to objects, and the HDF5 files of detections and precision-recall curves."""

from dataclasses import fields
from pathlib import Path

from mixdet.data.records import load_index
from mixdet.evaluate.ap import PrecisionRecallCurve, precision_recall
from mixdet.evaluate.table import DetectionTable
from mixdet.utils import hdf5


def evaluate_class(
    *, index: Path, detections: Path, label: str, splits: list[str], curve: Path
) -> None:
    result = precision_recall(load_index(index, splits), load_detections(detections), label)
    hdf5.save_artifact(
        curve, "curve", {key.name: getattr(result, key.name) for key in fields(result)}
    )


def load_curve(path: Path) -> PrecisionRecallCurve:
    return PrecisionRecallCurve(**hdf5.load_artifact(path, "curve"))


def save_detections(path: Path, table: DetectionTable) -> None:
    hdf5.save_artifact(path, "detections", vars(table))


def load_detections(path: Path) -> DetectionTable:
    return DetectionTable(**hdf5.load_artifact(path, "detections"))
