import json
import re
import shutil

import pytest
from click.testing import CliRunner
from PIL import Image

from mixdet.cli.main import main
from mixdet.data.synthetic import write_scenes


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory, seed=0, train=14, val=3, test=3)
    return directory


@pytest.fixture
def data(scenes, tmp_path, monkeypatch):
    """Return a copy of the scenes, which is also the working directory."""
    monkeypatch.setenv("MIXDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(shutil.copytree(scenes, tmp_path / "data"))
    return tmp_path / "data"


def run_check(*options):
    return CliRunner().invoke(main, ["check", ".", *options], catch_exceptions=False)


def test_check_json_report(data):
    before = sorted(data.rglob("*"))
    result = run_check("--json")
    report = json.loads(result.stdout)
    annotations = "".join(file.read_text() for file in data.rglob("*.xml"))
    assert result.exit_code == 0
    assert report["classes"] == {name: annotations.count(name) for name in ("bird", "boat")}
    assert report["images"] == {"train": 14, "val": 3, "test": 3}
    with Image.open(report["sheet"]) as sheet:
        assert sheet.width > 1000
    assert sorted(data.rglob("*")) == before


def test_check_skip_broken(data):
    (data / "JPEGImages/val0000.jpg").write_bytes(b"")
    (data / "Annotations/test0001.xml").write_text("<annotation>")
    failed, skipped = run_check(), run_check("--skip-broken")
    assert (failed.exit_code, skipped.exit_code) == (1, 0)
    for result in (failed, skipped):
        assert "val0000.jpg" in result.stdout
        assert "test0001.xml" in result.stdout
    assert "--skip-broken" in failed.stderr
    assert [p["fatal"] for p in json.loads(run_check("--json").stdout)["problems"]] == [True, True]


def test_check_too_few_boxes(data):
    (data / "ImageSets/Main/train.txt").write_text("train0000")
    result = run_check()
    assert result.exit_code == 1
    assert "no class has 5 usable boxes" in result.stderr


def test_check_class_name_with_markup(data):
    for file in data.rglob("*.xml"):
        file.write_text(file.read_text().replace("bird", "[/b]:cat:"))
    assert "[/b]:cat:" in run_check().stdout


@pytest.mark.parametrize(("sheet", "exit_code"), [("../a.png", 0), ("a.png", 1), ("../a.txt", 1)])
def test_check_sheet_path(data, sheet, exit_code):
    assert run_check("--sheet", sheet).exit_code == exit_code
    assert (data / sheet).exists() == (exit_code == 0)


def test_check_matches_train_errors(data):
    for file in data.rglob("*.xml"):
        thin_box = "<xmin>1</xmin><ymin>1</ymin><xmax>300</xmax><ymax>9</ymax>"
        file.write_text(re.sub(r"(?s)<xmin>.*?</ymax>", thin_box, file.read_text()))
    checked = run_check()
    trained = CliRunner().invoke(main, ["train", ".", "-o", "../model.h5"])
    assert (checked.exit_code, trained.exit_code) == (1, 1)
    for result in (checked, trained):
        assert "class 'bird' has too thin boxes" in result.stderr


def test_check_groups_warnings(data):
    for i in range(9):
        shutil.copy(data / "JPEGImages/val0000.jpg", data / f"photo {i}.jpg")
    output = run_check().stdout
    assert output.count("has no annotation") == 2
    assert "and 7 more like these" in output
    assert len(json.loads(run_check("--json").stdout)["problems"]) == 9
