"""The parameters of a class's part-based second stage: part models and structure kernel SVMs.

An object vector is one uint8 row: the cells of its placed parts, their displacements, then the
root's cells. `split_object_vectors` defines the layout.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class ComponentGroups:
    """Groups of similar components, out of k, that share one part model."""

    representatives: np.ndarray
    """(k,) the component that represents each one's group."""
    flipped: np.ndarray
    """(k,) whether a component is horizontally flipped relative to its representative."""


@dataclass(frozen=True, eq=False)
class PartFilters:
    """The n deformable parts of one component, at twice the resolution of its root filter."""

    filters: np.ndarray
    """(n, side, side, channels) float32."""
    anchors: np.ndarray
    """(n, 2) row and column of each undisplaced part's corner, in fine cells from the window's."""
    deformation_costs: np.ndarray
    """(n, 2, 3) the quadratic and linear deformation costs in x, y and scale."""


@dataclass(frozen=True, eq=False)
class PartModel:
    """The linear part model of one component."""

    parts: PartFilters
    weights: np.ndarray
    """float32, one per element of an object vector."""
    bias: float
    box_weights: np.ndarray
    """(root features + 1, 4) box regression weights, in units of the window's width and height."""


@dataclass(frozen=True, eq=False)
class StructureKernel:
    """The structure kernel K = k(F_0, F_0') + Σ w_i k(F_i, F_i') + λ Σ exp(−γ ‖g_i − g_i'‖²)."""

    base: str
    """The base kernel k: linear, poly or rbf."""
    degree: int
    """m, of the polynomial kernel (F · F' + 1)^m."""
    delta: float
    """δ, of the RBF kernel exp(−δ ‖F − F'‖²)."""
    spatial: float
    """λ."""
    gamma: float
    part_weights: np.ndarray
    """(n,) w, on the simplex."""
    centre: np.ndarray
    """The mean object vector, which is subtracted from each F."""
    variances: np.ndarray
    """(n + 1,) the mean ‖F‖² of each part and then the root, which normalises F."""


@dataclass(frozen=True, eq=False)
class KernelSVM:
    """Scores x as Σ coefficient K(support vector, x) + bias, on the linear model's scale."""

    kernel: StructureKernel
    support_vectors: np.ndarray
    """(m, length) object vectors."""
    coefficients: np.ndarray
    bias: float


@dataclass(frozen=True, eq=False)
class PartRescorer:
    """Adds `gain` * (part score - `background_score`) to the scores of the top proposals."""

    component_groups: ComponentGroups
    part_models: dict[int, PartModel]
    """By representative component. A group without training samples is absent and not rescored."""
    svms: dict[int, KernelSVM]
    """By representative component. A group that is absent keeps its linear score."""
    multiscale: bool
    """Whether parts may change scale."""
    min_proposal_score: float
    """The lowest proposal score that is rescored."""
    max_proposals: int
    """The maximum number of proposals rescored per image."""
    gain: float
    background_score: float
    """The mean part score of background proposals."""
    threshold: float
    """The default score threshold for the combined score of both stages."""
    training: dict[str, Any] = field(default_factory=dict)
