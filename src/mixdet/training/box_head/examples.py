"""The examples from which the mixtures learn: each view's proposals and true boxes, described."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from mixdet.box_head.descriptors import PROJECTION_WIDTH
from mixdet.box_head.model import BoxHead, Classifier
from mixdet.box_head.network import constrain_boxes
from mixdet.box_head.proposals import BoxProposals
from mixdet.box_head.sampling import PIXELS_PER_TOKEN
from mixdet.box_head.scoring import BoxCandidates, score_proposals
from mixdet.features.channels import FEATURE_SCALE
from mixdet.graph.runtime import Graph
from mixdet.ops.resampling import compute_coverage
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.box_head.view_cache import ViewCache
from mixdet.training.box_head.views import View
from mixdet.training.executor import ProgressExecutor
from mixdet.utils import seeding

ZERO_POINT = 128
"""The byte of a descriptor's value 0."""

_PROJECTION_VIEW_COUNT, _PROJECTION_TOKENS_PER_VIEW = 200, 60
_BACKGROUND_FRACTION = 0.25
_WHITENING_POWER = 0.25


def fit_projection(plan: BoxHeadPlan, views: ViewCache) -> dict[str, np.ndarray]:
    """Return the layer `projection`: the partly whitened principal components of standardised
    tokens, which are sampled mostly from the objects of the train split."""
    rng, train, samples = (
        seeding.create_rng(plan.config.seed, "projection"),
        plan.get_samples("train"),
        [],
    )
    for view in (train[i] for i in rng.permutation(len(train))[:_PROJECTION_VIEW_COUNT]):
        tokens, coverage = (
            views.read_tokens(view),
            compute_coverage(view.token_boxes, plan.grid_shape),
        )
        chances = plan.get_object_weights(view) / coverage.sum(axis=1).clip(1e-6) @ coverage
        chances = chances + _BACKGROUND_FRACTION * (chances.mean() + 1e-9)
        rows = rng.choice(len(chances), _PROJECTION_TOKENS_PER_VIEW, p=chances / chances.sum())
        samples.append(tokens.reshape(len(chances), -1)[rows])
    x = np.vstack(samples, dtype=np.float32)
    mean, deviation = x.mean(axis=0), x.std(axis=0) + 1e-3
    x = (x - mean) / deviation
    count = min(PROJECTION_WIDTH, len(mean))
    variances, vectors = eigh(x.T @ x / len(x), subset_by_index=(len(mean) - count, len(mean) - 1))
    weight = (vectors / variances.clip(1e-3) ** _WHITENING_POWER / deviation[:, None])[:, ::-1]
    weight = np.pad(weight, [(0, 0), (0, PROJECTION_WIDTH - count)])
    return {"projection.weight": weight, "projection.bias": -mean @ weight}


@dataclass(frozen=True, eq=False)
class BoxExamples:
    """The proposals of one view, followed by its true boxes."""

    view: View
    proposals: BoxProposals
    boxes: np.ndarray
    """(n, 4) in the view's pixels."""
    descriptors: np.ndarray
    """(n, `DESCRIPTOR_LENGTH`) uint8."""
    embeddings: np.ndarray
    """(n, embedding width) float16."""
    true_labels: np.ndarray

    @property
    def proposal_count(self) -> int:
        return len(self.proposals.boxes)

    def dequantise_proposed(self) -> np.ndarray:
        """Return the float32 descriptors of `proposals`."""
        stored = self.descriptors[: self.proposal_count]
        return (stored - np.float32(ZERO_POINT)) / FEATURE_SCALE

    def find_candidates(self, classifier: Classifier) -> BoxCandidates:
        embeddings = self.embeddings[: self.proposal_count].astype(np.float32)
        return score_proposals(classifier, self.proposals, self.dequantise_proposed(), embeddings)


def collect_examples(
    plan: BoxHeadPlan,
    views: ViewCache,
    head: BoxHead,
    executor: ProgressExecutor,
    *,
    refit: bool,
) -> list[BoxExamples]:
    """Return the examples of the views of `plan.select_views`."""
    from mixdet.box_head.graph import serialise_description  # onnx is slow to import.

    graph = Graph(serialise_description, head)

    def describe_view(view: View) -> BoxExamples:
        is_positive = plan.get_object_weights(view) > 0
        truth, labels = view.token_boxes[is_positive], np.array(view.labels, object)[is_positive]
        inputs = {
            "pixels": views.read_pixels(view),
            "tokens": views.read_tokens(view),
            "iou": np.float32(0),
            "extra_boxes": constrain_boxes(truth, plan.grid_size),
        }
        values = graph.run(inputs)
        proposals = BoxProposals(*(values[f"proposed_{name}"] for name in BoxProposals._fields))
        stored = (values["descriptors"] * FEATURE_SCALE + (ZERO_POINT + 0.5)).clip(0, 255)
        pixel_boxes = np.vstack([PIXELS_PER_TOKEN * proposals.boxes, PIXELS_PER_TOKEN * truth])
        return BoxExamples(
            view,
            proposals,
            pixel_boxes,
            stored.astype(np.uint8),
            values["embeddings"].astype(np.float16),
            labels,
        )

    return executor.map_items("Proposing boxes", describe_view, plan.select_views(refit=refit))
