from mixdet.evaluate.ap import precision_recall
from mixdet.evaluate.table import DetectionTable
from mixdet.experiments.figures.accuracy import plot_curves
from mixdet.experiments.grid import GridPoint

FIRST, SECOND, ELSEWHERE = [0, 0, 20, 20], [40, 0, 60, 20], [0, 50, 20, 70]


def test_plot_curves_keeps_corners_and_distinct_names(make_record):
    def compute_curve(*boxes):
        count = len(boxes)
        table = DetectionTable.from_columns(
            ["a"] * count, ["cat"] * count, range(count, 0, -1), boxes
        )
        return precision_recall([make_record("a", [FIRST, SECOND])], table, "cat")

    point = GridPoint("cat", "mmi", 3, "latent", 0.01, 0.7)
    curves = {
        point._replace(c=1.0): compute_curve(),
        point: compute_curve(FIRST, *[ELSEWHERE] * 3, SECOND),
    }
    result = plot_curves("cat", curves)
    points = [(row["recall"], row["precision"]) for row in result.rows]
    assert points == [(0.5, 1), (0.5, 0.25), (1, 0.4)]
    assert [text.get_text() for text in result.figure.legends[0].texts] == [
        "0.727  mmi +L:3, C 0.01, overlap 0.7",
        "0.000  mmi +L:3, C 1, overlap 0.7",
    ]
