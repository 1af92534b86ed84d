"""The grid points that each figure and claim needs. The Snakefile imports this module."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import permutations

from mixdet.errors import InputError
from mixdet.experiments.figures.settings import (
    BySetting,
    Series,
    Setting,
    get_all_classes,
    get_shared_classes,
    group_by_setting,
)
from mixdet.experiments.grid import GridPoint
from mixdet.training.clustering.measures import EMBEDDING, MEASURES

_HEADLINE_PAIR = (Setting("mmi", "latent", 10), Setting("ar", "latent", 3))
HEADLINE_MEASURES = [*(name for name, measure in MEASURES.items() if measure.headline), EMBEDDING]
_SELECTING_MEASURES = [name for name, measure in MEASURES.items() if measure.selects_features]


def _compares_visual_similarity(better: Setting, worse: Setting) -> bool:
    is_controlled = better.measure in HEADLINE_MEASURES and worse == better._replace(measure="ar")
    # With one component nothing is clustered, so all measures give the same model.
    return (is_controlled and better.components > 1) or (better, worse) == _HEADLINE_PAIR


def _compares_latent_components(better: Setting, worse: Setting) -> bool:
    is_controlled = worse == better._replace(variant=better.variant.replace("latent", "fixed"))
    return is_controlled and better.components > 1


def _compares_feature_selection(better: Setting, worse: Setting) -> bool:
    is_controlled = better.measure in _SELECTING_MEASURES and worse == better._replace(
        measure="hog"
    )
    return is_controlled and better.components > 1


def _compares_component_counts(better: Setting, worse: Setting) -> bool:
    is_controlled = better.measure != "ar" and better.series == worse.series
    return is_controlled and worse.components < better.components <= 10


def _compares_flip(better: Setting, worse: Setting) -> bool:
    return worse == better._replace(variant=f"{better.variant}-noflip")


def _compares_finer_scale(better: Setting, worse: Setting) -> bool:
    return worse == better._replace(variant=better.variant.replace("-fine", ""))


CLAIMS: dict[str, Callable[[Setting, Setting], bool]] = {
    "visual similarity beats aspect ratio": _compares_visual_similarity,
    "latent components (+L) help": _compares_latent_components,
    "feature selection helps": _compares_feature_selection,
    "more components help up to 10": _compares_component_counts,
    "the flip helps": _compares_flip,
    "a second, finer scale (+S) helps": _compares_finer_scale,
}


def find_claim_pairs[T](table: BySetting[T]) -> dict[str, list[tuple[Setting, Setting]]]:
    """Return each testable claim's pairs of settings, with the expected winner first."""
    pairs = [pair for pair in permutations(table, 2) if get_shared_classes(table, pair)]
    claim_pairs = {
        claim: [pair for pair in pairs if is_compared(*pair)]
        for claim, is_compared in CLAIMS.items()
    }
    return {claim: pairs for claim, pairs in claim_pairs.items() if pairs}


_BASELINE = Setting("ar", "latent", 3)
_METHOD = Setting("mmi", "latent", 10)
_TABLE_SERIES = [
    Series(measure, variant)
    for measure in ("ar", *HEADLINE_MEASURES)
    for variant in ("latent", "latent-fine")
]


def select_figure6_points(grid: Sequence[GridPoint]) -> list[GridPoint]:
    """Return the points of every setting, on the classes that all settings have."""
    table = _group_points("figure6", grid)
    if classes := get_shared_classes(table, table):
        return _collect_points(table, table, classes)
    nearest = max(
        get_all_classes(table), key=lambda label: sum(label in row for row in table.values())
    )
    missing = [setting for setting in table if nearest not in table[setting]]
    raise _create_missing_settings_error(
        "figure6 needs a class that every setting has", missing, [nearest]
    )


def select_figure7_points(grid: Sequence[GridPoint]) -> list[GridPoint]:
    """Return one ar +L baseline, and the mmi +L points that share the most classes with it."""
    table = _group_points("figure7", grid)
    baselines, methods = (
        [setting for setting in table if setting.series == reference.series]
        for reference in (_BASELINE, _METHOD)
    )
    if missing := [_BASELINE] * (not baselines) + [_METHOD] * (not methods):
        raise _create_missing_settings_error(
            "figure7 compares mmi +L with ar +L", missing, get_all_classes(table)
        )
    baseline = min(baselines, key=lambda setting: abs(setting.components - _BASELINE.components))
    classes = max((get_shared_classes(table, [method, baseline]) for method in methods), key=len)
    if not classes:
        reason = "figure7 needs mmi +L and ar +L on the same classes"
        raise _create_missing_settings_error(reason, [baseline], list(table[methods[0]]))
    complete = [method for method in methods if set(classes) <= set(table[method])]
    return _collect_points(table, [baseline, *complete], classes)


def select_table1_points(grid: Sequence[GridPoint]) -> list[GridPoint]:
    """Return the +L and +L+S headline settings (else any) that have the most classes."""
    table = _group_points("table1", grid)
    settings = [setting for setting in table if setting.series in _TABLE_SERIES] or list(table)
    max_class_count = max(len(table[setting]) for setting in settings)
    complete = [setting for setting in settings if len(table[setting]) == max_class_count]
    return [
        point
        for setting in complete
        for point in _collect_points(table, [setting], list(table[setting]))
    ]


def select_claims_points(grid: Sequence[GridPoint]) -> list[GridPoint]:
    """Return the points of `grid` that test a claim."""
    table = _group_points("claims", grid)
    pairs = [pair for pairs in find_claim_pairs(table).values() for pair in pairs]
    if not pairs:
        label = get_all_classes(table)[0]
        missing = [
            setting for setting in (_BASELINE, _METHOD) if label not in table.get(setting, {})
        ]
        raise _create_missing_settings_error(
            "claims needs two settings to compare", missing, get_all_classes(table)
        )
    points = (
        point
        for pair in pairs
        for point in _collect_points(table, pair, get_shared_classes(table, pair))
    )
    return list(dict.fromkeys(points))


def _group_points(target: str, grid: Sequence[GridPoint]) -> BySetting[list[GridPoint]]:
    if not grid:
        raise _create_missing_settings_error(
            f"{target} needs grid points of a class with evaluation objects", [_BASELINE, _METHOD]
        )
    return group_by_setting(grid, grid, list)


def _collect_points(
    table: BySetting[list[GridPoint]], settings: Iterable[Setting], classes: list[str]
) -> list[GridPoint]:
    return [point for setting in settings for label in classes for point in table[setting][label]]


def _create_missing_settings_error(
    reason: str, settings: Sequence[Setting], classes: Sequence[str] = ()
) -> InputError:
    """Return an error whose last lines are the `grid` blocks to add to the config."""
    class_filter = f", classes: {json.dumps(classes, ensure_ascii=False)}" if classes else ""
    blocks = (
        f"  - {{measures: [{measure}], components: [{components}], variants: [{variant}]"
        f"{class_filter}}}"
        for measure, variant, components in settings
    )
    return InputError("\n".join([f"{reason}. Add to the config's `grid`:", *blocks]))
