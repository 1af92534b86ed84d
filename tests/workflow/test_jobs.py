"""The threads, provenance, scheduling and resource estimates of jobs."""

import csv
import inspect
import io
import json
import re
import shlex
from pkgutil import resolve_name

import h5py
import pytest
from humanfriendly import parse_size

from mixdet.utils.hashing import compute_code_version


def test_reference_run_has_positive_ap(finished):
    (row,) = csv.DictReader(io.StringIO(finished.read_table()))
    assert float(row["ap"]) > 0


def test_jobs_use_one_thread(finished):
    threads = {path.stem: path.read_text() for path in finished.probe_directory.glob("*.threads")}
    assert threads.keys() >= {"features", "exemplars", "spectrum", "cluster", "learn", "detect"}
    assert set(threads.values()) == {"1"}


def test_artifacts_record_settings_and_code(finished):
    stages = {}
    for path in finished.results.rglob("*.h5"):
        with h5py.File(path, locking=False) as file:
            assert file.attrs["code"] == compute_code_version(file.attrs["stage"])
            stages[file.attrs["stage"]] = json.loads(file.attrs["settings"])
    assert len(stages) == 11
    assert stages["mixdet.experiments.stages.mixtures:train_grid_point"]["settings"]["c"] == 0.05


def trace_scheduler(project, *arguments):
    """Return the job limit at each of the scheduler's selections, and the finished job count."""
    # The three shards are quick, and two of them have to wait.
    output = project.run_workflow(
        "--verbose", "--forcerun", "features", "--until", "features", *arguments
    )
    limits = re.findall(r"Resources after job selection: .*'_job_count': (\d+)", output)
    return [int(count) for count in limits], output.count("Finished jobid")


def test_scheduler_runs_only_when_job_ends(project):
    limits, job_count = trace_scheduler(project)
    assert 0 < len(limits) <= job_count


def test_scheduler_keeps_user_rate_limit(project):
    assert max(trace_scheduler(project, "--max-jobs-per-timespan", "7/1s")[0]) == 7


def parse_estimated_bytes(output):
    return parse_size(re.search(r"Estimate: .* of CPU and (.*) of disk", output)[1])


def test_estimate_counts_only_missing_features(project):
    shard = project.results / "features/train/0.h5"
    target, size = str(shard.relative_to(project.directory)), shard.stat().st_size
    assert parse_estimated_bytes(project.run_workflow("--dry-run", "--force", target=target)) == 0
    shard.unlink()
    estimate = parse_estimated_bytes(project.run_workflow("--dry-run", target=target))
    assert estimate == pytest.approx(size, rel=0.01)


def test_memory_request_grows_with_job_size(project):
    project.config["grid"][0] |= {"components": [3], "variants": ["latent", "latent-fine"]}
    output = project.run_workflow("--dry-run")
    memory = dict(re.findall(r"(?s)rule learn:.*?variant=([\w-]+).*?mem_mb=(\d+)", output))
    assert int(memory["latent-fine"]) > int(memory["latent"])


def test_store_fine_features_keeps_results(project):
    project.config["grid"][0]["variants"] = ["latent-fine"]
    assert not any(job.startswith("features") for job in project.run_jobs())
    computed, project.config["store_fine_features"] = project.read_table(), True
    jobs = project.run_jobs()
    assert {"features/fine/train/0", "features/fine/test/0"} < jobs
    assert any(job.endswith("/learn") for job in jobs)
    assert project.read_table() == computed


def test_rule_arguments_match_stage_signatures(project):
    project.config["features"]["network"] = "dinov2"
    project.config["store_fine_features"] = True
    block = {"measures": ["ar", "mmi", "embedding"], "components": [3], "variants": ["latent"]}
    rescored = block | {"variants": ["latent-fine"], "parts": [3], "kernels": ["rbf"]}
    project.config |= {"grid": [block, rescored | {"seeds": [7]}], "validation": [block]}
    project.config["experiments"] = {"kernels": [rescored]}
    project.run_workflow(target="index")
    targets = "all paper claims kernels part_models validation report"
    output = project.run_workflow("--dry-run", "--printshellcmds", target=targets)
    project.config["features"]["network"] = "none"
    project.run_workflow(target="index")
    output += project.run_workflow("--dry-run", "--printshellcmds", target="detector")
    functions = set()
    for command in re.findall(r"-m mixdet\.experiments\.stages (.*)", output):
        log_path, _, payload = shlex.split(command)
        call, files = json.loads(payload)
        arguments = call["arguments"] | {name: paths for name, paths in files.items() if paths}
        arguments.pop("rerun_key", None)
        inspect.signature(resolve_name(call["stage"])).bind(**arguments)
        if "seed" in arguments:
            assert arguments["seed"] == (7 if "-seed7/" in log_path else 0)
        functions.add(call["stage"])
    rules = "".join(path.read_text() for path in project.checkout.glob("workflow/rules/*.smk"))
    expected = re.findall(r'call_stage\(\s*"(?!data:)(\S+)"', rules)
    assert functions == {f"mixdet.experiments.stages.{function}" for function in expected}
