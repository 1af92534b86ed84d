import re

import yaml
from hypothesis import given
from hypothesis import strategies as st

from mixdet.cli.run import get_workflow_root
from mixdet.experiments.grid import GridPoint, expand_grid, slugify_label
from mixdet.features.hog import HOG
from mixdet.features.settings import FeatureSettings
from mixdet.training.latent_svm.config import LatentSVMConfig

CONFIG = {"c": {"ar": 1, "hog": 2, "e": 3, "mi": 4, "mmi": 5}, "overlap": 0.7, "seed": 0}
BLOCK = {"classes": ["cat"], "measures": ["ar", "mmi"], "components": [3], "variants": ["latent"]}


def test_expand_grid_takes_c_from_measure_or_block():
    assert [point.c for point in expand_grid([BLOCK], CONFIG)] == [1, 5]
    listed = expand_grid([BLOCK | {"measures": ["ar"], "c": [7, 8], "overlap": [0.5]}], CONFIG)
    assert listed == [GridPoint("cat", "ar", 3, "latent", c, 0.5) for c in (7, 8)]


def test_expand_grid_drops_duplicates():
    points = expand_grid([BLOCK, BLOCK | {"c": [1.0]}], CONFIG)
    assert [f"{point.measure} {point.c}" for point in points] == ["ar 1.0", "mmi 5.0", "mmi 1.0"]


def test_expand_grid_full_config_matches_paper():
    blocks = yaml.safe_load((get_workflow_root() / "config/voc2007-full.yaml").read_text())["grid"]
    points = expand_grid([block | {"classes": ["cat"]} for block in blocks], CONFIG)
    assert len(points) == 5 * 6 * 2 + 2 * 3 * 2


def test_slugify_label_keeps_plain_name():
    assert slugify_label("potted_plant2") == "potted_plant2"


@given(label=st.text(min_size=1) | st.sampled_from(["..", "a/b", "Cat", "-n", "x" * 300, "猫"]))
def test_slugify_label_is_safe_and_unique(label):
    assert re.fullmatch("[a-z0-9][a-z0-9_-]{0,39}", slugify_label(label))
    similar_labels = {label, label.swapcase(), f"{label} ", slugify_label(label)}
    assert len({slugify_label(name) for name in similar_labels}) == len(similar_labels)


def test_expand_grid_ignores_unused_rescorer_fields():
    rescorers = {"parts": [0, 4], "kernels": ["none", "rbf"], "weighted": [False, True]}
    points = expand_grid([BLOCK | {"measures": ["ar"]} | rescorers], CONFIG)
    assert [
        point.directory.removeprefix("cat/ar/3/latent/c1.0-overlap0.7") for point in points
    ] == [
        *("", "/parts4-multiscale"),
        *("/parts4-multiscale/rbf/equal", "/parts4-multiscale/rbf/weighted"),
    ]


def test_voc2007_config_has_no_extensions():
    config = yaml.safe_load((get_workflow_root() / "config/voc2007.yaml").read_text())
    learning = LatentSVMConfig(**config["learning"])
    assert (learning.voting, learning.sharing, learning.positive_weight) == (False, 1, 1)
    assert FeatureSettings.from_config(**config.get("features", {})).channels == HOG
    assert not any("parts" in block for block in config["grid"])
