"""The part of a backbone model that all its classes share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from mixdet.backbone.config import BackboneConfig
from mixdet.backbone.weights import BackboneWeights
from mixdet.box_head.primitives import Array
from mixdet.box_head.proposals import ProposalConfig
from mixdet.box_head.sampling import PIXELS_PER_TOKEN
from mixdet.modeling.mixture import Mixture


@dataclass(frozen=True, eq=False)
class BoxHead:
    """The settings and the trained layers that give the boxes which the mixtures score."""

    weights: BackboneWeights
    layers: np.ndarray
    """The 1-based layers of the backbone whose tokens are concatenated."""
    token_count: int
    """Of an image or a tile, whatever its size."""
    zoom: float
    """The side of a training image over that of its smallest tiles; 1 without tiling."""
    image_side: float
    """The square root of the median training image's area, in pixels."""
    colour: bool
    """Whether the templates have colour channels."""
    parameters: dict[str, np.ndarray]
    """The layers of `get_layer_shapes`, and `projection`: see `describe_boxes`."""
    rivals: np.ndarray
    """(k, template size + 1) the templates and biases of classes that were trained but are not
    detected. They keep the confidences of the other classes unchanged."""
    refinement_count: int
    unlikely_count: int
    """See `ProposalConfig`."""
    flip_averaging: bool
    """Whether the detections are averaged with those in the mirror image."""

    @property
    def backbone_config(self) -> BackboneConfig:
        return create_backbone_config(self.weights, self.layers.tolist())

    @property
    def embedding_width(self) -> int:
        """The length of one layer's token."""
        return len(self.parameters["input.weight"]) // len(self.layers)

    @property
    def proposal_config(self) -> ProposalConfig:
        return ProposalConfig(int(self.refinement_count), int(self.unlikely_count))

    def add_rivals(self, mixtures: Sequence[Mixture]) -> BoxHead:
        """Return the head with the templates of `mixtures` among its `rivals`."""
        return replace(self, rivals=np.vstack([self.rivals, *map(stack_templates, mixtures)]))


def create_backbone_config(weights: BackboneWeights, layers: Sequence[int]) -> BackboneConfig:
    return BackboneConfig(weights, tuple(layers), PIXELS_PER_TOKEN, is_compact=True)


class Classifier(NamedTuple):
    """The mixtures of c classes as arrays, so that one matrix product applies all t templates."""

    templates: Array
    """(descriptor length, t)."""
    biases: Array
    template_indices: Array
    """(c, components) each class's templates. A class with fewer repeats them."""
    rival_indices: Array
    """The templates of no detected class. One of them gives the least of `min_scores`."""
    min_scores: Array
    box_weights: Array
    """(descriptor length + 3, 4 c)."""
    prototypes: Array
    """(embedding width + 1, c)."""

    @staticmethod
    def from_mixtures(mixtures: Sequence[Mixture], rivals: np.ndarray | None = None) -> Classifier:
        min_scores = np.array([mixture.min_score for mixture in mixtures], np.float32)
        by_class = [stack_templates(mixture) for mixture in mixtures]
        floor = np.append(0 * by_class[0][0, 1:], min_scores.min())
        rows = np.vstack(
            [*by_class, floor, *([] if rivals is None else [rivals])], dtype=np.float32
        )
        *indices, rival_indices = np.split(np.arange(len(rows)), np.cumsum([*map(len, by_class)]))
        return Classifier(
            np.ascontiguousarray(rows[:, :-1].T),
            rows[:, -1],
            np.array([np.resize(row, max(map(len, indices))) for row in indices]),
            rival_indices,
            min_scores,
            np.hstack(
                cast("list[np.ndarray]", [m.box_weights for m in mixtures]), dtype=np.float32
            ),
            np.array([mixture.prototype for mixture in mixtures], np.float32).T,
        )


def stack_templates(mixture: Mixture) -> np.ndarray:
    """Return (components, template size + 1) float32: each flattened filter, then its bias."""
    filters = np.reshape(mixture.filters, (len(mixture.filters), -1))
    return np.column_stack([filters, mixture.biases]).astype(np.float32)
