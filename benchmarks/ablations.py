"""Ablations of `mixdet train` on val, and its test AP by the number of training images.

    python benchmarks/ablations.py stages OUT DATA...
    python benchmarks/ablations.py image-counts DATA

In `stages`, one network per dataset is trained on train alone, and kept in OUT. Every row then has
its own mixtures, and is calibrated on val, which biases all rows equally.
"""

import math
import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import click
import numpy as np
from scipy.special import softmax
from timing import print_table, use_one_thread

from mixdet.box_head.descriptors import CHANNEL_COUNT, HOG_SPAN, pool_boxes
from mixdet.box_head.layers import Parameters, apply_linear
from mixdet.box_head.model import Classifier
from mixdet.box_head.network import run_dense_head
from mixdet.box_head.sampling import build_mipmap
from mixdet.box_head.scoring import FEATURE_NAMES, score_proposals
from mixdet.data.duplicates import near_duplicates
from mixdet.data.splits import create_validation_split
from mixdet.evaluate.summary import Evaluation
from mixdet.features.sources import read_record_image
from mixdet.training.box_head import fit
from mixdet.training.box_head.calibration import calibrate_classes
from mixdet.training.box_head.examples import (
    ZERO_POINT,
    BoxExamples,
    collect_examples,
    fit_projection,
)
from mixdet.training.box_head.optimisation import NetworkTrainer
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.box_head.view_cache import ViewCache, build_view_cache
from mixdet.training.config import FEATURE_TYPES, TrainingConfig
from mixdet.training.executor import ProgressExecutor
from mixdet.training.fit import fit_detector
from mixdet.training.task import create_plan, create_task, find_trainable_classes
from mixdet.training.thresholds import compute_val_metrics

MIXTURE_SETTINGS = {
    "one component": {"components": 1},
    "components by aspect ratio": {"measure": "ar"},
    "6 parts": {"parts": 6},
}
EXECUTOR = ProgressExecutor(1)
MIN_CLASS_PROBABILITY = 0.003


def average_metrics(by_class: Sequence[dict]) -> np.ndarray:
    """Return the all-point mAP50 and the mAP50-95, over the classes that val has."""
    return np.mean([[row["ap"], row["ap_coco"]] for row in by_class if row["ap"] is not None], 0)


def score_mixtures(plan: BoxHeadPlan, views: ViewCache, examples: list[BoxExamples]) -> np.ndarray:
    mixtures = fit.train_mixtures(plan, views, examples, ["train"], "", EXECUTOR)
    mixtures, _ = fit.calibrate_on_val(plan, views, examples, mixtures, EXECUTOR)
    return average_metrics([mixture.training["held_out"] for mixture in mixtures])


def score_dense_classes(
    plan: BoxHeadPlan, views: ViewCache, examples: list[BoxExamples], parameters: Parameters
) -> np.ndarray:
    """Score the proposals with the class layer of the training loss, instead of the mixtures."""
    val, by_view = plan.get_validation_samples(), {item.view: item for item in examples}
    count, candidates = len(plan.labels), []
    # Its descriptors are the class probabilities. It has no rival, box regression or prototype.
    classifier = Classifier(
        templates=2 * np.eye(count, count + 1),
        biases=np.zeros(count + 1),
        template_indices=np.arange(count)[:, None],
        rival_indices=np.array([count]),
        min_scores=np.full(count, 2 * MIN_CLASS_PROBABILITY),
        box_weights=np.zeros((count + 3, 4 * count)),
        prototypes=np.zeros((count + 1, count)),
    )
    for view in val:
        pixels, proposals = views.read_pixels(view), by_view[view].proposals
        tokens = views.read_tokens(view).astype(np.float32)
        trunk = run_dense_head(parameters, tokens, build_mipmap(pixels)).trunk
        logits = pool_boxes(apply_linear(parameters, "classes", trunk), proposals.boxes, 1, 0.4)
        probabilities = softmax(logits[:, 0, 0], axis=1)
        found = score_proposals(classifier, proposals, probabilities, probabilities)
        found.features[:, FEATURE_NAMES.index("rival")] = 0
        candidates.append(found)
    _, table = calibrate_classes(val, plan.labels, candidates)
    return average_metrics([compute_val_metrics(val, [], table, c, 0.5) for c in plan.labels])


def remove_hog(examples: BoxExamples) -> BoxExamples:
    descriptors = examples.descriptors.copy()
    descriptors.reshape(-1, CHANNEL_COUNT)[:, HOG_SPAN] = ZERO_POINT
    return replace(examples, descriptors=descriptors)


def run_ablations(data: Path, directory: Path) -> Iterator[tuple[str, np.ndarray]]:
    plan = create_task(data, TrainingConfig()).plan
    views = build_view_cache(plan, directory / "views", EXECUTOR)
    trainer = NetworkTrainer(plan, views, fit.load_pretrained_parameters(plan), directory, EXECUTOR)
    stop = round(fit.STEP_FRACTION_BEFORE_REFIT * plan.step_count)
    parameters = trainer.train_until(stop, plan.get_samples("train"), fit.TRAINING_STEP)
    parameters |= fit_projection(plan, views)
    head = fit.create_head(plan, parameters)
    examples = collect_examples(plan, views, head, EXECUTOR, refit=False)
    yield "the defaults", score_mixtures(plan, views, examples)
    unrefined = replace(head, refinement_count=0)
    dense_examples = collect_examples(plan, views, unrefined, EXECUTOR, refit=False)
    yield "no refiner", score_mixtures(plan, views, dense_examples)
    with patch.object(fit, "_STEP_FRACTIONS", [0.0]):
        yield "no box regression by class", score_mixtures(plan, views, examples)
    yield "no HOG", score_mixtures(plan, views, list(map(remove_hog, examples)))
    yield "the dense head's class scores", score_dense_classes(plan, views, examples, parameters)
    for name, fields in MIXTURE_SETTINGS.items():
        changed = replace(plan, config=replace(plan.config, **fields))
        vars(changed).update(tiles=plan.tiles, mosaics=plan.mosaics)  # Examples refer to these.
        yield name, score_mixtures(changed, views, examples)


@click.group()
def main() -> None:
    use_one_thread()


@main.command("stages")
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.argument("sets", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def compare_stages(out: Path, sets: Sequence[Path]) -> None:
    """Print the mAP50-95 of each dataset, and the means of that and of mAP50."""
    results = [dict(run_ablations(data, out / data.name)) for data in sets]
    by_row = {name: np.array([result[name] for result in results]) for name in results[0]}
    rows = (
        [name, *(f"{value:.3f}" for value in [*maps[:, 1], *maps.mean(axis=0)[::-1]])]
        for name, maps in by_row.items()
    )
    print_table(["ablation", *(data.name for data in sets), "mean", "mean mAP50"], rows)


@main.command("image-counts")
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--features", type=click.Choice(FEATURE_TYPES), default=FEATURE_TYPES[0])
@click.option("--count", "counts", type=int, multiple=True, default=(10, 30, 100))
def compare_image_counts(data: Path, features: str, counts: Sequence[int]) -> None:
    """Each count includes a quarter that calibrates. The test split is scored on, and no more."""
    all_records = create_task(data, TrainingConfig()).dataset.pictures
    test = [record for record in all_records if record.split == "test"]
    pool = [replace(record, split="train") for record in all_records if record.split != "test"]
    random.Random(0).shuffle(pool)

    def measure_row(count: int) -> list[object]:
        subset = create_validation_split(pool[:count], 0, near_duplicates(pool[:count]))
        plan = create_plan(subset, find_trainable_classes(subset)[0], TrainingConfig(features))
        with tempfile.TemporaryDirectory() as directory:
            detector = fit_detector(plan, Path(directory), EXECUTOR).detector
        detections = (detector.detect(read_record_image(record), -math.inf) for record in test)
        summary = Evaluation.from_detections(test, detections, {}, "test").summary
        metrics = summary.ap_all_points, summary.ap_coco
        labels = [label for label in detector.labels if label in summary.objects]
        return [count, *(f"{fmean(aps[label] for label in labels):.3f}" for aps in metrics)]

    print_table(["images", "mAP50", "mAP50-95"], map(measure_row, counts))


if __name__ == "__main__":
    main()
