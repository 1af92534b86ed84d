"""Compute, without running it, how long a whole run would take on many cores.

    snakemake index --cores 1 --configfile config/voc2007.yaml
    python benchmarks/many_cores.py config/voc2007.yaml config/voc2007-full.yaml

The jobs and their order are Snakemake's own. A job that has run in this directory takes the CPU
time in its log. Any other takes its estimate, scaled by the error on measured jobs of its kind.
"""

import contextlib
import heapq
import io
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import click
from snakemake.api import SnakemakeApi
from snakemake.settings.types import ConfigSettings, ResourceSettings

from mixdet.cli.run import get_workflow_root

Job = Any
Graph = dict[Job, set[Job]]
"""Each job, and its dependencies."""


@click.command(help=__doc__)
@click.argument("configs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--cores", default=64, show_default=True)
def main(configs: tuple[Path, ...], cores: int) -> None:
    graph, estimates = plan_jobs(configs)
    seconds = estimate_job_seconds(estimates)
    path = find_critical_path(graph, seconds)
    print(f"\nCritical path, {sum(seconds[job] for job in path) / 60:.1f} min:")
    for job in path:
        print(f"{seconds[job]:8.0f} s  {job.log[0]}")
    total, wall = sum(seconds.values()), simulate_wall_time(graph, seconds, cores)
    print(f"\n{len(graph)} jobs, {total / 3600:.1f} CPU h")
    print(f"Computed for {cores} cores: {wall / 60:.0f} min, {total / wall / cores:.0%} busy")


def plan_jobs(configs: tuple[Path, ...]) -> tuple[Graph, dict[Job, float]]:
    """Return the default target's job graph, and each job's estimated seconds."""
    with SnakemakeApi() as snakemake, contextlib.redirect_stdout(io.StringIO()):
        api = snakemake.workflow(
            ResourceSettings(cores=1),
            ConfigSettings(configfiles=configs),
            snakefile=get_workflow_root() / "Snakefile",
        )
        api.dag().printrulegraph()
        dag, cost = api._workflow.dag, api._workflow.globals["get_job_cost"]
        if any(dag.checkpoint_jobs):
            raise click.ClickException("the index is out of date: run the target `index` first")
        graph = {job: set(dag.dependencies[job]) for job in dag.jobs if job.output}
        return graph, {job: cost(job.name, *job.wildcards.items()).seconds for job in graph}


def estimate_job_seconds(estimates: dict[Job, float]) -> dict[Job, float]:
    """Return each job's CPU seconds, and print how many of them were measured."""
    kinds = defaultdict(list)
    for job in estimates:
        kinds[get_job_kind(job)].append(job)
    seconds: dict[Job, float] = {}
    print(f"{'kind':20} {'jobs':>6} {'measured':>9} {'scale':>6} {'CPU min':>8}")
    for kind, jobs in sorted(kinds.items()):
        measured = {job: logged for job in jobs if (logged := read_logged_seconds(job))}
        scale = sum(measured.values()) / sum(estimates[job] for job in measured) if measured else 1
        seconds |= {job: scale * estimates[job] for job in jobs} | measured
        minutes = sum(seconds[job] for job in jobs) / 60
        print(f"{kind:20} {len(jobs):6} {len(measured):9} {scale:6.2f} {minutes:8.1f}")
    return seconds


def get_job_kind(job: Job) -> str:
    if "fine" in job.wildcards_dict.get("variant", ""):
        return f"{job.name} fine"
    return f"{job.name} {job.wildcards_dict.get('basis', '')}"


def read_logged_seconds(job: Job) -> float | None:
    log = Path(job.log[0])
    done = re.search(r"done: ([\d.]+) CPU s", log.read_text()) if log.exists() else None
    return float(done[1]) if done else None


def find_critical_path(graph: Graph, seconds: dict[Job, float]) -> list[Job]:
    """Return the longest chain of dependent jobs."""
    chains: dict[Job, tuple[float, list[Job]]] = {}
    for job in TopologicalSorter(graph).static_order():
        before = (chains[dependency] for dependency in graph[job])
        length, chain = max(before, key=lambda pair: pair[0], default=(0, []))
        chains[job] = (length + seconds[job], [*chain, job])
    return max(chains.values(), key=lambda pair: pair[0])[1]


def simulate_wall_time(graph: Graph, seconds: dict[Job, float], cores: int) -> float:
    """Return the run's seconds if each free core takes the ready job of the highest priority."""
    sorter = TopologicalSorter(graph)
    sorter.prepare()
    ready: list[tuple[float, str, Job]] = []
    running: list[tuple[float, str, Job]] = []
    now = 0.0
    while sorter.is_active():
        for job in sorter.get_ready():
            priority = job.rule.expand_priority(job.wildcards_dict, job.input, attempt=1)
            heapq.heappush(ready, (-priority, job.log[0], job))
        while ready and len(running) < cores:
            _, name, job = heapq.heappop(ready)
            heapq.heappush(running, (now + seconds[job], name, job))
        now, _, job = heapq.heappop(running)
        sorter.done(job)
    return now


if __name__ == "__main__":
    main()
