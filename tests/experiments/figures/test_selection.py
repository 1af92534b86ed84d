import pytest
import yaml

from mixdet.errors import InputError
from mixdet.experiments.figures import grid_selection
from mixdet.experiments.figures.grid_selection import find_claim_pairs
from mixdet.experiments.figures.settings import Setting, group_by_setting
from mixdet.experiments.grid import expand_grid
from mixdet.training.clustering.measures import MEASURE_NAMES

CONFIG = {"c": dict.fromkeys(MEASURE_NAMES, 0.01), "overlap": 0.7, "seed": 0}


def create_grid(classes, measures, components, variants=("latent",), **others):
    block = {"measures": measures, "components": components, "variants": variants, **others}
    return expand_grid([block | {"classes": list(classes)}], CONFIG)


def summarize_points(points):
    return {
        str(setting): "".join(row)
        for setting, row in group_by_setting(points, points, list).items()
    }


HEADLINE = create_grid("abc", ["mmi"], [10]) + create_grid("abc", ["ar"], [3])
PARTIAL = HEADLINE + create_grid("b", ["hog", "mmi"], [5])


def test_select_figure6_points_keeps_shared_classes():
    assert summarize_points(grid_selection.select_figure6_points(PARTIAL)) == dict.fromkeys(
        ["ar +L:3", "hog +L:5", "mmi +L:5", "mmi +L:10"], "b"
    )


@pytest.mark.parametrize(
    "select", [grid_selection.select_figure7_points, grid_selection.select_table1_points]
)
def test_select_points_ignores_partial_settings(select):
    assert summarize_points(select(PARTIAL)) == {"ar +L:3": "abc", "mmi +L:10": "abc"}


def test_select_figure7_points_nearest_baseline():
    points = create_grid("a", ["ar", "mmi"], [2, 4, 10])
    assert [
        name
        for name in summarize_points(grid_selection.select_figure7_points(points))
        if "ar" in name
    ] == ["ar +L:2"]


def test_select_table1_points_takes_first_c():
    points = create_grid("a", ["mmi"], [3], c=[0.5, 0.1])
    assert [point.c for point in grid_selection.select_table1_points(points)] == [0.5]


@pytest.mark.parametrize(
    ("select", "points"),
    [
        (
            grid_selection.select_figure6_points,
            create_grid("a", ["ar"], [3]) + create_grid("b", ["mmi"], [3]),
        ),
        (
            grid_selection.select_figure7_points,
            create_grid("a", ["ar"], [3]) + create_grid("b", ["mmi"], [3]),
        ),
        (grid_selection.select_figure7_points, create_grid("ab", ["hog"], [3])),
        (grid_selection.select_claims_points, create_grid("a", ["ar"], [3])),
        (
            grid_selection.select_claims_points,
            create_grid("a", ["ar"], [3]) + create_grid("b", ["mmi"], [10]),
        ),
        (grid_selection.select_table1_points, []),
    ],
)
def test_select_points_error_lists_sufficient_blocks(select, points):
    with pytest.raises(InputError, match="Add to the config") as error:
        select(points)
    blocks = yaml.safe_load(str(error.value).partition("\n")[2])
    assert select(points + expand_grid([{"classes": ["a"]} | block for block in blocks], CONFIG))


def test_find_claim_pairs_orders_winner_first():
    points = (
        HEADLINE
        + create_grid("a", ["mmi"], [3], ["fixed", "latent", "latent-fine", "latent-fine-noflip"])
        + create_grid("a", ["hog"], [3, 20])
    )
    pairs = find_claim_pairs(group_by_setting(points, points, list)).values()
    assert [[f"{better} > {worse}" for better, worse in claim_pairs] for claim_pairs in pairs] == [
        ["mmi +L:3 > ar +L:3", "mmi +L:10 > ar +L:3"],
        ["mmi +L:3 > mmi:3"],
        ["mmi +L:3 > hog +L:3"],
        ["mmi +L:10 > mmi +L:3"],
        ["mmi +L+S:3 > mmi +L+S-F:3"],
        ["mmi +L+S:3 > mmi +L:3"],
    ]
    assert Setting("hog", "latent", 20) not in map(
        Setting.from_point, grid_selection.select_claims_points(points)
    )
