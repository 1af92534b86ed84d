"""The settings that figures compare, and the paper's oracle. The Snakefile imports this module."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixdet.experiments.grid import VARIANTS, GridPoint
from mixdet.training.clustering.measures import MEASURE_NAMES


class Series(NamedTuple):
    """Settings that differ only in their number of components."""

    measure: str
    variant: str

    def __str__(self) -> str:
        """The paper's notation, such as `mmi +L+S`."""
        latent, fine, mirrored = VARIANTS[self.variant]
        return f"{self.measure} {'+L' * latent}{'+S' * fine}{'-F' * (not mirrored)}".strip()


class Setting(NamedTuple):
    """A training setting for any class. It excludes C and overlap, which may vary by class."""

    measure: str
    variant: str
    components: int

    @classmethod
    def from_point(cls, point: GridPoint) -> Setting:
        return cls(point.measure, point.variant, point.components)

    @property
    def series(self) -> Series:
        return Series(self.measure, self.variant)

    def __str__(self) -> str:
        return f"{self.series}:{self.components}"


def format_point_names(points: Sequence[GridPoint]) -> dict[GridPoint, str]:
    """Return each point's legend name, with its seed, C and overlap where those differ."""
    has_many_seeds = len({point.seed for point in points}) > 1
    names = {
        point: f"{Setting.from_point(point)}{_format_rescorer_name(point)}"
        + f", seed {point.seed}" * has_many_seeds
        for point in points
    }
    counts = Counter((point.label, name) for point, name in names.items())
    return {
        point: name
        + (f", C {point.c:g}, overlap {point.overlap:g}" * (counts[point.label, name] > 1))
        for point, name in names.items()
    }


def _format_rescorer_name(point: GridPoint) -> str:
    has_kernel = point.kernel != "none"
    suffixes = {
        f", {point.parts} parts": point.parts,
        f", {point.kernel} kernel": has_kernel,
        ", one scale": point.parts and not point.multiscale,
        ", equal weights": has_kernel and not point.weighted,
    }
    return "".join(suffix for suffix, applies in suffixes.items() if applies)


type BySetting[T] = dict[Setting, dict[str, T]]
"""A value for each setting and class."""


def group_by_setting[T, Aggregate](
    points: Iterable[GridPoint], values: Iterable[T], aggregate: Callable[[list[T]], Aggregate]
) -> BySetting[Aggregate]:
    """Return `values`, one per grid point, aggregated over seeds, in the paper's order.

    Of points that differ only in C or overlap the first counts, so that test AP chooses nothing.
    """
    by_model: dict[GridPoint, list[T]] = {}
    for point, value in zip(points, values, strict=True):
        by_model.setdefault(point._replace(seed=0), []).append(value)
    table: BySetting[Aggregate] = {}
    for point, seed_values in by_model.items():
        table.setdefault(Setting.from_point(point), {}).setdefault(
            point.label, aggregate(seed_values)
        )
    order = sorted(table, key=lambda setting: (MEASURE_NAMES.index(setting.measure), setting))
    return {setting: table[setting] for setting in order}


def group_by_series(settings: Iterable[Setting]) -> dict[Series, list[Setting]]:
    groups: dict[Series, list[Setting]] = {}
    for setting in settings:
        groups.setdefault(setting.series, []).append(setting)
    return groups


def get_all_classes[T](table: BySetting[T]) -> list[str]:
    """Return the classes that any setting of `table` has."""
    return list(dict.fromkeys(label for classes in table.values() for label in classes))


def get_shared_classes[T](table: BySetting[T], settings: Iterable[Setting]) -> list[str]:
    """Return the classes that all of `settings` have in `table`."""
    first, *others = (table[setting] for setting in settings)
    return [label for label in first if all(label in other for other in others)]


ORACLE_NOTE = (
    "+O is an oracle: it picks each class's number of components by the AP shown, "
    "so it overstates the achievable AP."
)

_PAPER_COMPONENT_COUNTS = {3, 5, 10}


@dataclass(frozen=True)
class Oracle:
    """The paper's +O: each class's number of components, chosen by its test AP."""

    series: Series
    component_counts: list[int]
    best_settings: dict[str, Setting]

    def __str__(self) -> str:
        return f"{self.series}+O (oracle of {', '.join(map(str, self.component_counts))})"

    def select_values(self, table: BySetting[float]) -> dict[str, float]:
        """Return each class's value in `table` under its best setting."""
        return {label: table[setting][label] for label, setting in self.best_settings.items()}


def find_oracles(aps: BySetting[float]) -> list[Oracle]:
    """Return an oracle for each series, over 3, 5 and 10 components if it has those, else all."""
    oracles = []
    for series, settings in group_by_series(aps).items():
        if {setting.components for setting in settings} >= _PAPER_COMPONENT_COUNTS:
            settings = [
                setting for setting in settings if setting.components in _PAPER_COMPONENT_COUNTS
            ]
        if len(settings) > 1 and (classes := get_shared_classes(aps, settings)):
            best_settings = {label: max(settings, key=lambda s: aps[s][label]) for label in classes}
            oracles.append(
                Oracle(series, [setting.components for setting in settings], best_settings)
            )
    return oracles
