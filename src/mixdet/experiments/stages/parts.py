"""The part rescorer: a mixture's proposals, the linear part models, and rescoring."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mixdet.data.records import load_index
from mixdet.evaluate.devkit import write_results
from mixdet.evaluate.table import DetectionTable
from mixdet.experiments.stages.evaluation import save_detections
from mixdet.features.sources import open_model_pyramids, read_record_image
from mixdet.model_file import read_model, write_model
from mixdet.modeling.inference import detect_from_proposals
from mixdet.modeling.part_rescoring import get_part_rescorer, rescore_proposals
from mixdet.modeling.proposals import generate_proposals
from mixdet.modeling.templates import TemplateBank
from mixdet.training.parts.linear_svm import PartConfig, train_part_models
from mixdet.training.parts.samples import (
    load_proposals,
    save_placed_samples,
    save_proposals,
    select_classification_windows,
)
from mixdet.utils import hdf5, seeding


def propose_split(
    *, index: Path, shards: list[Path], model: Path, split: str, proposals: Path
) -> None:
    """Write the `proposals` of the mixture in `model` for every image of `split`."""
    (mixture,), features = read_model(model)
    templates = TemplateBank.from_mixture(mixture, features.channels)
    by_image = [
        generate_proposals(
            mixture,
            pyramid,
            templates.bank.find_windows(pyramid, mixture.min_score),
            templates.anchor_offsets,
        )
        for pyramid in map(open_model_pyramids(features, shards), load_index(index, [split]))
    ]
    save_proposals(proposals, by_image)


def sample_split_windows(
    *,
    index: Path,
    shards: list[Path],
    model: Path,
    label: str,
    splits: list[str],
    seed: int,
    windows: Path,
) -> None:
    """Write the fixed `windows` on which part rescorers are scored as classifiers."""
    (mixture,), features = read_model(model)
    templates, pyramids = (
        TemplateBank.from_mixture(mixture, features.channels),
        open_model_pyramids(features, shards),
    )
    rng = seeding.create_rng(seed, "windows", label)
    by_image = [
        select_classification_windows(record, label, pyramids(record), templates, rng)
        for record in load_index(index, splits)
    ]
    save_proposals(windows, by_image)


def add_part_models(
    *,
    index: Path,
    root_model: Path,
    proposals: list[Path],
    label: str,
    splits: list[str],
    seed: int,
    settings: PartConfig,
    model: Path,
    objects: Path,
) -> None:
    """Write `model`: `root_model` with linear part models trained on its `proposals`."""
    (mixture,), features = read_model(root_model)
    records = [record for split in splits for record in load_index(index, [split])]
    by_image = [item for path in proposals for item in load_proposals(path)]
    rng = seeding.create_rng(seed, "parts", label)
    rescorer, placements = train_part_models(
        records, by_image, mixture, features.channels, settings, rng
    )
    save_placed_samples(objects, placements)
    write_model(model, [replace(mixture, part_rescorer=rescorer)], features)


def rescore_split(
    *,
    index: Path,
    model: Path,
    proposals: Path,
    windows: Path,
    split: str,
    detections: Path,
    devkit: Path,
    classified: Path,
) -> None:
    """Write the `detections` from stored `proposals`, and the scores of the fixed `windows`."""
    (mixture,), _ = read_model(model)
    by_image, scores, is_object, gain = [], [], [], get_part_rescorer(mixture).gain
    for record, candidates, samples in zip(
        load_index(index, [split]), load_proposals(proposals), load_proposals(windows), strict=True
    ):
        image, count = read_record_image(record), len(samples.scores)
        by_image.append(
            (record.name, detect_from_proposals(mixture, image, candidates, mixture.min_score))
        )
        scores.append(rescore_proposals(mixture, image, samples, count).combine_scores(gain))
        is_object += [mixture.label in record.labels] * count
    table = DetectionTable.from_detections(by_image)
    save_detections(detections, table)
    write_results(devkit, table, mixture.label)
    columns = {"scores": np.concatenate(scores), "is_object": np.array(is_object, bool)}
    hdf5.save_artifact(classified, "classified", columns)
