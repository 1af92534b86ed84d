"""The figures and claims. A list of files has one for each of `labels`, or each of `points`.

`output` is the arguments of `FigureResult.save`.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from mixdet.data.records import load_index
from mixdet.detector import Detector
from mixdet.experiments.figures import accuracy, bootstrap, clustering, tables
from mixdet.experiments.figures.objects import ClassObjects, RankedCluster, rank_clusters
from mixdet.experiments.figures.output import write_figure_csv
from mixdet.experiments.figures.part_models import plot_part_models
from mixdet.experiments.figures.settings import BySetting, get_all_classes, group_by_setting
from mixdet.experiments.grid import GridPoint
from mixdet.experiments.stages.evaluation import load_curve
from mixdet.experiments.stages.results import read_result_rows
from mixdet.model_file import read_model
from mixdet.training.clustering.exemplars import Exemplars, ExemplarType
from mixdet.training.clustering.spectral import compute_spectral_projection
from mixdet.utils import hdf5, seeding

type Paths = list[Path]
type Points = list[GridPoint]


def draw_precision_recall(*, points: Points, curves: Paths, **output: Any) -> None:
    by_point = dict(zip(points, map(load_curve, curves), strict=True))
    accuracy.plot_curves(points[0].label, by_point).save(**output)


def draw_figure1(
    *,
    index: Path,
    splits: list[str],
    labels: list[str],
    affinities: Paths,
    spectra: Paths,
    clusters: Paths,
    **output: Any,
) -> None:
    objects = _load_objects(index, splits, labels)
    points = (
        compute_spectral_projection(hdf5.load_artifact(path, "spectrum")["eigenvectors"], 2)
        for path in spectra
    )
    ranked = map(_load_ranked_clusters, affinities, clusters, strict=True)
    classes = list(map(clustering.ClassProjection, objects, points, ranked, strict=True))
    clustering.plot_projections(classes).save(**output)


def draw_figure2(*, index: Path, splits: list[str], labels: list[str], **output: Any) -> None:
    """`output` also has the affinity files of each measure."""
    paths = {measure: output.pop(measure) for measure in ("hog", "e", "mi", "mmi")}
    classes = [
        clustering.find_neighbours(objects, {key: _load_affinities(paths[key][i]) for key in paths})
        for i, objects in enumerate(_load_objects(index, splits, labels))
    ]
    clustering.plot_neighbours(classes).save(**output)


def draw_figure3(
    *,
    index: Path,
    splits: list[str],
    labels: list[str],
    basis: ExemplarType,
    hog: Paths,
    trained: Paths,
    **output: Any,
) -> None:
    """`hog` and `trained` are the responses of the first batch, which lie beside its filters."""

    def load_basis(kind: ExemplarType, path: Path) -> clustering.BasisResponses:
        filters = Exemplars.load(path.with_name("filters.h5")).filters
        return clustering.BasisResponses(
            kind, filters, hdf5.load_artifact(path, "responses")["responses"]
        )

    classes = []
    for i, objects in enumerate(_load_objects(index, splits, labels)):
        exemplars = hdf5.load_artifact(trained[i], "responses")["objects"]
        bases = load_basis("hog", hog[i]), load_basis(basis, trained[i])
        classes.append(clustering.ClassBases(objects, exemplars, *bases))
    clustering.plot_bases(classes).save(**output)


def draw_figure4(
    *,
    index: Path,
    splits: list[str],
    labels: list[str],
    affinities: Paths,
    clusters: Paths,
    models: Paths,
    **output: Any,
) -> None:
    classes = []
    for i, objects in enumerate(_load_objects(index, splits, labels)):
        (mixture,), features = read_model(models[i])
        ranked = _load_ranked_clusters(affinities[i], clusters[i])
        classes.append(clustering.ClassComponents(objects, ranked, mixture, features.channels))
    clustering.plot_components(classes).save(**output)


def draw_figure5(*, labels: list[str], e: Paths, mmi: Paths, **output: Any) -> None:
    spectra = {
        measure: [hdf5.load_artifact(path, "spectrum")["eigenvalues"] for path in paths]
        for measure, paths in (("e", e), ("mmi", mmi))
    }
    clustering.plot_spectra(spectra, labels).save(**output)


def draw_figure6(*, points: Points, models: Paths, curves: Paths, **output: Any) -> None:
    rows = read_result_rows(points, models, curves)
    columns = ([row[key] for row in rows] for key in ("ap", "weights"))
    aps, weights = (group_by_setting(points, column, fmean) for column in columns)
    accuracy.plot_mean_ap(aps, weights).save(**output)


def draw_figure7(*, points: Points, curves: Paths, **output: Any) -> None:
    accuracy.plot_variation(_load_aps(points, curves)).save(**output)


def draw_table1(*, points: Points, curves: Paths, published: bool, **output: Any) -> None:
    aps = _load_aps(points, curves)
    reference = tables.load_published_results(get_all_classes(aps)) if published else None
    tables.plot_table(aps, reference).save(**output)


def draw_experiment(
    *, points: Points, models: Paths, curves: Paths, classified: Sequence[Path] = (), **output: Any
) -> None:
    rows = read_result_rows(points, models, curves, classified)
    accuracy.plot_experiment(points, rows).save(**output)


def draw_part_models(*, index: Path, models: Paths, curves: Paths, **output: Any) -> None:
    classes = list(zip(map(Detector.load, models), map(load_curve, curves), strict=True))
    plot_part_models(classes, load_index(index, [output["split"]])).save(**output)


def write_claims(
    *, index: Path, split: str, points: Points, curves: Paths, seed: int, synthetic: bool, csv: Path
) -> None:
    rng = seeding.create_rng(seed, "bootstrap")
    draws = bootstrap.draw_resamples(len(load_index(index, [split])), rng)
    estimates = (bootstrap.estimate_ap(load_curve(path), draws) for path in curves)
    aps = group_by_setting(points, estimates, partial(bootstrap.average_over_seeds, rng=rng))
    rows = tables.evaluate_claims(aps, group_by_setting(points, points, len))
    write_figure_csv(csv, [row | {"split": split} for row in rows], synthetic=synthetic)


def _load_aps(points: Points, curves: Paths) -> BySetting[float]:
    return group_by_setting(points, (load_curve(path).ap_11_point for path in curves), fmean)


def _load_objects(index: Path, splits: list[str], labels: list[str]) -> list[ClassObjects]:
    records = load_index(index, splits)
    return [ClassObjects(records, label) for label in labels]


def _load_affinities(path: Path) -> np.ndarray:
    return hdf5.load_artifact(path, "affinity")["affinities"]


def _load_ranked_clusters(affinity: Path, clusters: Path) -> list[RankedCluster]:
    return rank_clusters(
        _load_affinities(affinity), hdf5.load_artifact(clusters, "clusters")["clusters"]
    )
