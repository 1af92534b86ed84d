"""Data sources, and the errors for an invalid dataset or config."""

import csv
import shutil
from pathlib import Path
from statistics import fmean

import pytest

from mixdet.data.synthetic import write_scenes


def test_download_repeats_only_if_directory_is_missing(fresh, archives):
    fresh.config["data"] = {"path": "resources/scenes", "archives": archives}
    assert fresh.run_jobs(target="index") == {"download", "index"}
    assert fresh.list_pending_jobs("index") == set()
    shutil.rmtree(fresh.directory / "resources/scenes")
    assert fresh.list_pending_jobs("index") == {"download", "index"}


def test_download_keeps_local_copy(project, data, archives):
    before = sorted(data.rglob("*"))
    project.config["data"]["archives"] = archives
    assert project.run_jobs() == {"download", "index"}
    assert sorted(data.rglob("*")) == before
    assert not (data.parent / "downloads").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"learning": {"rouns": 2}}, "minimal.json: config.learning: Additional properties"),
        ({"classes": ["brid"]}, "class 'brid' is not in"),
        ({"data": {"path": "nowhere"}}, "nowhere: no such file or"),
    ],
    ids=["misspelt key", "unknown class", "missing data"],
)
def test_invalid_config_prints_one_message(project, overrides, message):
    project.config |= overrides
    output = project.expect_failure()
    assert output.count(message) == 1
    assert "Traceback" not in output


def test_tabulate_without_test_split_uses_val(fresh, tiny_backbone_environment):
    """It also covers `seeds` and the measure `embedding`."""
    write_scenes(fresh.directory / "my scenes", seed=0, train=24, val=10, test=0)
    fresh.config["data"] = {"path": "my scenes"}
    fresh.config["grid"][0] |= {"measures": ["ar", "embedding"], "seeds": [0, 1]}
    fresh.environment |= tiny_backbone_environment
    assert "AP on the val split" in fresh.run_workflow(target="tabulate table1 claims")
    points, table, claims = (
        list(csv.DictReader((fresh.results / name).read_text().splitlines()))
        for name in ("ap.csv", "figures/table1.csv", "figures/claims.csv")
    )
    assert {row["split"] for row in (*points, *table, *claims)} == {"val"}
    assert [Path(row["model"]).parts[2] for row in points] == ["train", "train-seed1"] * 2
    assert points[0]["objective"] != points[1]["objective"]
    ar, embedding = (fmean(float(row["ap"]) for row in points[i : i + 2]) for i in (0, 2))
    assert [float(row["ap"]) for row in table] == pytest.approx([ar, embedding], abs=1e-5)
    assert float(claims[0]["difference"]) == pytest.approx(embedding - ar, abs=1e-5)
    assert claims[0]["seeds"] == "2"


def test_index_names_broken_annotation(project, data):
    (data / "Annotations/train0002.xml").write_text("<annotation>")
    output = project.expect_failure()
    assert output.count("train0002.xml") == 1
    assert "most recent call last" not in output


def test_detect_names_damaged_model(project):
    (model,) = project.results.rglob("model.h5")
    model.write_bytes(model.read_bytes()[:5000])
    output = project.expect_failure()
    assert output.count("model.h5: damaged") == 1
    assert "most recent call last" not in output
