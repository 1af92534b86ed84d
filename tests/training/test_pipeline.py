import json
import re
from pathlib import Path
from statistics import fmean

from click.testing import CliRunner

import mixdet
from mixdet.cli.main import main


def compute_test_ap(
    data: Path, model: Path, images: list[Path], detections_path: Path
) -> dict[str, float]:
    def run_command(*arguments):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments])
        assert result.exit_code == 0, result.output
        return result.stdout

    run_command("detect", model, *images, "--threshold=-inf", "-o", detections_path)
    return json.loads(run_command("evaluate", data, detections_path, "--json"))["ap_all_points"]


def test_train_special_characters_in_names(trained, tmp_path):
    images = sorted(trained.data.glob("JPEGImages/test*"))
    ap = compute_test_ap(trained.data, trained.model, images, tmp_path / "detections.csv")
    assert tuple(mixdet.Detector.load(trained.model).labels) == tuple(ap) == trained.labels
    # Most classes have only a few training boxes.
    assert min(ap.values()) > 0.1
    assert fmean(ap.values()) > 0.6


def test_train_resumes_killed_run(trained):
    before, after = trained.run_log["finished"]
    assert {Path(path).parent.name for path in before} >= {"pyramids", "classes"}
    assert after == before


def test_train_does_not_modify_user_files(trained):
    before, after = trained.run_log["data"]
    assert after == before
    assert (trained.workdir / "notes.txt").read_text() == "mine"
    assert set(trained.model.parent.iterdir()) == {trained.model, trained.report}


def test_train_uses_test_split_for_evaluation_only(trained):
    for mixture in mixdet.Detector.load(trained.model).mixtures:
        assert mixture.training["data"]["pictures"] == 44 + 18
    assert "Test, on 18 images not used for training" in trained.run_log["stdout"]


def test_train_lists_skipped_boxes_and_classes(trained):
    stdout, stderr = trained.run_log["stdout"], trained.run_log["stderr"]
    assert re.search(r"train0001.xml: object \d+ \('yes'\) is under 2 pixels", stderr)
    assert "Skipped boxes: 1." in stdout
    assert "Class 'rare' was not trained: it needs 5 usable boxes" in stdout
    assert "Class 'speck' was not trained: it has too small boxes" in stdout
    assert "Class 'unmatchable' was not trained: it has only boxes in the train split" in stdout
    assert re.search(r"Class 'yes': 1 of \d+ boxes were not used in training", stdout)


def test_train_prints_results_and_paths(trained):
    stdout = trained.run_log["stdout"]
    assert re.search(r"=1\+1 +[01]\.\d{3} +\d+ +\d +(yes|no) +0\.\d\d +\d+ +0%", stdout)
    assert "Val mAP50: 0." in stdout
    assert re.search(r"Latency: \d+ ms per image on one core", stdout)
    assert f"Model:  {trained.model}\nReport: {trained.report}\n" in stdout
    assert "% done" in trained.run_log["stderr"]
    assert "\x1b" not in trained.run_log["stderr"]


def test_train_with_parts(trained, tmp_path):
    model = tmp_path / "model.h5"
    options = ["--classes=yes,unmatchable", "--components=1", "--parts=3", "--kernel=rbf"]
    arguments = [str(trained.data), "-o", str(model), "--workdir", str(tmp_path), *options]
    result = CliRunner().invoke(main, ["train", "--features=hog", *arguments])
    assert result.exit_code == 0, result.output
    assert "Without parts it is 0." in result.stdout
    assert "Class 'unmatchable' was not trained" in result.stdout
    (mixture,) = mixdet.Detector.load(model).mixtures
    assert list(mixture.part_rescorer.svms) == [0]
    assert f" {mixture.threshold:.2f} " in result.stdout

    detect = ["detect", str(model), *map(str, sorted(trained.data.glob("JPEGImages/test*")))]
    with_parts, without_parts = (
        CliRunner().invoke(main, detect + flags).stdout for flags in ([], ["--no-parts"])
    )
    assert min(with_parts.count("yes"), without_parts.count("yes")) > 2
    assert with_parts != without_parts


def test_train_on_voc_subset(shared, tmp_path):
    data, model = shared / "data/voc-mini", tmp_path / "model.h5"
    mixdet.train(data, model, classes=["bus", "bicycle"], features="hog", cores=2, quiet=True)
    names = next(data.rglob("ImageSets/Main/test.txt")).read_text().split()
    images = [path for path in data.rglob("*.jpg") if path.stem in names]
    ap = compute_test_ap(data, model, images, tmp_path / "detections.csv")
    assert ap["bicycle"] > 0.3
    assert ap["bus"] > 0.3


def test_train_python_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXDET_CACHE", str(tmp_path / "cache"))
    page = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)), names)
    assert set(names["detections"].labels) == {"boat"}
    assert names["summary"].ap_all_points["boat"] > 0.5
    assert Path("boats.report.html").exists()
    assert list(Path("cache/runs").iterdir()) == []
