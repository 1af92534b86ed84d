"""Puts the workflow in the wheel, laid out as in the checkout, for `mixdet run` and `train`."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

WORKFLOW = ("Snakefile", "workflow", "config", "profiles", "envs")


class BundleWorkflow(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install uses the checkout's own files; a copy would only go stale.
        if version != "editable":
            build_data["force_include"] |= {name: f"mixdet/_bundle/{name}" for name in WORKFLOW}
