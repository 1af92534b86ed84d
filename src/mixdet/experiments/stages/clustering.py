"""The rest of MCI: affinities, their spectrum, and clusters."""

from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from mixdet.data.records import collect_positives, load_index
from mixdet.training.clustering.spectral import (
    cluster_by_aspect_ratio,
    cluster_spectrally,
    compute_laplacian_spectrum,
)
from mixdet.utils import hdf5, seeding


def compare_responses(
    *, responses: list[Path], measure: str, exemplar_count: int, affinity: Path
) -> None:
    """Apply `measure`, a MODULE:FUNCTION, to the responses of the first `exemplar_count`."""
    batches = [hdf5.load_artifact(path, "responses") for path in responses]
    indices, rows = (
        np.concatenate([batch[key] for batch in batches])[:exemplar_count]
        for key in ("objects", "responses")
    )
    sorted_rows = np.ascontiguousarray(rows[np.argsort(indices)], np.float32)
    hdf5.save_artifact(affinity, "affinity", {"affinities": resolve_name(measure)(sorted_rows)})


def decompose_affinity(*, affinity: Path, spectrum: Path) -> None:
    values, vectors = compute_laplacian_spectrum(
        hdf5.load_artifact(affinity, "affinity")["affinities"]
    )
    hdf5.save_artifact(spectrum, "spectrum", {"eigenvalues": values, "eigenvectors": vectors})


def assign_components(
    *,
    index: Path,
    label: str,
    splits: list[str],
    seed: int,
    components: int,
    clusters: Path,
    spectrum: Path | None = None,
) -> None:
    """Cluster a class's objects by their `spectrum`, or without one by aspect ratio."""
    if spectrum:
        vectors = hdf5.load_artifact(spectrum, "spectrum")["eigenvectors"]
        ids = cluster_spectrally(vectors, components, seeding.create_rng(seed, "cluster", label))
    else:
        ids = cluster_by_aspect_ratio(
            collect_positives(load_index(index, splits), label), components
        )
    hdf5.save_artifact(clusters, "clusters", {"clusters": ids})
