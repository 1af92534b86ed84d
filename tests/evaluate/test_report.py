from dataclasses import replace

import pytest
from PIL import Image

from mixdet.evaluate.formatting import format_evaluation
from mixdet.evaluate.report import compute_confusion_matrix, render_evaluation_report
from mixdet.evaluate.summary import Evaluation
from mixdet.evaluate.table import DetectionTable
from mixdet.visualization.reports import save_page

CAT, DOG, FILE = "<script>cat</script>", "dog & {{ 7 }}", '"><img src=x>.png'
A, B, C, D, E = ([20 * i, 0, 20 * i + 20, 30] for i in range(5))


@pytest.fixture
def evaluation(tmp_path, make_record):
    """Three cats (detected, confused with a dog, below the threshold) and one missed dog."""
    Image.new("RGB", (100, 100), "grey").save(tmp_path / FILE)
    record = make_record("a", [A, B, C, D], labels=[CAT, CAT, CAT, DOG], path=tmp_path / FILE)
    rows = [(CAT, 3, A), (CAT, 2, A), (DOG, 2, B), (DOG, 2, B), (CAT, 0, C), (DOG, 0, E)]
    table = DetectionTable.from_columns(["a"] * len(rows), *zip(*rows, strict=True))
    return Evaluation("test", [record], table, {CAT: 1, DOG: 1}, is_complete=True)


def test_compute_confusion_matrix_uses_thresholds(evaluation):
    assert compute_confusion_matrix(evaluation).tolist() == [[1, 1, 1], [0, 0, 1], [1, 1, 0]]
    assert evaluation.summary.precision == {CAT: 1 / 2, DOG: 0}
    assert evaluation.summary.recall == {CAT: 1 / 3, DOG: 0}


def test_compute_confusion_matrix_uses_iou(evaluation):
    table = replace(evaluation.table, boxes=evaluation.table.boxes * [1, 1, 1, 0.4])
    evaluation = replace(evaluation, table=table)
    assert compute_confusion_matrix(evaluation).tolist() == [[0, 0, 3], [0, 0, 1], [2, 2, 0]]
    matrix = compute_confusion_matrix(replace(evaluation, iou=0.3))
    assert matrix.tolist() == [[1, 1, 1], [0, 0, 1], [1, 1, 0]]


def test_render_evaluation_report_content_and_escaping(browse, evaluation, tmp_path):
    save_page(
        render_evaluation_report(format_evaluation(evaluation), evaluation), tmp_path / "page.html"
    )
    page = browse(
        tmp_path / "page.html",
        links='all("a").map(link => document.querySelector(link.hash + " h2").textContent)',
        confusion='all("#confusion td").map(cell => Number(cell.innerText))',
        curve='all("polyline")[0].getBoundingClientRect().width',
        misses='all(".misses figure").map(figure => figure.title)',
        falseAlarms='all(".false-alarms img").length',
    )
    assert page["links"] == [CAT, DOG]
    assert page["confusion"] == [1, 1, 1, 0, 0, 1, 1, 1, 0]
    assert page["curve"] > 50
    assert (page["misses"], page["falseAlarms"]) == ([FILE] * 3, 4)
    assert "1 of 3 objects are detected" in page["text"]
