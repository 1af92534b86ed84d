"""The shipped profile on a real cluster, which `make test-slurm` starts."""

import os
import subprocess

import pytest
from snakemake.profiles import ProfileConfigFileParser

from mixdet.cli.run import get_workflow_root

PYTHON = os.environ.get("MIXDET_SLURM_PYTHON")


@pytest.mark.parametrize(("storage", "command"), [("slurmdbd", "sacct"), ("none", "squeue")])
def test_profile_selects_status_command(storage, command, tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f"#!/bin/sh\necho AccountingStorageType = accounting_storage/{storage}\n")
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with (get_workflow_root() / "profiles/slurm/config.yaml").open() as file:
        assert ProfileConfigFileParser().parse(file)["slurm-status-command"] == command


def list_submissions():
    """Yield the rule or group, state, MB and minutes of each submitted job, in order."""
    listing = subprocess.check_output(
        ["squeue", "--noheader", "--states=all", "--sort=i", "--format=%k %T %m %l"], text=True
    )
    for line in listing.splitlines():
        comment, state, memory, limit = line.split()
        minutes = limit.split(":")[-2]
        yield comment.split("_")[1], state, int(memory.removesuffix("M")), int(minutes)


@pytest.mark.skipif(not PYTHON, reason="needs a cluster: run make test-slurm")
def test_profile_matches_local_run_and_retries_with_more_resources(fresh, finished):
    fresh.python = [PYTHON]
    fresh.config["data"] = finished.config["data"]
    # Simulates an out-of-memory kill, which a cluster without cgroups cannot enforce.
    fresh.schedule_kill("job only", "learn")
    arguments = [
        *("--profile", str(fresh.checkout / "profiles/slurm"), "--slurm-no-account"),
        *("--slurm-init-seconds-before-status-checks=2", "--seconds-between-status-checks=2"),
    ]
    fresh.run_workflow(*arguments)
    assert fresh.read_table() == finished.read_table()

    names, states, megabytes, minutes = zip(*list_submissions(), strict=True)
    assert names == (
        *("index", "features", "features", "features", "background"),
        *("batch", "graph", "models", "models", "tabulate"),
    )
    assert states == ("COMPLETED",) * 7 + ("FAILED", "COMPLETED", "COMPLETED")
    assert (megabytes[8], minutes[8]) == (2 * megabytes[7], 2 * minutes[7])

    # What the cluster made is up to date for a local run too.
    assert fresh.list_pending_jobs() == set()
