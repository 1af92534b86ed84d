"""After any interruption, repeating the command gives the same result table."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

RULES = [
    *("scenes", "index", "features", "background", "exemplars", "responses", "affinity"),
    *("spectrum", "cluster", "learn", "detect", "evaluate", "tabulate"),
]


def run_until_killed(project, target="tabulate"):
    status, output = project.call_snakemake(target=target)
    assert status == -signal.SIGKILL, output


def backdate_files(paths):
    for path in paths:
        os.utime(path, (0, 0))


def test_restart_after_kill_in_every_rule_gives_same_table(fresh, finished):
    # Unlike `finished` it has one core, hence another job order, and a checkout path with a space.
    fresh.copy_workflow(fresh.directory)
    (fresh.directory / ".venv").symlink_to(sys.prefix)
    fresh.python = [fresh.directory / ".venv/bin/python"]
    fresh.schedule_kill("run, while writing", *RULES)
    for rule in RULES:
        run_until_killed(fresh)
        assert (fresh.probe_directory / f"{rule}.killed").exists()
        assert len(fresh.find_temp_files()) == (rule != "scenes")
        backdate_files(fresh.find_temp_files())
        fresh.remove_locks()
    fresh.run_workflow()
    assert fresh.read_table() == finished.read_table()
    assert not fresh.find_temp_files()


def test_restart_reruns_incomplete_job(project):
    # The model on disk will have the new setting, and Snakemake's record of it the old one.
    project.config["learning"]["rounds"] += 1
    project.schedule_kill("run, after writing", "learn")
    run_until_killed(project)
    project.config["learning"]["rounds"] -= 1
    assert any(job.endswith("learn") for job in project.list_pending_jobs())

    # Also when the data is reindexed, which at first hides all later jobs from Snakemake.
    project.config["data"]["skip_broken"] = True
    project.run_workflow("--unlock")
    assert "Run the same command once more" in project.expect_failure()
    assert any(job.endswith("learn") for job in project.list_pending_jobs())


def test_restart_rejects_job_that_outlived_its_run(project):
    project.schedule_kill("run, after writing", "learn")
    (model,) = project.results.rglob("model.h5")
    project.config["learning"]["rounds"] += 1
    run_until_killed(project)
    # On a cluster such a job clears its incomplete marker, but records no settings.
    for directory in ("incomplete", "metadata"):
        shutil.rmtree(project.directory / ".snakemake" / directory)
    target = str(model.relative_to(project.directory))
    assert f"--forcerun {target}\n" in project.expect_failure("--dry-run")
    assert any(job.endswith("learn") for job in project.run_jobs("--dry-run", "--forcerun", target))


def test_restart_keeps_recent_temp_files(project):
    temp_file = project.results / "features/train/.partial-0123abcd.h5"
    temp_file.touch()
    assert project.run_jobs("--force") == {"tabulate"}
    assert temp_file.exists()


def test_restart_repeats_killed_download(fresh, archives):
    fresh.config["data"] = {"path": "resources/scenes", "archives": archives}
    fresh.schedule_kill("run, while writing", "download")
    run_until_killed(fresh, "download")
    assert not (fresh.directory / "resources/scenes").exists()
    assert sorted(path.suffix for path in fresh.find_temp_files()) == ["", ".lock"]
    backdate_files(fresh.find_temp_files())
    fresh.run_workflow("--unlock")
    assert fresh.run_jobs(target="index") == {"download", "index"}
    assert not fresh.find_temp_files()


def get_small_disk_prefix(directory):
    """Return a command prefix that mounts 200 kB at `directory`, or None if that is forbidden."""
    script = 'mount -t tmpfs -o size=200k disk "$0" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, directory]
    is_allowed = shutil.which("unshare") and subprocess.run([*command, "true"]).returncode == 0
    return command if is_allowed else None


def test_full_disk_leaves_no_partial_file(project, finished):
    shard = project.results / "features/test/0.h5"
    shard.unlink()
    small_files = ["sh", "-c", 'ulimit -f 500 && exec "$@"', "sh"]
    prefix = get_small_disk_prefix(shard.parent) or small_files
    # A file keeps Snakemake from removing the directory, which is listed before the unmount.
    script = 'touch "$0/other"; "$@" || { ls -A "$0" > listing; exit 1; }'
    project.python = [*prefix, "sh", "-c", script, shard.parent, sys.executable]
    output = project.expect_failure(target=str(shard.relative_to(project.directory)))
    assert "No space left on device" in output or "File too large" in output
    assert "Traceback" not in output
    assert (project.directory / "listing").read_text() == "other\n"

    project.python = [sys.executable]
    assert {"features/test/0", "tabulate"} <= project.run_jobs("--forcerun", "detect")
    assert project.read_table() == finished.read_table()


def test_small_disk_is_rejected_before_features(fresh, finished):
    fresh.config["data"] = finished.config["data"]
    fresh.results.mkdir(parents=True)
    if not (prefix := get_small_disk_prefix(fresh.results)):
        pytest.skip("needs to mount a small disk")
    fresh.python = [*prefix, sys.executable]
    output = fresh.expect_failure()
    assert "too little disk in results/minimal" in output
    assert "rule features" not in output
