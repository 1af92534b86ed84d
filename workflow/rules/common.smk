# The validated config, its plan, and the helpers through which rules query the plan.

import inspect
import json
import os
import sys
from functools import cache, partial

from snakemake.settings.types import DeploymentMethod

from mixdet.utils.process import configure_gc
from mixdet.errors import InputError
from mixdet.experiments import stages
from mixdet.experiments.config import validate_config
from mixdet.experiments.figures import targets
from mixdet.experiments.grid import *
from mixdet.experiments.plan import ExperimentPlan, JobContext
from mixdet.experiments.resources import estimate_job_cost, request_memory_mb, request_minutes


def exit_with_error(message):
    """Exit with `message` alone. Snakemake would print an exception with its traceback."""
    logger.error(f"Error: {message}")
    sys.exit(1)


try:
    config.update(validate_config(config, WORKFLOW / "schemas" / "config.schema.yaml"))
except InputError as error:
    exit_with_error(f"{', '.join(map(str, workflow.configfiles))}: {error}")

configure_gc()

PLAN = ExperimentPlan(config, lambda: await_index())
RESULTS = PLAN.results
LOGS = RESULTS / "logs"
FIGURES = RESULTS / "figures"

# A `shell` command, since `script` reruns whenever its file's mtime changes, as on reinstalling.
# For the same reason the installation's paths are in the environment, not in the command.
os.environ.update(MIXDET_PYTHON=sys.executable, MIXDET_STAGES=stages.__path__[0])
if DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method:
    # That environment's Python and libraries, with the copy of mixdet whose code was hashed.
    RUNNER = 'python -P "$MIXDET_STAGES/__main__.py"'
else:
    RUNNER = '"$MIXDET_PYTHON" -m mixdet.experiments.stages'
STAGE_COMMAND = " ".join([RUNNER, "{log:q} <<< [{params.call:q},{params.files:q}]"])


wildcard_constraints:
    **WILDCARD_PATTERNS,


def cache_signature(function):
    """Return `function` with its signature stored, which saves a tenth of the planning time."""
    function.__signature__ = inspect.signature(function)
    return function


def bind_job(function, *arguments, **fixed_wildcards):
    """Return a function of wildcards that calls `function(*arguments, job)` with a JobContext."""

    def call_with_job(wildcards):
        job = JobContext.from_wildcards(PLAN, dict(wildcards.items(), **fixed_wildcards))
        try:
            return function(*arguments, job)
        except InputError as error:
            exit_with_error(error)

    return cache_signature(call_with_job)


def call_stage(function, **arguments):
    """Return a rule's `call`: MODULE:FUNCTION in mixdet.experiments.stages, and its `arguments`.

    An argument is a value or a function of the JobContext. A change in one, or in the code,
    reruns the job. `rerun_key` has only that effect, and is not passed.
    """
    return bind_job(lambda job: job.serialize_call(function, arguments))


@cache_signature
def serialize_files(wildcards, input, output):
    """Return the named inputs and outputs as JSON. They are the stage's other arguments."""
    return json.dumps(dict([*input.items(), *output.items()]))


@cache_signature
def get_index_file(wildcards):
    """Return the index as `ancient`: any edit renews it, so jobs use a `rerun_key` instead."""
    PLAN.manifest  # Waits for the checkpoint.
    return ancient(str(rules.index.output.index))


def bind_resource(request):
    return cache_signature(
        lambda wildcards, attempt, rulename: request(
            get_job_cost(rulename, *wildcards.items()), attempt
        )
    )


@cache
def get_job_cost(rule, *wildcards):
    return estimate_job_cost(rule, JobContext.from_wildcards(PLAN, dict(wildcards)))


def declare_figure(stem, caption=None, category="The paper's figures", kinds=("png", "pdf", "csv")):
    """Return a figure's outputs, marked for the report."""
    options = dict(caption=f"../report/{caption or stem}.rst", category=category)
    return {kind: report(str(FIGURES / f"{stem}.{kind}"), **options) for kind in kinds}


def select_figures(job):
    """Return the default target's figures. `--report` runs no job, so it gets all existing ones."""
    is_running = workflow.executor_plugin
    return targets.get_default_figures(job) if is_running else targets.find_report_figures(job)


list_point_files = partial(bind_job, targets.get_point_paths)
list_class_files = partial(bind_job, targets.get_class_paths)

# The arguments of a job that works on its class's boxes.
TRAINING_BOXES = dict(
    label=lambda job: job.class_name,
    splits=lambda job: job.fit_splits,
    seed=lambda job: job.seed,
    rerun_key=lambda job: job.get_class_summaries(job.fit_splits),
)
EVALUATION_BOXES = dict(
    label=lambda job: job.class_name,
    splits=lambda job: [job.evaluation_split],
    rerun_key=lambda job: job.get_class_summaries([job.evaluation_split]),
)
