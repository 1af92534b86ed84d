"""The model of one class, and the thresholds of its inference."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mixdet.features.channels import CELL_SIZE
from mixdet.modeling.part_models import PartRescorer
from mixdet.ops.nms import DPM_NMS_IOA, OverlapMetric, convert_iou_to_ioa

MIN_WINDOW_FILL = 0.75
"""The side of the smallest object that a window detects, as a fraction of the window's side."""
PROPOSAL_NMS_IOU, CANDIDATE_NMS_IOU = 0.7, 0.5
NO_HEAD = np.zeros((0, 0), np.float32)
"""The `head_weights` of a model without a backbone."""

type MLPLayers = tuple[np.ndarray, ...]
"""A multilayer perceptron. Each layer is (inputs + 1, outputs) float32, with the bias last."""


@dataclass(frozen=True, eq=False)
class BoxRefiner:
    """The two perceptrons of box refinement, which all classes of a model share."""

    box_regressor: MLPLayers
    """Predicts the inward offset of a box's edge from the features across that edge."""
    iou_predictor: MLPLayers
    """Predicts a box's IoU with an object from the features of its four edges."""


@dataclass(frozen=True, eq=False)
class Refinement:
    """The parameters that turn one class's proposals into tight boxes with confidences."""

    refiner: BoxRefiner
    head_weights: np.ndarray
    """(token features + 1, 14) the linear head on the backbone's tokens. Empty without one."""
    small_object_size: float
    """The side of a small training object in tile pixels. Smaller boxes lose confidence."""
    min_proposal_score: float
    step_fraction: float
    """The fraction of each predicted edge offset that is applied."""
    calibration_weights: np.ndarray
    """(stages, 11) of the logistic regression on `compute_calibration_features`: without the part
    rescorer, and then with it if there is one."""


@dataclass(frozen=True, eq=False)
class Mixture:
    """A mixture of templates: one linear filter for each component (visual mode) of a class."""

    label: str
    filters: tuple[np.ndarray, ...]
    """Each (rows, columns, channels) float32."""
    biases: np.ndarray
    """(components,)."""
    mirrored: bool
    """Whether each filter's horizontal flip is scanned too."""
    min_score: float
    """The pre-NMS score threshold: a window that scores lower is never reported."""
    threshold: float
    """The default score threshold. If `is_calibrated` it is a confidence."""
    training: dict[str, Any] = field(default_factory=dict)
    """JSON metadata: settings, objective, convergence, cluster sizes and validation metrics."""
    part_rescorer: PartRescorer | None = None
    voting: bool = False
    """Whether a window's score and box come from the votes of all filters: see `vote_boxes`."""
    refinement: Refinement | None = None
    """Of a scanned mixture from `train`."""
    box_calibration: np.ndarray | None = None
    """Of a mixture on a box head: (stages, features) as `Refinement.calibration_weights`."""
    box_weights: np.ndarray | None = None
    """Of a mixture on a box head: (template size + 3, 4) from `append_box_sizes` to offsets."""
    prototype: np.ndarray | None = None
    """Of a mixture on a box head: the direction of its objects' mean embedding, and then minus the
    least cosine with it that is typical of them."""

    @property
    def is_calibrated(self) -> bool:
        """Whether the scores of detections are confidences, from 0 to 1."""
        return self.refinement is not None or self.box_calibration is not None

    def get_calibration_weights(self, *, parts: bool = True) -> np.ndarray:
        """Return the weights of the logistic regression for the stages that the mixture has."""
        stages = self.refinement.calibration_weights if self.refinement else self.box_calibration
        assert stages is not None
        return stages[int(parts and bool(self.part_rescorer))]

    @property
    def converged(self) -> bool:
        """Whether the training of every stage converged."""
        return all(stage.training["converged"] for stage in (self, self.part_rescorer) if stage)

    @property
    def min_window_size(self) -> float:
        """The square root of the smallest filter's area, in pixels."""
        return CELL_SIZE * math.sqrt(min(math.prod(weights.shape[:2]) for weights in self.filters))

    @property
    def flip_count(self) -> int:
        """The number of filters that are scanned per component."""
        return 2 if self.mirrored else 1

    def rescale_scores(self, gain: float, min_score: float) -> Mixture:
        """Return the mixture whose scores lie `gain` times as far above the new `min_score`."""
        return replace(
            self,
            filters=tuple(gain * weights for weights in self.filters),
            biases=min_score + gain * (self.biases - self.min_score),
            threshold=min_score + gain * (self.threshold - self.min_score),
            min_score=min_score,
        )

    def get_default_threshold(self, *, parts: bool) -> float:
        """Return the stored score threshold for inference with or without `parts`."""
        rescorer = self.part_rescorer if parts and not self.is_calibrated else None
        return (rescorer or self).threshold

    def replace_threshold(self, threshold: float | None) -> Mixture:
        """Return the mixture with `threshold`, if given, as its default with and without parts."""
        if threshold is None or threshold == self.get_default_threshold(parts=True):
            return self
        rescorer = self.part_rescorer and replace(self.part_rescorer, threshold=threshold)
        return replace(self, threshold=threshold, part_rescorer=rescorer)


@dataclass(frozen=True)
class Thresholds:
    """The thresholds of one class's inference, in the order in which they apply."""

    filter_score: float
    """Windows must score higher to be proposed or to vote."""
    proposal_iou: float | None
    """Of the NMS on proposals. None skips it."""
    proposal_score: float
    """Proposals must score higher to be rescored and refined."""
    score: float
    """Detections must score higher to be reported."""
    shortlist_ioa: float = DPM_NMS_IOA
    """Of the NMS clusters whose best proposals are rescored with parts."""
    candidate_iou: float = CANDIDATE_NMS_IOU
    """Of the NMS before refinement. It is mild, since a box may yet move to the next object."""
    plausible_confidence: float = 0.05
    """Candidates that the backbone's penalties keep below this confidence are not refined."""
    nms_metric: OverlapMetric = "ioa"
    nms_threshold: float = DPM_NMS_IOA

    @classmethod
    def from_mixture(cls, mixture: Mixture, score: float = -math.inf) -> Thresholds:
        """Return the thresholds at which `mixture` gives all its detections above `score`."""
        if refinement := mixture.refinement:
            scores = refinement.min_proposal_score, score
            return cls(
                mixture.min_score,
                PROPOSAL_NMS_IOU,
                *scores,
                nms_metric="iou",
                nms_threshold=CANDIDATE_NMS_IOU,
            )
        score = max(score, mixture.min_score)
        filter_score = mixture.min_score if mixture.voting else score
        if rescorer := mixture.part_rescorer:  # It may raise any score that it rescores.
            filter_score = min(filter_score, rescorer.min_proposal_score)
        proposal_iou = PROPOSAL_NMS_IOU if mixture.voting or rescorer else None
        return cls(filter_score, proposal_iou, -math.inf, score)

    def replace_nms_iou(self, iou: float | None) -> Thresholds:
        """Return the thresholds with the last NMS at `iou`, if given, and no earlier one below."""
        if iou is None:
            return self
        is_relaxed = iou > CANDIDATE_NMS_IOU
        return replace(
            self,
            proposal_iou=self.proposal_iou and max(self.proposal_iou, iou),
            shortlist_ioa=convert_iou_to_ioa(iou) if is_relaxed else self.shortlist_ioa,
            candidate_iou=max(self.candidate_iou, iou),
            nms_metric="iou",
            nms_threshold=iou,
        )
