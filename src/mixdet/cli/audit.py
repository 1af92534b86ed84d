"""mixdet audit: likely errors in a dataset's labels."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mixdet.cli.options import cores_option, features_option
from mixdet.errors import InputError

if TYPE_CHECKING:
    from mixdet.audit.findings import AuditResult, Finding

_MAX_PRINTED = 10


@click.command(short_help="Find likely errors in a dataset's labels.")
@click.argument("data", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The HTML report.  [default: in the cache directory]",
)
@click.option("--json", "as_json", is_flag=True, help="Print all the findings as JSON.")
@features_option
@cores_option
@click.option("--skip-broken", is_flag=True, help="Skip files that cannot be read.")
def audit(
    data: Path,
    output: Path | None,
    as_json: bool,
    features: str,
    cores: int | None,
    skip_broken: bool,
) -> None:
    """Rank the likely label errors in DATA, and show them in an HTML report.

    Uses 3-fold cross-validation: each image is checked by a model that was not trained on it. DATA
    is a directory, a ZIP file or an annotation file, as for `mixdet check`. It is not modified.
    """
    from mixdet.audit.findings import render_audit_report
    from mixdet.audit.pipeline import FOLD_COUNT, audit_dataset
    from mixdet.backbone.cache import get_cache_directory
    from mixdet.data.read import read_dataset
    from mixdet.training.config import TrainingConfig
    from mixdet.training.executor import ProgressExecutor
    from mixdet.utils.console import show_progress
    from mixdet.utils.files import OutputKind, check_output
    from mixdet.utils.hashing import compute_digest
    from mixdet.visualization.reports import save_page

    output = (
        output or get_cache_directory() / "audits" / f"{compute_digest(str(data.resolve()))}.html"
    )
    check_output(output, OutputKind.AUDIT_REPORT)
    dataset = read_dataset(data, skip_broken=skip_broken)
    dataset.raise_if_broken()
    if not any(record.labels for record in dataset.original_records):
        raise InputError(f"{data}: has no usable boxes to audit; `mixdet check` lists the causes")
    click.echo(f"Training {FOLD_COUNT} models, one per fold.", err=True)
    with show_progress() as report_progress:
        result = audit_dataset(
            dataset, TrainingConfig(features), ProgressExecutor(cores, report_progress)
        )
    save_page(render_audit_report(result), output)
    if as_json:
        findings = list(map(_serialise_finding, result.findings))
        report = {"findings": findings, "unchecked_classes": result.unchecked_classes}
        click.echo(json.dumps(report | {"page": str(output)}, indent=2))
    else:
        _print_summary(result, output)


def _serialise_finding(finding: Finding) -> dict[str, Any]:
    other_box, other_record = finding.other_box, finding.other_record
    return {
        "image": str(finding.record.path),
        "kind": finding.kind,
        "box": finding.box.astype(float).round(1).tolist(),
        "label": finding.label,
        "score": round(float(finding.score), 3),
        "reason": finding.reason,
        "suggested_label": finding.suggested_label,
        "other_box": None if other_box is None else other_box.astype(float).round(1).tolist(),
        "other_image": other_record and str(other_record.path),
    }


def _print_summary(result: AuditResult, report_path: Path) -> None:
    for item in result.findings[:_MAX_PRINTED]:
        click.echo(f"{item.score:.2f} {result.get_relative_path(item.record)}: {item.reason}")
    for note in result.notes:
        click.echo(note)
    count = len(result.findings)
    suffix = f", of which the top {_MAX_PRINTED} are above" * (count > _MAX_PRINTED)
    click.echo(f"Findings: {count}{suffix}. See {click.format_filename(report_path)}")
