"""The entry point of the `mixdet` command."""

from importlib import import_module
from typing import Any

import click

from mixdet.errors import InputError
from mixdet.utils.process import configure_gc, configure_streams, exit_on_signals

COMMANDS = (
    "check",
    "train",
    "info",
    "detect",
    "evaluate",
    "label",
    "audit",
    "export",
    "run",
    "warm",
)
"""In order of use. Command NAME is the function `mixdet.cli.NAME.NAME`."""


class _LazyCommandGroup(click.Group):
    """Imports commands on demand, and reports expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return getattr(import_module(f"mixdet.cli.{name}"), name) if name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        configure_gc()
        configure_streams()
        try:
            with exit_on_signals():
                return super().invoke(ctx)
        except InputError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # For example after `| head`; click exits silently.
        except OSError as error:
            path = error.filename2 or error.filename
            cause = error.strerror or str(error)
            raise click.ClickException(f"{path}: {cause}" if path else cause) from error


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mixdet", prog_name="mixdet")
def main() -> None:
    """Train and run object detectors on a CPU: mixtures of templates, trained on boxes."""
