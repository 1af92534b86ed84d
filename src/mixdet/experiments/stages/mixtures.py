"""Training one grid point's mixture (MCL), and running it on a split."""

from collections.abc import Sequence
from pathlib import Path

from mixdet.data.records import load_index
from mixdet.evaluate.devkit import write_results
from mixdet.evaluate.table import DetectionTable
from mixdet.experiments.stages.evaluation import save_detections
from mixdet.features.sources import open_model_pyramids, open_pyramids
from mixdet.model_file import read_model, write_model
from mixdet.modeling.scanner import ScannerInference
from mixdet.training.latent_svm.config import LatentSVMConfig
from mixdet.training.latent_svm.train import train_mixture
from mixdet.utils import hdf5, seeding


def train_grid_point(
    *,
    index: Path,
    shards: list[Path],
    clusters: Path,
    label: str,
    splits: list[str],
    seed: int,
    settings: LatentSVMConfig,
    fine: bool,
    model: Path,
    tokens: Sequence[Path] = (),
) -> None:
    """Train one class's latent SVM from its `clusters`, and write it to `model`."""
    records, pyramids = load_index(index, splits), open_pyramids(shards, tokens, two_scales=fine)
    cluster_ids = hdf5.load_artifact(clusters, "clusters")["clusters"]
    rng = seeding.create_rng(seed, "learn", label)
    mixture = train_mixture(records, label, cluster_ids, pyramids, settings, rng)
    write_model(model, [mixture], pyramids.settings)


def detect_split(
    *, index: Path, shards: list[Path], model: Path, split: str, detections: Path, devkit: Path
) -> None:
    """Write the ranked `detections` of `model` on `split`, also in the VOC `devkit` format."""
    (mixture,), features = read_model(model)
    scanner, pyramids = ScannerInference([mixture], features), open_model_pyramids(features, shards)
    table = DetectionTable.from_detections(
        (record.name, scanner.detect_in_pyramid(pyramids(record)))
        for record in load_index(index, [split])
    )
    save_detections(detections, table)
    write_results(devkit, table, mixture.label)
