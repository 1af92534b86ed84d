"""Time and memory as the job grows tenfold. Each case runs in a process of its own."""

import resource
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click
import cv2
import numpy as np
from timing import print_table, use_one_thread

from mixdet import Detector
from mixdet.data.read import read_dataset
from mixdet.data.records import collect_positives
from mixdet.data.synthetic import write_scenes
from mixdet.features.settings import FeatureSettings
from mixdet.features.sources import StoredPyramids, write_shard
from mixdet.io.images import read_image
from mixdet.training.clustering.measures import compute_affinities
from mixdet.training.clustering.spectral import cluster_by_aspect_ratio
from mixdet.training.latent_svm.config import LatentSVMConfig
from mixdet.training.latent_svm.train import train_mixture

Job = Callable[[], Any]


def prepare_detection(model: str, photo: Path, classes: int, megapixels: float, images: int) -> Job:
    trained, image = Detector.load(model), read_image(photo)
    untiled = replace(trained.features, max_megapixels=16)
    detector = Detector(list(islice(cycle(trained.mixtures[:1]), classes)), untiled)
    detector.detect(image)
    zoom = np.sqrt(1e6 * megapixels / image[..., 0].size)
    image = cv2.resize(image, None, fx=zoom, fy=zoom)
    return lambda: [len(detector.detect(image)) for _ in range(images)]


def prepare_training(directory: Path, scenes: int) -> Job:
    """Features and a latent SVM, on synthetic scenes."""
    write_scenes(directory, seed=0, train=scenes, val=0, test=0)
    records, settings = read_dataset(directory).pictures, FeatureSettings()

    def run_training(count: int = scenes) -> None:
        write_shard(directory / "features.h5", records[:count], settings)
        pyramids = StoredPyramids([directory / "features.h5"])
        clusters = cluster_by_aspect_ratio(collect_positives(records[:count], "boat"), 3)
        train_mixture(
            records[:count],
            "boat",
            clusters,
            pyramids,
            LatentSVMConfig(negatives="free"),
            np.random.default_rng(0),
        )

    run_training(12)
    return run_training


def prepare_affinities(objects: int) -> Job:
    """The time of `mmi` does not depend on the values of E, so they are random."""
    responses = np.random.default_rng(0).random((objects, objects), np.float32)
    compute_affinities(responses[:9, :9], "mmi")
    return lambda: compute_affinities(responses, "mmi")


def run_case(prepare: Callable[..., Job], *arguments: Any) -> tuple[float, float, float]:
    use_one_thread()
    job = prepare(*arguments)
    before = resource.getrusage(resource.RUSAGE_SELF)
    job()
    after = resource.getrusage(resource.RUSAGE_SELF)
    user, system = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
    return user, system, after.ru_maxrss * 1024 / 1e6


def list_cases(model: str, photo: Path, scratch: Path) -> Iterator[tuple[Any, ...]]:
    yield (
        "detect 20 images of 0.19 megapixels, one class",
        prepare_detection,
        model,
        photo,
        1,
        0.19,
        20,
    )
    yield "10 times the images", prepare_detection, model, photo, 1, 0.19, 200
    yield "10 times the pixels", prepare_detection, model, photo, 1, 1.9, 20
    yield "10 times the filters", prepare_detection, model, photo, 10, 0.19, 20
    yield (
        "one 12-megapixel image (3.2 times the pixels of all 20)",
        prepare_detection,
        model,
        photo,
        1,
        12,
        1,
    )
    yield "train on 100 synthetic scenes", prepare_training, scratch / "few", 100
    yield "10 times the scenes and objects", prepare_training, scratch / "many", 1000
    yield "`mmi` for 4,690 objects and 4,690 bases", prepare_affinities, 4690


@click.command()
@click.argument("photo", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="voc2007-paper")
def main(photo: Path, model: str) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        rows = (
            [name, *pool.submit(run_case, *case).result()]
            for name, *case in list_cases(model, photo, Path(scratch))
        )
        print_table(["job", "user s", "system s", "peak MB"], rows)


if __name__ == "__main__":
    main()
