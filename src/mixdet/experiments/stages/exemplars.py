"""The part of MCI that reads images: exemplar filters, their responses, and embeddings."""

from pathlib import Path

from mixdet.data.records import collect_positives, load_index
from mixdet.features.background import BackgroundStatistics, estimate_background, sample_levels
from mixdet.features.sources import StoredPyramids
from mixdet.training.clustering.embedding import compute_embedding_affinities, embed_objects
from mixdet.training.clustering.exemplars import (
    Exemplars,
    ExemplarType,
    extract_exemplars,
    fit_lda_filters,
    train_exemplar_svms,
)
from mixdet.training.clustering.responses import compute_max_scores, compute_responses
from mixdet.training.negatives import NegativeSource, select_negative_records
from mixdet.utils import hdf5, seeding


def fit_background(*, index: Path, shards: list[Path], background: Path) -> None:
    pyramids = StoredPyramids(shards)
    levels = sample_levels(load_index(index, ["train"]), pyramids)
    statistics = estimate_background(levels, pyramids.settings.channels.appearance_mask)
    hdf5.save_artifact(background, "background", vars(statistics))


def train_exemplar_batch(
    *,
    index: Path,
    shards: list[Path],
    background: Path,
    label: str,
    splits: list[str],
    seed: int,
    batch_range: tuple[int, int],
    basis: ExemplarType,
    mining_images: int,
    negatives: NegativeSource,
    filters: Path,
) -> None:
    """Write the `filters` of the exemplars in `batch_range` of a seeded permutation."""
    records, pyramids = load_index(index, splits), StoredPyramids(shards)
    # Shuffled, so that the first batches are a random sample if `exemplars.cap` applies.
    rng = seeding.create_rng(seed, "exemplars", label)
    indices = rng.permutation(len(collect_positives(records, label)))[slice(*batch_range)]
    exemplars = extract_exemplars(records, label, indices, pyramids)
    if basis != "hog":
        exemplars = fit_lda_filters(
            exemplars, BackgroundStatistics(**hdf5.load_artifact(background, "background"))
        )
    if basis == "svm":
        mining_records = select_negative_records(records, label, negatives, rng)[:mining_images]
        exemplars = train_exemplar_svms(exemplars, mining_records, label, pyramids)
    exemplars.save(filters)


def compute_batch_responses(
    *,
    index: Path,
    shards: list[Path],
    filters: Path,
    label: str,
    splits: list[str],
    seed: int,
    basis: ExemplarType,
    calibration_images: int,
    responses: Path,
) -> None:
    """Write the `responses` E (equation 4) of one batch of exemplar `filters`."""
    records, pyramids = load_index(index, splits), StoredPyramids(shards)
    exemplars = Exemplars.load(filters)
    if basis == "hog":
        # The linear kernel. Backbone channels can make it negative, which no affinity may be.
        rows = compute_max_scores(exemplars, records, label, pyramids).clip(min=0)
    else:
        order = seeding.create_rng(seed, "calibration", label).permutation(len(records))
        sample = [records[i] for i in order[:calibration_images]]
        rows = compute_responses(exemplars, records, label, pyramids, sample)
    hdf5.save_artifact(
        responses, "responses", {"objects": exemplars.object_indices, "responses": rows}
    )


def compare_embeddings(*, index: Path, label: str, splits: list[str], affinity: Path) -> None:
    embeddings = embed_objects(load_index(index, splits), label)
    hdf5.save_artifact(
        affinity, "affinity", {"affinities": compute_embedding_affinities(embeddings)}
    )
