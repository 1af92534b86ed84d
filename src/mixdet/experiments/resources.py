"""Estimates of each job's CPU time, memory and disk. The Snakefile imports this module.

The constants were fitted to the logs of runs on VOC2007 with the default settings.
"""

import math
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from humanfriendly import format_size, format_timespan

from mixdet.experiments.plan import JobContext

_STARTUP_SECONDS = 1.0
_STARTUP_MB = 250
_SCANNING_RULES = ("detect", "propose", "windows")
# Two-scale (+S) pyramids against plain ones: size, scan time, and seconds to compute per plain MB.
_FINE_GROWTH = 5
_FINE_SLOWDOWN = 2.5
_FINE_SECONDS = 0.038


class JobCost(NamedTuple):
    seconds: float
    memory_mb: float = 0
    disk_mb: float = 0


# Both requests add a margin for other data and processors, and two Snakemake processes' overhead.
def request_memory_mb(cost: JobCost, attempt: int) -> int:
    return math.ceil(500 + 2 * cost.memory_mb) * 2 ** (attempt - 1)


def request_minutes(cost: JobCost, attempt: int) -> int:
    return math.ceil(5 + 4 * cost.seconds / 60) * 2 ** (attempt - 1)


def summarize_costs(
    costs: Sequence[JobCost], outputs: Iterable[Path], directory: Path
) -> tuple[str, bool]:
    """Return the total of `costs` as text, and whether it fits on the disk of `directory`.

    Those `outputs` that exist will be replaced, so their size is subtracted.
    """
    replaced = sum(path.stat().st_size for path in outputs if path.exists())
    needed = max(round(1e6 * sum(cost.disk_mb for cost in costs) - replaced), 0)
    free = shutil.disk_usage(directory).free
    duration = format_timespan(round(sum(cost.seconds for cost in costs)), max_units=2)
    disk = f"{format_size(needed)} of disk ({format_size(free)} free)"
    return f"{len(costs)} jobs, about {duration} of CPU and {disk}", needed <= free


def estimate_job_cost(rule: str, job: JobContext) -> JobCost:
    """Return the cost of one `job` of `rule`. A rule without a formula costs only its start-up."""
    seconds, memory_mb, disk_mb = JobCost(2, disk_mb=2.4) if rule == "background" else JobCost(0)
    if job.label or job.shard or rule in ("materials", "detector"):
        seconds, memory_mb, disk_mb = _estimate_work(rule, job)
    return JobCost(_STARTUP_SECONDS + seconds, _STARTUP_MB + memory_mb, disk_mb)


def _estimate_work(rule: str, job: JobContext) -> JobCost:
    """Return the cost of `job` under `rule`, from the sizes in the dataset's manifest."""
    is_inference = job.shard or rule in (*_SCANNING_RULES, "rescore")
    splits = [job.evaluation_split] if is_inference else job.fit_splits
    shards = [
        shard
        for split in splits
        for index, shard in job.plan.manifest["shards"][split].items()
        if job.shard in (index, "")
    ]
    images = sum(shard["images"] for shard in shards)
    # The sizes of the pyramids. On VOC2007 the mean is 0.69 MB.
    total_mb = sum(shard["total_bytes"] for shard in shards) / 1e6
    max_mb = max((shard["max_bytes"] for shard in shards), default=0) / 1e6
    mean_mb = total_mb / max(images, 1)
    objects = job.positive_count if job.label else 0
    class_images = sum(s["images"] for s in job.get_class_summaries(splits)) if job.label else 0
    matrix_mb = 4e-6 * objects**2
    proposals = min(30 * images, 20_000 + min(3 * objects, 10_000))
    exemplars = min(job.batch_range[1], objects) - job.batch_range[0]

    def get_sample_size(key: str) -> int:
        return 0 if job.basis == "hog" else min(job.plan.config["exemplars"][key], images)

    def adjust_for_fine(cost: JobCost, scanned_mb: float) -> JobCost:
        if not job.flags.fine:
            return cost
        computing = 0 if job.plan.config["store_fine_features"] else _FINE_SECONDS * scanned_mb
        seconds = _FINE_SLOWDOWN * cost.seconds + computing
        return JobCost(seconds, _FINE_GROWTH * cost.memory_mb, cost.disk_mb)

    match rule:
        case "features":
            return JobCost(0.009 * total_mb, 30 * max_mb, total_mb)
        case "fine_features":
            return JobCost(_FINE_SECONDS * total_mb, 50 * max_mb, _FINE_GROWTH * total_mb)
        case "maps":  # One MB of pyramid corresponds to about 340 tokens.
            return JobCost(0.16 * total_mb, 300, 0.52 * total_mb)
        case "detector" if job.plan.has_backbone:
            return JobCost(150 + 0.4 * images, 1500 + 0.15 * images, 5)
        case "materials" if job.plan.has_backbone:
            return JobCost(150 + 0.3 * images, 1000, 1000 + 2.2 * images)
        case "materials" | "detector":
            return JobCost(10 + 0.4 * images, 1000, 8 * images if rule == "materials" else 1)
        case "one_class":
            return JobCost(5 + 0.04 * images, 800, 0.3)
        case "exemplars":
            seconds = exemplars * (0.01 + 0.00005 * get_sample_size("mining_images") * mean_mb)
            return JobCost(seconds, 6 * exemplars + 20 * max_mb, 0.012 * exemplars)
        case "responses":  # The score maps of all exemplars are in memory together.
            scanned_mb = (class_images + get_sample_size("calibration_images")) * mean_mb
            seconds = scanned_mb * (0.001 + 0.00012 * exemplars)
            return JobCost(seconds, (20 + exemplars) * max_mb, 4e-6 * exemplars * objects)
        case "affinity":
            return JobCost(2e-10 * job.exemplar_count * objects**2, 6 * matrix_mb, matrix_mb)
        case "embedding":
            return JobCost(0.03 * objects, 300 + 0.2 * objects + 4 * matrix_mb, matrix_mb)
        case "spectrum":
            return JobCost(1e-10 * objects**3, 6 * matrix_mb, 0.0005 * objects)
        case "learn":  # Every round scans the class's images; mining scans all a few times.
            scanned_mb = (images + 6 * class_images) * mean_mb
            seconds = scanned_mb * (0.003 + 0.00035 * job.components)
            disk_mb = 0.012 * job.components * (_FINE_GROWTH if job.flags.fine else 1)
            cost = JobCost(seconds, 300 + 0.02 * objects + 30 * max_mb, disk_mb)
            return adjust_for_fine(cost, scanned_mb)
        case _ if rule in _SCANNING_RULES:
            seconds = total_mb * (0.002 + 0.00013 * job.components)
            cost = JobCost(seconds, 0.03 * images + 30 * max_mb, 0.002 * images)
            return adjust_for_fine(cost, total_mb)
        case "parts":
            return JobCost(0.004 * images + 0.0014 * proposals, 0.1 * proposals, 0.011 * proposals)
        case "structure_kernel" | "part_weights":
            return JobCost(1, 0.015 * proposals)
        case "kernel_svm":
            return JobCost(0.001 * proposals, 200 + 0.015 * proposals, 30)
        case "rescore":
            return JobCost(0.009 * images, 100 + 0.03 * images, 0.002 * images)
    return JobCost(0)
