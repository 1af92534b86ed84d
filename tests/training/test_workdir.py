import shutil
import threading
from pathlib import Path

import pytest

from mixdet.data.read import read_dataset
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.box_head.view_cache import build_view_cache
from mixdet.training.config import TrainingConfig
from mixdet.training.executor import ProgressExecutor
from mixdet.training.task import create_task
from mixdet.training.workdir import open_work_directory


def replace_text(path: Path, old: str, new: str) -> None:
    path.write_text(path.read_text().replace(old, new))


def edit_boxes(small_dataset: Path, split: str) -> None:
    for path in small_dataset.glob(f"Annotations/{split}*"):
        replace_text(path, "</xmin>", ".5</xmin>")


def swap_image(small_dataset: Path) -> None:
    shutil.copy(
        small_dataset / "JPEGImages/train0001.jpg", small_dataset / "JPEGImages/train0000.jpg"
    )


@pytest.mark.parametrize(
    ("change", "options", "is_kept"),
    [
        (lambda small_dataset: None, {}, True),
        (lambda small_dataset: edit_boxes(small_dataset, "test"), {}, True),
        (lambda small_dataset: edit_boxes(small_dataset, "val"), {}, False),
        (swap_image, {}, False),
        (lambda small_dataset: None, {"colour": False}, False),
        (lambda small_dataset: None, {"components": 2}, True),
    ],
)
def test_open_work_directory_keeps_only_matching_features(small_dataset, change, options, is_kept):
    directory = Path("work")
    with open_work_directory(
        directory, create_task(small_dataset, TrainingConfig("hog"))
    ) as results:
        results.mkdir(parents=True)
        (results / "background.h5").touch()
        (directory / "results/notes.txt").touch()
    change(small_dataset)
    with open_work_directory(
        directory, create_task(small_dataset, TrainingConfig("hog", **options))
    ) as results:
        assert list(directory.rglob("*.h5")) == ([results / "background.h5"] if is_kept else [])
    assert (directory / "results/notes.txt").exists()


def test_open_work_directory_waits_for_run_that_removes_it(small_dataset, monkeypatch):
    task, directory = create_task(small_dataset, TrainingConfig("hog")), Path("work")
    is_waiting, events = threading.Event(), []
    monkeypatch.setattr("click.echo", lambda *message, err: is_waiting.set())

    def run_second():
        with open_work_directory(directory, task):
            events.append(f"second, directory exists: {directory.exists()}")

    with open_work_directory(directory, task):
        second = threading.Thread(target=run_second)
        second.start()
        assert is_waiting.wait(60)
        shutil.rmtree(directory)
        events.append("first")
    second.join()
    assert events == ["first", "second, directory exists: True"]


@pytest.mark.parametrize(("fraction", "is_cached"), [(0.45, True), (0.55, False)])
def test_build_view_cache_uses_at_most_half_of_token_cache(
    small_dataset, tiny_backbone, monkeypatch, fraction, is_cached
):
    records = [record for record in read_dataset(small_dataset).pictures if record.split != "test"]
    plan = BoxHeadPlan(records, ["boat"], TrainingConfig(dataset_tokens=0))
    monkeypatch.setenv("MIXDET_CACHE_SIZE", str(round(plan.estimate_token_bytes() / fraction)))
    build_view_cache(plan, Path("work"), ProgressExecutor(1, None))
    assert (len(list(Path("cache/network").glob("*.cached"))) > len(records)) == is_cached
