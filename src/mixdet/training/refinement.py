"""Training the box refinement of a HOG model: its two perceptrons."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.features.sources import ImageEncoder
from mixdet.modeling.mixture import NO_HEAD, BoxRefiner, MLPLayers
from mixdet.modeling.refinement import compute_activations, compute_offset_units, regress_boxes
from mixdet.modeling.refinement_features import EdgeFeatureExtractor
from mixdet.ops import boxes as geometry
from mixdet.ops.columns import ColumnTable, rank_within_groups
from mixdet.training.negatives import is_background

_JITTERED_BOX_COUNT, _PROPOSAL_COUNT, _IOU_SAMPLE_COUNT = 6000, 2500, 2500
_OBJECTS_PER_BUDGET, _MAX_BUDGET = 1500, 3
_JITTER_STDS = (0.03, 0.06, 0.12)
_MIN_PROPOSAL_IOU = 0.35
_BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY, _INPUT_NOISE, _BETAS = 256, 4e-3, 2.0, 0.4, (0.9, 0.99)


@dataclass(frozen=True, eq=False)
class BoxSamples(ColumnTable):
    """n boxes of several classes in several images."""

    image_indices: np.ndarray
    class_indices: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_lists(cls, by_image: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]]) -> BoxSamples:
        """Return the table of the boxes and scores of each class in each image."""
        return cls.concatenate_rows(
            cls(np.full(len(scores), image_index), np.full(len(scores), class_index), boxes, scores)
            for image_index, by_class in enumerate(by_image)
            for class_index, (boxes, scores) in enumerate(by_class)
        )

    def group_rows(self) -> dict[int, dict[int, list[int]]]:
        """Return the row indices by image index and class index, in order of appearance."""
        groups: dict[int, dict[int, list[int]]] = {}
        keys = zip(self.image_indices.tolist(), self.class_indices.tolist(), strict=True)
        for row, (image_index, class_index) in enumerate(keys):
            groups.setdefault(image_index, {}).setdefault(class_index, []).append(row)
        return groups

    def select_balanced(self, count: int, scores: np.ndarray) -> BoxSamples:
        """Return the `count` rows with the highest `scores`, taken from each class in turn."""
        return self[
            np.argsort(rank_within_groups(self.class_indices, scores), kind="stable")[:count]
        ]


def fit_box_refiner(
    records: Sequence[ImageRecord],
    labels: Sequence[str],
    encode: ImageEncoder,
    proposals: BoxSamples,
    rng: np.random.Generator,
) -> BoxRefiner:
    """Return the refiner of all classes, trained on `proposals` and jittered ground truth."""

    def match_objects(samples: BoxSamples) -> tuple[np.ndarray, np.ndarray]:
        """Return each box's highest IoU with a positive of its class, and that positive."""
        ious, objects = np.zeros(len(samples)), np.zeros((len(samples), 4))
        for image_index, by_class in samples.group_rows().items():
            for index, rows in by_class.items():
                if len(positives := records[image_index].get_positives(labels[index])):
                    ious[rows], matches = geometry.find_best_overlaps(
                        samples.boxes[rows], positives
                    )
                    objects[rows] = positives[matches]
        return ious, objects

    truth = BoxSamples.from_lists(
        [[(b := r.get_positives(label), np.zeros(len(b))) for label in labels] for r in records]
    )
    # Only a large dataset gains from more samples and steps.
    budget = int(np.clip(len(truth) // _OBJECTS_PER_BUDGET, 1, _MAX_BUDGET))
    count = budget * _JITTERED_BOX_COUNT
    truth = truth[np.resize(np.arange(len(truth)), max(count, len(truth)))]
    truth = truth.select_balanced(count, rng.random(len(truth)))
    stds = rng.choice(_JITTER_STDS, (len(truth), 1)) * np.tile(
        geometry.compute_sizes(truth.boxes), 2
    )
    sizes = np.array([[r.width, r.height] * 2 for r in records])[truth.image_indices]
    jittered = np.clip(truth.boxes + stds * rng.normal(size=stds.shape).clip(-2.5, 2.5), 0, sizes)
    matched = proposals[match_objects(proposals)[0] > _MIN_PROPOSAL_IOU]
    matched = matched.select_balanced(budget * _PROPOSAL_COUNT, matched.scores)
    samples = BoxSamples.concatenate_rows([replace(truth, boxes=jittered), matched])
    objects = np.concatenate([truth.boxes, match_objects(matched)[1]])

    inputs, targets = [], []
    for image_index, by_class in samples.group_rows().items():
        extractor = EdgeFeatureExtractor(encode(records[image_index]))
        for rows in by_class.values():
            boxes = samples.boxes[rows]
            profiles = extractor.extract_profiles(boxes, NO_HEAD)
            inputs.append(profiles.reshape(4 * len(rows), -1))
            targets.append(((objects[rows] - boxes) / compute_offset_units(boxes)).ravel())
    regressor = fit_mlp(np.vstack(inputs), np.hstack(targets), (128, 64), budget * 4000, 0.02, rng)

    top = proposals.select_balanced(budget * _IOU_SAMPLE_COUNT, proposals.scores)
    samples = BoxSamples.concatenate_rows([top, samples[: len(jittered) : 20]])
    inputs, targets = [], []
    for image_index, by_class in samples.group_rows().items():
        record = records[image_index]
        extractor = EdgeFeatureExtractor(encode(record))
        for index, rows in by_class.items():
            boxes, features = regress_boxes(regressor, NO_HEAD, extractor, samples.boxes[rows])
            ious, _ = geometry.find_best_overlaps(boxes, record.get_positives(labels[index]))
            is_known = (ious > 0.3) | is_background(boxes, record, labels[index])
            inputs.append(features[is_known])
            targets.append(ious[is_known])
    predictor = fit_mlp(np.vstack(inputs), np.hstack(targets), (32,), budget * 400, 0.5, rng)
    return BoxRefiner(regressor, predictor)


def fit_mlp(
    inputs: np.ndarray,
    targets: np.ndarray,
    hidden_widths: Sequence[int],
    step_count: int,
    smoothing: float,
    rng: np.random.Generator,
) -> MLPLayers:
    """Return a perceptron trained by AdamW under the smooth L1 loss, which scikit-learn lacks.

    The loss is quadratic below `smoothing`. L2 would put an ambiguous edge between its two modes.
    """
    mean, std = inputs.mean(axis=0), inputs.std(axis=0) + np.float32(0.05)
    sizes = [inputs.shape[1], *hidden_widths, 1]
    layers = [
        rng.normal(0, 1 / np.sqrt(fan_in), (fan_in + 1, fan_out)).astype(np.float32)
        for fan_in, fan_out in pairwise(sizes)
    ]
    layers[-1] *= 0.1
    means, squares = ([np.zeros_like(layer) for layer in layers] for _ in range(2))
    noise = rng.standard_normal((2 * _BATCH_SIZE, inputs.shape[1]), np.float32)
    for step in range(1, step_count + 1):
        rows = rng.integers(len(inputs), size=_BATCH_SIZE)
        batch = (inputs[rows] - mean) / std
        batch += _INPUT_NOISE * noise[rng.integers(_BATCH_SIZE) :][:_BATCH_SIZE]
        *activations, outputs = compute_activations(layers, batch)
        error = np.clip((outputs - targets[rows, None]) / smoothing, -1, 1).astype(np.float32)
        rate = _LEARNING_RATE * min(step / 50, 1) * (1 - step / (step_count + 1))
        for i in reversed(range(len(layers))):
            gradient = np.vstack([activations[i].T @ error, error.sum(axis=0)])
            if i:
                error = error @ layers[i][:-1].T * (activations[i] > 0)
            means[i] += (1 - _BETAS[0]) * (gradient - means[i])
            squares[i] += (1 - _BETAS[1]) * (gradient * gradient - squares[i])
            rms = np.sqrt(squares[i] / (1 - _BETAS[1] ** step)) + 1e-8
            layers[i] -= rate * (means[i] / rms + _WEIGHT_DECAY * layers[i])
    # The first layer absorbs the standardisation.
    layers[0][:-1] /= std[:, None]
    layers[0][-1] -= mean @ layers[0][:-1]
    return tuple(layers)
