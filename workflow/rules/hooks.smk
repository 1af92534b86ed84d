# What happens before and after the jobs. It uses Snakemake's internals: `workflow.dag`,
# `workflow.scheduler`, and the workflow's mode flags.

import time

from mixdet.experiments.resources import summarize_costs

START_TIME = time.time()
# Exists while jobs run, and therefore after a run was killed.
RUNNING_MARKER = RESULTS / ".running"
# With a current index all jobs are planned without the checkpoint. A cluster's job assumes one.
IS_INDEX_CURRENT = not workflow.is_main_process or PLAN.is_manifest_current()

if "archives" in config["data"] and not PLAN.data_path.exists():
    (RESULTS / "download.done").unlink(missing_ok=True)


def await_index():
    if IS_INDEX_CURRENT:
        return
    checkpoints.indexed.get()
    # Snakemake checks for a killed run's incomplete outputs only among the initial jobs.
    if RUNNING_MARKER.exists() and workflow.executor_plugin and not workflow.dryrun:
        RUNNING_MARKER.unlink()
        exit_with_error(
            "the data was reindexed after a killed run. Run the same command once more."
        )


@cache_signature
def get_priority(wildcards, rulename):
    """Rank the longest training first, but below 0, so that short upstream jobs never wait."""
    if not PLAN.is_manifest_loaded:
        return 0
    # Unlike `onstart`, this runs after the checkpoint, and in a dry run too.
    check_planned_jobs()
    return -1 / get_job_cost(rulename, *wildcards.items()).seconds if rulename == "learn" else 0


@cache
def check_planned_jobs():
    """Log the cost of the pending jobs once, and exit if the disk is too small for them."""
    if not (workflow.is_main_process and workflow.executor_plugin) or workflow.touch:
        return
    if RUNNING_MARKER.exists():
        reject_unrecorded_outputs(workflow.dag)
    jobs = [job for job in workflow.dag.needrun_jobs() if job.output]
    costs = [get_job_cost(job.name, *job.wildcards.items()) for job in jobs]
    outputs = [Path(path) for job in jobs for path in job.output]
    summary, fits_on_disk = summarize_costs(costs, outputs, RESULTS)
    if not workflow.dryrun:
        if not fits_on_disk:
            exit_with_error(f"too little disk in {RESULTS} for {summary}")
        RUNNING_MARKER.touch()
    logger.info(f"Estimate: {summary}.")


def reject_unrecorded_outputs(dag):
    """Exit if a cluster job outlived its run: without recorded params it would never be rerun."""
    jobs = [job for job in dag.jobs if dag.reason(job).no_metadata and not dag.needrun(job)]
    outputs = [path for job in jobs for path in job.output if os.path.exists(path)]
    last_start = RUNNING_MARKER.stat().st_mtime
    if paths := " ".join(path for path in outputs if os.path.getmtime(path) > last_start):
        exit_with_error(f"some jobs ended after their run was killed. Add: --forcerun {paths}")


def disable_default_rate_limit():
    """Remove the limit of 100 jobs a second, which no setting turns off.

    Under a limit, each finished job leaves a timer that reschedules all pending jobs every second.
    """
    limit = workflow.scheduling_settings.max_jobs_per_timespan
    if limit and (limit.max_jobs, limit.timespan) == (100, 1):
        workflow.scheduler.job_rate_limiter = None


def finish_run():
    """Remove RUNNING_MARKER, and print the summaries that this run wrote."""
    if PLAN.is_manifest_loaded:
        RUNNING_MARKER.unlink(missing_ok=True)
    for summary in map(Path, [rules.tabulate.output.summary, rules.validation.output.summary]):
        if summary.exists() and summary.stat().st_mtime > START_TIME:
            print(f"\n{summary.read_text(encoding='utf-8')}", file=sys.stderr)
