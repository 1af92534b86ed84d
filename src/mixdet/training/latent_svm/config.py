"""The hyperparameters of the latent SVM. Field names are config keys and model file keys."""

from dataclasses import dataclass

from mixdet.training.negatives import NegativeSource


@dataclass(frozen=True)
class LatentSVMConfig:
    c: float = 0.004
    """The regularisation constant C of equation 1."""
    overlap: float = 0.7
    """The minimum IoU between a ground-truth box and a positive window."""
    latent: bool = True
    """Whether positives may change component (+L)."""
    mirrored: bool | None = True
    """Whether each filter is also applied flipped; False is the paper's -F. None means True,
    unless nearly all objects have the same orientation."""
    views: int = 5
    """The number of interleaved sets of pyramid levels. Each gives one positive window per object,
    so that a small cluster does not overfit the cell alignment. Reduced for large classes."""
    sharing: int = 1
    """The number of components that each view trains, once components are latent."""
    positive_weight: float = 1.0
    """The weight of an object's hinge loss, relative to that of a negative window."""
    voting: bool = False
    """Whether the trained mixture scores each window by the votes of all its filters."""
    negatives: NegativeSource = "auto"
    template_area: tuple[float, float] = (3000, 5000)
    """The minimum and maximum area of a filter, in pixels."""
    fixed_rounds: int = 3
    """The rounds of positive selection and mining before components become latent."""
    rounds: int = 7
    """The rounds after that."""
    round_images: int = 100
    """The negative images that an early round mines. The later rounds divide all among them."""
    tolerance: float = 0.002
    """The solver's tolerance on the margins in the final solves."""
    unmined: float = 0.02
    """Mining has converged when uncached windows add less than this fraction to the objective."""
    new_negatives: int = 0
    """The minimum number of negatives to collect in a pass that fails the convergence test."""
    checked_images: int | None = None
    """The number of images that the convergence test scans; None means all."""
    level_cells: int | None = None
    """If set, a pyramid level is mined in a subset of the images, at this mean cost in cells."""
    mining_stride: int = 2
    """The step between the pyramid levels that are mined."""
