"""mixdet run: the Snakemake workflow, from any directory."""

import os
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import click

from mixdet.errors import InputError


def get_workflow_root() -> Path:
    """Return the Snakefile's directory: inside the installed package, or else the checkout."""
    package = Path(__file__).resolve().parents[1]
    bundle = package / "_bundle"
    return bundle if bundle.is_dir() else package.parents[1]


def build_snakemake_command(arguments: Sequence[str]) -> list[str]:
    """Return the command that runs the workflow with `arguments` in this interpreter."""
    root = get_workflow_root()
    return [
        *(sys.executable, "-m", "snakemake", "--snakefile", str(root / "Snakefile")),
        # Explicit, or a `profiles/default` in the working directory would take precedence.
        *("--workflow-profile", str(root / "profiles" / "default"), *arguments),
    ]


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("arguments", metavar="[SNAKEMAKE ARGUMENTS]...", nargs=-1, type=click.UNPROCESSED)
def run(arguments: tuple[str, ...]) -> None:
    """Run the experiment workflow in this directory.

    `mixdet run --cores 2` runs the demo, on synthetic scenes. All arguments go to Snakemake. A path
    under config/ or profiles/ that does not exist here refers to the copy shipped with mixdet.
    """
    if sys.platform == "win32":
        raise InputError("the workflow's jobs are bash commands; on Windows, run it in WSL")
    command = build_snakemake_command([_resolve_shipped_path(argument) for argument in arguments])
    _check_config_files(command)
    os.execv(command[0], command)


def _check_config_files(command: Sequence[str]) -> None:
    """Reject bad values of --configfile, which consumes all arguments up to the next option."""
    option = ""
    for previous, argument in pairwise(command):
        option = argument if argument.startswith("-") else option
        if argument == option or option not in ("--configfile", "--configfiles"):
            continue
        path = Path(argument)
        is_config = previous == option or path.suffix in (".yaml", ".yml", ".json")
        if is_config and not path.exists():
            raise InputError(f"{argument}: no such config file")
        if not is_config and (argument.startswith("results/") or not path.is_file()):
            raise InputError(
                f"{argument} would be read as a config file, like {previous}. "
                f"Put targets first: mixdet run {argument} {option} {previous}"
            )


def _resolve_shipped_path(argument: str) -> str:
    if not argument.startswith(("config/", "profiles/")) or Path(argument).exists():
        return argument
    shipped = get_workflow_root() / argument
    return str(shipped) if shipped.exists() else argument
