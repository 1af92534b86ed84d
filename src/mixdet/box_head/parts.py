"""The second paper's part rescorer on a box head's candidates. It runs outside the ONNX graph."""

from collections.abc import Sequence

import numpy as np

from mixdet.box_head.sampling import PIXELS_PER_TOKEN
from mixdet.box_head.scoring import FEATURE_NAMES, BoxCandidates
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.part_rescoring import Candidates, rescore_proposals
from mixdet.modeling.proposals import Proposals


def select_windows(candidates: BoxCandidates, class_index: int) -> tuple[np.ndarray, Proposals]:
    """Return the rows of one class's `candidates`, best first, and their windows in pixels."""
    rows, scores = (
        np.flatnonzero(candidates.class_indices == class_index),
        candidates.features[:, 0],
    )
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    windows, is_mirrored = PIXELS_PER_TOKEN * candidates.windows[rows].astype(float), rows < 0
    return rows, Proposals(
        windows, candidates.components[rows], is_mirrored, scores[rows].astype(float), windows
    )


def rescore_with_parts(
    candidates: BoxCandidates, mixtures: Sequence[Mixture], pixels: np.ndarray
) -> tuple[BoxCandidates, np.ndarray]:
    """Return `candidates` with their part scores, and each one's (parts, 4) boxes in `pixels`."""
    features = candidates.features.copy()
    parts = Candidates.from_boxes(candidates.windows, features[:, 0]).parts
    for index, mixture in enumerate(mixtures):
        if (rescorer := mixture.part_rescorer) and index in candidates.class_indices:
            rows, windows = select_windows(candidates, index)
            count = np.sum(windows.scores[: rescorer.max_proposals] >= rescorer.min_proposal_score)
            rescored = rescore_proposals(mixture, pixels, windows, int(count))
            features[rows, FEATURE_NAMES.index("parts")] = rescored.part_scores
            parts[rows] = rescored.parts
    return candidates._replace(features=features), parts
