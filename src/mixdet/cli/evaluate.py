"""mixdet evaluate: compute the mAP of a model, or of a detections file, on a labelled dataset."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mixdet.cli.options import (
    PostprocessingOptions,
    add_postprocessing_options,
    cores_option,
    parse_thresholds,
    track_progress,
)
from mixdet.errors import InputError
from mixdet.utils.files import OutputKind, check_output, is_output

if TYPE_CHECKING:
    from mixdet.data.read import Dataset
    from mixdet.detector import Detector
    from mixdet.evaluate.table import DetectionTable


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("source", metavar="MODEL_OR_DETECTIONS", type=click.Path(path_type=Path))
@click.option(
    "--split",
    type=click.Choice(["train", "val", "test", "all"], case_sensitive=False),
    help="The images to score. Only `train` and `all` include images that the model was trained "
    "on.  [default: test, or all held-out images if DATA has no test split]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option(
    "-o",
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write an .html report with precision-recall curves, a confusion matrix and worst errors.",
)
@click.option(
    "--iou",
    type=float,
    default=0.5,
    show_default=True,
    metavar="T",
    help="The IoU at which a detection matches an object. mAP50 and mAP50-95 do not depend on it.",
)
@click.option(
    "--min-map50",
    type=float,
    metavar="X",
    help="Exit with status 1 unless mAP50 on held-out images is at least X, from 0 to 1.",
)
@add_postprocessing_options(
    "--nms-iou",
    "The score threshold for precision, recall and images without objects. A file has none.",
)
@click.option("--skip-unknown", is_flag=True, help="Skip detections in images not in DATA.")
@click.option("--skip-broken", is_flag=True, help="Skip files of DATA that cannot be read.")
@cores_option
def evaluate(
    data: Path,
    source: Path,
    split: str | None,
    as_json: bool,
    report: Path | None,
    iou: float,
    min_map50: float | None,
    postprocessing: PostprocessingOptions,
    skip_unknown: bool,
    skip_broken: bool,
    cores: int | None,
) -> None:
    """Compute mAP50, mAP50-95, precision and recall.

    DATA is a directory of labelled images, a ZIP file or an annotation file. A MODEL is run on the
    images. DETECTIONS is a CSV or COCO JSON file with no score threshold applied, as written by
    `mixdet detect --threshold=-inf`.
    """
    from mixdet.data.read import read_dataset
    from mixdet.evaluate.formatting import format_evaluation, format_stored_metrics
    from mixdet.evaluate.stored_metrics import get_stored_metrics
    from mixdet.evaluate.summary import (
        Evaluation,
        check_scoring_options,
        evaluate_held_out,
        replace_defaults,
    )
    from mixdet.utils.console import format_table

    check_scoring_options(iou, min_map50)
    if (
        source.is_dir()
        or is_output(data, OutputKind.MODEL)
        or is_output(data, OutputKind.DETECTIONS)
    ):
        raise InputError(f"{data}, {source}: give the labels first, then the model or detections")
    if report:
        if report.suffix.lower() not in (".html", ".htm"):
            raise click.BadParameter(f"{report} must end in .html", param_hint="-o")
        check_output(report, OutputKind.EVALUATION_REPORT)
    has_nms_options = any(
        value is not None
        for value in (
            postprocessing.nms_iou,
            postprocessing.agnostic_nms,
            postprocessing.max_detections,
        )
    )
    if detector := _load_if_model(source):
        options = postprocessing.to_keywords(detector.labels)
        detector.check_options(**options)
        detector = replace_defaults(detector, options.pop("threshold"), options.pop("agnostic_nms"))
    elif has_nms_options:
        raise InputError(
            f"{source}: --nms-iou, --agnostic-nms and --max-detections need a model, got a "
            "detections file; pass them to `mixdet detect`"
        )
    dataset = read_dataset(
        data,
        need_images=bool(detector or report),
        only_test=split in (None, "test"),
        skip_broken=skip_broken,
    )
    dataset.raise_if_broken()
    table = None if detector else _read_detections(source, dataset, split)
    # pycocotools breaks score ties by image id.
    image_ids = {name: key for name, key in dataset.image_ids.items() if isinstance(key, int)}
    records = sorted(dataset.pictures, key=lambda record: image_ids.get(record.name, 0))
    try:
        if table is not None:
            evaluation = Evaluation.from_table(records, table, split, skip_unknown=skip_unknown)
            labels = sorted({*table.labels}.union(*(record.labels for record in records)))
            threshold = parse_thresholds(postprocessing.threshold_texts, labels)
            if isinstance(threshold, float):
                threshold = dict.fromkeys(labels, threshold)
            evaluation = replace(evaluation, thresholds=threshold or {})
        elif detector:
            evaluation = evaluate_held_out(
                detector, records, split, cores, track_progress, **options
            )
            if not evaluation.records:
                has_options = has_nms_options or bool(postprocessing.threshold_texts)
                has_options |= min_map50 is not None or iou != evaluation.iou
                metrics = get_stored_metrics(detector, evaluation, has_options=has_options)
    except InputError as error:
        raise InputError(f"cannot score {source} against {data}: {error}") from error
    evaluation = replace(evaluation, iou=iou, min_map50=min_map50)
    if evaluation.records:
        metrics, text = vars(evaluation.summary), format_evaluation(evaluation)
    else:
        text = format_stored_metrics(metrics)

    if not as_json or metrics["split"] != "test":
        click.echo(text.heading, err=as_json)
    header, *rows = text.rows
    click.echo(json.dumps(metrics, indent=2) if as_json else format_table(header, rows).rstrip())
    if text.footer and not as_json:
        click.echo(text.footer)
    for note in text.notes:
        click.echo(note, err=True)
    if dataset.issues:
        click.echo(f"Warnings about {data}: {len(dataset.issues)}; see `mixdet check`.", err=True)
    if report:
        from mixdet.evaluate.report import render_evaluation_report
        from mixdet.visualization.reports import save_page

        save_page(render_evaluation_report(text, evaluation), report)
        click.echo(f"Report: {report}", err=True)
    if text.gate_result:
        click.echo(text.gate_result, err=True)
        if not metrics["passed"]:
            raise SystemExit(1)


def _load_if_model(path: Path) -> Detector | None:
    """Return the model that `path` names, as a file or a shipped model; None for other files."""
    from mixdet.evaluate.csv_file import PARTIAL_SUFFIX

    is_model_name = path.suffix.lower() == ".h5" or not (path.suffix or path.exists())
    if not (is_model_name or is_output(path, OutputKind.MODEL)):
        if not path.exists():
            if path.with_name(path.name + PARTIAL_SUFFIX).exists():
                raise InputError(
                    f"{path}: is unfinished; complete it with `mixdet detect --resume`"
                )
            raise InputError(f"{path}: no such file")
        return None
    from mixdet.detector import Detector

    return Detector.load(path)


def _read_detections(path: Path, dataset: Dataset, split: str | None) -> DetectionTable:
    from mixdet.evaluate.coco_file import read_coco
    from mixdet.evaluate.csv_file import read_csv
    from mixdet.evaluate.summary import choose_split

    if path.suffix.lower() != ".json":
        return read_csv(path)
    # Image ids are unique only within the annotation file of one split.
    _, records = choose_split(dataset.pictures, split)
    ids = dataset.image_ids
    return read_coco(
        path,
        image_ids=[(ids[item.name], str(item.path)) for item in records if item.name in ids],
        category_ids=[(key, label) for label, key in dataset.category_ids.items()],
    )
