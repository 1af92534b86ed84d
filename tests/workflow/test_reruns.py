"""A change reruns exactly the jobs that depend on it."""

import os
import sys
from xml.etree import ElementTree

import pytest
from PIL import Image, ImageOps

POINT = "trainval/bird/mmi/2/latent/c0.05-overlap0.7"
BATCH = "trainval/bird/exemplars/svm/0"

# Each is a job with all its downstream jobs.
EVALUATE = {f"{POINT}/evaluate", "tabulate"}
DETECT = {f"{POINT}/detect"} | EVALUATE
LEARN = {f"{POINT}/learn"} | DETECT
CLUSTER = {"trainval/bird/mmi/2/cluster"} | LEARN
RESPONSES = {f"{BATCH}/responses", "trainval/bird/mmi/affinity", "trainval/bird/mmi/spectrum"}
RESPONSES |= CLUSTER
EXEMPLARS = {f"{BATCH}/exemplars"} | RESPONSES


def reindex_and_list_pending(project):
    """Return the pending jobs after reindexing, since a dry run stops at a stale index."""
    assert project.run_jobs(target="index") == {"index"}
    return project.list_pending_jobs()


def flip_image(image):
    ImageOps.mirror(Image.open(image)).save(image)


def shift_box(data, split, label):
    for file in sorted(data.glob(f"Annotations/{split}*.xml")):
        tree = ElementTree.parse(file)
        if (left := tree.find(f"object[name='{label}']/bndbox/xmin")) is not None:
            left.text = str(float(left.text) + 3)
            return tree.write(file)
    raise AssertionError(f"no {label} in {split}")


def test_rerun_nothing_without_change(project):
    assert "Nothing to be done" in project.run_workflow()


def test_rerun_only_index_after_moving_data(project, data):
    assert project.run_jobs() == {"index"}
    os.utime(data / "JPEGImages/train0000.jpg")
    assert project.run_jobs() == {"index"}


def test_rerun_training_after_train_image_edit(project, data):
    flip_image(data / "JPEGImages/train0000.jpg")
    assert reindex_and_list_pending(project) == {"features/train/0", "background"} | EXEMPLARS


def test_rerun_only_detection_after_test_image_edit(project, data):
    flip_image(data / "JPEGImages/test0000.jpg")
    assert project.run_jobs() == {"index", "features/test/0"} | DETECT


def test_rerun_class_after_train_box_edit(project, data):
    shift_box(data, "train", "bird")
    assert reindex_and_list_pending(project) == EXEMPLARS


def test_rerun_only_evaluation_after_test_box_edit(project, data):
    shift_box(data, "test", "bird")
    shift_box(data, "train", "boat")
    assert project.run_jobs() == {"index"} | EVALUATE


@pytest.mark.parametrize(
    ("section", "key", "expected"),
    [("learning", "rounds", LEARN), ("exemplars", "calibration_images", RESPONSES)],
)
def test_rerun_stage_after_setting_change(project, section, key, expected):
    project.config[section][key] += 1
    assert project.list_pending_jobs() == expected


def test_rerun_only_new_class_and_point(project):
    project.config["classes"].append("boat")
    project.config["grid"].append(
        {"classes": ["bird"], "measures": ["mmi"], "components": [3], "variants": ["latent"]}
    )
    new_class = {job.replace("bird", "boat") for job in EXEMPLARS}
    new_point = {job.replace("mmi/2", "mmi/3") for job in CLUSTER}
    assert project.list_pending_jobs() == new_class | new_point


def test_rerun_nothing_after_reinstall_or_comment(project, edit_code, tmp_path):
    (tmp_path / "new install/venv").symlink_to(sys.prefix)
    project.python = [tmp_path / "new install/venv/bin/python"]
    edit_code("training/svm/solver.py", "# A comment.")
    assert project.list_pending_jobs() == set()


def test_rerun_importing_stage_after_code_edit(project, edit_code):
    edit_code("training/latent_svm/mining.py")
    assert project.list_pending_jobs() == LEARN


def test_rerun_only_plots_after_figure_code_edit(project, edit_code):
    plots = project.run_jobs(target="all")
    for module in project.package.glob("experiments/figures/*.py"):
        edit_code(module)
    assert project.list_pending_jobs(target="all") == plots == {"figures/precision_recall/bird"}
