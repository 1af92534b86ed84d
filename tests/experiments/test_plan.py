"""The plan of a run, without Snakemake."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from mixdet.cli.run import get_workflow_root
from mixdet.errors import InputError
from mixdet.experiments import resources
from mixdet.experiments.config import validate_config
from mixdet.experiments.figures import targets
from mixdet.experiments.grid import KERNEL_DIR, MIXTURE_DIR
from mixdet.experiments.plan import ExperimentPlan, JobContext
from mixdet.experiments.stages.data import build_manifest
from mixdet.features.settings import FeatureSettings

BLOCK = {"measures": ["mmi"], "components": [3], "variants": ["latent"]}
BOX = [10, 10, 70, 70]
# The split, label, box and number of images.
CATS_AND_DOGS = [
    ("train", "cat", BOX, 100),
    ("val", "cat", BOX, 30),
    ("train", "Big dog", BOX, 20),
    ("test", "cat", BOX, 1),
]


def create_config(**overrides):
    schema = get_workflow_root() / "workflow/schemas/config.schema.yaml"
    return validate_config({"name": "pets", "data": {"path": "pets"}} | overrides, schema)


@pytest.fixture
def create_plan(make_record, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def create_plan(groups=CATS_AND_DOGS, **overrides):
        records = [
            make_record(f"{split}{label}{index}", [box], labels=[label], split=split)
            for split, label, box, count in groups
            for index in range(count)
        ]
        plan = ExperimentPlan(create_config(**{"grid": [BLOCK]} | overrides))
        plan.results.mkdir(parents=True, exist_ok=True)
        manifest = build_manifest(records, [], Path(), FeatureSettings())
        manifest |= {"source_digest": plan.compute_source_digest()}
        plan.manifest_path.write_text(json.dumps(manifest))
        return plan

    return create_plan


def test_validate_config_coerces_scalars():
    config = create_config(
        name=2007,
        classes=[0, "cat"],
        c={"mmi": "1e-3"},
        exemplars={"cap": "1e3"},
        learning={"voting": "True", "template_area": ["3e3", 5000], "mining_stride": "1"},
        experiments={"more": [BLOCK | {"c": ["2E-4"], "components": [3.0]}]},
    )
    assert (config["name"], config["classes"]) == ("2007", ["0", "cat"])
    assert (config["c"]["mmi"], config["c"]["ar"]) == (0.001, 0.004)
    assert config["learning"] == {"voting": True, "template_area": [3000, 5000], "mining_stride": 1}
    (block,) = config["experiments"]["more"]
    assert json.dumps([config["exemplars"]["cap"], block["components"], block["c"]]) == (
        "[1000, [3], [0.0002]]"
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"c": {"mmi": "small"}}, "config.c.mmi: 'small' is not of type 'number'"),
        ({"c": {"mmi": float("nan")}}, "config.c.mmi: 'nan' is not of type 'number'"),
        ({"c": {"mmmi": 1}}, "'mmmi' was unexpected"),
        ({"seed": 1.5}, "config.seed: 1.5 is not of type 'integer'"),
        ({"validation": [BLOCK | {"measures": ["im"]}]}, "'im' is not one of ['ar', 'hog'"),
        ({"experiments": {"x": [BLOCK | {"variants": ["fine"]}]}}, "'fine' is not one of"),
    ],
)
def test_validate_config_names_invalid_value(overrides, message):
    with pytest.raises(InputError) as error:
        create_config(**overrides)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"grid": []}, "`grid` has no point"),
        ({"classes": ["cta"]}, "class 'cta' is not in pets; usable: Big dog, cat"),
        ({"groups": CATS_AND_DOGS[:1]}, "pets has no val split"),
    ],
)
def test_get_points_rejects_unusable_grid(create_plan, overrides, message):
    with pytest.raises(InputError, match=message):
        create_plan(**overrides).get_points()


def test_is_manifest_current_tracks_data_and_features(create_plan):
    Path("pets").mkdir()
    plan = create_plan()
    assert ExperimentPlan(create_config(seed=5)).is_manifest_current()
    assert not ExperimentPlan(create_config(features={"scale": 2})).is_manifest_current()
    Path("pets/new.jpg").touch()
    assert not plan.is_manifest_current()


@pytest.mark.parametrize(
    ("measure", "exemplar_count", "batches"),
    [
        ("mmi", 70, "svm/0 svm/1"),
        ("e", 130, "svm/0 svm/1 svm/2"),
        ("hog", 130, "hog/0 hog/1 hog/2"),
    ],
)
def test_get_response_paths_caps_by_measure(create_plan, measure, exemplar_count, batches):
    job = JobContext(create_plan(exemplars={"cap": 70}), label="cat", measure=measure)
    assert job.exemplar_count == exemplar_count
    assert job.get_response_paths() == [
        f"results/pets/trainval/cat/exemplars/{batch}/responses.h5" for batch in batches.split()
    ]


def test_get_training_shards_excludes_val_and_test(create_plan):
    job = JobContext(create_plan(), training_split="train", label="cat")
    assert job.positive_count == 100
    assert job.get_training_shards() == ["results/pets/features/train/0.h5"]
    assert job.get_evaluation_shards() == ["results/pets/features/val/0.h5"]


def test_get_point_paths_round_trips_through_wildcards(create_plan):
    block = BLOCK | {"variants": ["fixed-fine-noflip"], "parts": [4], "kernels": ["rbf"]}
    plan = create_plan(grid=[block], classes=["cat"], c={"mmi": 1e-5}, store_fine_features=True)
    wildcards = {"training_split": "trainval", "seed_suffix": "", "label": "cat", "measure": "mmi"}
    wildcards |= {"components": "3", "variant": "fixed-fine-noflip", "c": "1e-05", "overlap": "0.7"}
    wildcards |= {"parts": "4", "scales": "multiscale", "kernel": "rbf"}
    assert targets.get_point_paths("tabulate", "model.h5", JobContext(plan)) == [
        f"results/pets/{KERNEL_DIR}/weighted/model.h5".format(**wildcards)
    ]
    assert KERNEL_DIR.is_relative_to(MIXTURE_DIR)
    job = JobContext.from_wildcards(plan, wildcards)
    assert (job.c, job.overlap) == (1e-5, 0.7)
    assert job.flags._asdict() == {"latent": False, "fine": True, "mirrored": False}
    assert all("/fine/" in path for path in job.get_training_shards())


def test_get_point_paths_separates_seeds(create_plan):
    plan = create_plan(grid=[BLOCK | {"seeds": [0, 7]}], classes=["cat"], seed=7)
    models = targets.get_point_paths("table1", "model.h5", JobContext(plan))
    assert [Path(path).parts[2] for path in models] == ["trainval-seed0", "trainval"]
    jobs = [JobContext(plan, "trainval", end, label="cat", measure="mmi") for end in ("-seed0", "")]
    assert "/trainval-seed0/" in jobs[0].get_response_paths()[0]
    assert [job.seed for job in jobs] == [0, 7]


def test_get_default_figures_skips_class_without_test_objects(create_plan):
    plan = create_plan()
    assert [point.label for point in plan.get_points()] == ["Big dog", "cat"]
    assert [path.stem for path in targets.get_default_figures(JobContext(plan))] == ["cat"]


def test_find_report_figures_skips_unconfigured_figure(create_plan):
    plan = create_plan()
    (plan.results / "figures").mkdir()
    for name in ("figure2", "figure7", "table1"):  # The grid lacks figure 7's baseline.
        (plan.results / f"figures/{name}.csv").touch()
    paths = targets.find_report_figures(JobContext(plan))
    assert [path.stem for path in paths] == ["figure2", "table1"]


def test_detector_classes_exclude_skipped_classes(create_plan):
    groups = [*CATS_AND_DOGS, ("train", "speck", [0, 0, 6, 6], 30)]
    plan = create_plan(groups)
    assert plan.detector_classes == ["Big dog", "cat"]
    assert "too small" in plan.detector_skipped["speck"]
    assert create_plan(groups, classes=["cat", "Big dog"]).detector_classes == ["Big dog", "cat"]
    assert create_plan(groups, classes=["cat"]).detector_skipped == {}
    with pytest.raises(InputError, match=r"class 'speck' .*too small"):
        _ = create_plan(groups, classes=["speck"]).detector_classes


def test_detector_classes_reject_feature_groups(create_plan):
    with pytest.raises(InputError, match=r"features\.groups must be empty"):
        _ = create_plan(features={"groups": ["brightness"]}).detector_classes


def test_estimate_job_cost_grows_with_size_and_attempt(create_plan):
    plan = create_plan()
    plain, fine = (
        resources.estimate_job_cost("learn", JobContext(plan, label="cat", variant=variant))
        for variant in ("latent", "latent-fine")
    )
    assert resources.request_memory_mb(fine, 1) > resources.request_memory_mb(plain, 1)
    assert resources.request_minutes(plain, 3) == 4 * resources.request_minutes(plain, 1)


def test_plan_imports_no_numpy():
    script = (
        "import sys, mixdet.experiments.figures.targets, mixdet.experiments.resources;"
        "sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
