"""The registry of similarity measures. The Snakefile imports it, so it must not import numpy."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from mixdet.errors import InputError


class Measure(NamedTuple):
    function: str
    """MODULE:NAME of a function from E, (exemplars, objects) float32, to the symmetric
    (objects, objects) affinity matrix."""
    needs_all_exemplars: bool = False
    """Whether exemplar i must be object i. Otherwise the exemplars may be a sample."""
    selects_features: bool = True
    """Whether the exemplars are trained filters, rather than the objects' raw features."""
    headline: bool = True
    """Whether it appears in table 1, and in the claims that compare it with aspect ratio."""


MEASURES = {
    "hog": Measure(
        "mixdet.training.clustering.similarity:compute_e_affinity", True, False, headline=False
    ),
    "e": Measure("mixdet.training.clustering.similarity:compute_e_affinity", True, headline=False),
    "mi": Measure("mixdet.training.clustering.similarity:compute_mi_affinity", headline=False),
    "mmi": Measure("mixdet.training.clustering.similarity:compute_mmi_affinity"),
}
ASPECT_RATIO = "ar"
"""The baseline, which groups objects by the aspect ratio of their boxes, without affinities."""
EMBEDDING = "embedding"
"""Not in the paper: the cosine similarity of backbone embeddings, without exemplars."""
MEASURE_NAMES = [ASPECT_RATIO, *MEASURES, EMBEDDING]


if TYPE_CHECKING:
    import numpy as np


def compute_affinities(responses: np.ndarray, measure: str) -> np.ndarray:
    """Return the (objects, objects) affinities under `measure`, from E (exemplars, objects)."""
    if measure not in MEASURES:
        raise InputError(f"measure must be one of {', '.join(MEASURES)}, got {measure!r}")
    function = resolve_name(MEASURES[measure].function)
    return function(responses.astype("float32", order="C", copy=False))
