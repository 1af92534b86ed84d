"""The inputs and arguments of each job, from config and data. The Snakefile imports this module."""

import json
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mixdet.errors import InputError
from mixdet.experiments import grid
from mixdet.experiments.config import Config
from mixdet.training.clustering.measures import ASPECT_RATIO, MEASURES
from mixdet.utils.hashing import compute_code_version, compute_digest, compute_directory_fingerprint

if TYPE_CHECKING:
    from mixdet.experiments.stages.data import ClassSummary, DatasetManifest

_STAGES_PACKAGE = "mixdet.experiments.stages"
_EXEMPLAR_BATCH_SIZE = 64
_STALE_AFTER_SECONDS = 24 * 3600


class ExperimentPlan:
    """A run's classes, grid and shards. `await_index` raises while the manifest is out of date."""

    def __init__(self, config: Config, await_index: Callable[[], object] = lambda: None) -> None:
        self.config, self._await_index = config, await_index
        self.results = Path("results", config["name"])
        self.manifest_path = self.results / "plan.json"
        self.data_path = Path(config["data"].get("path", self.results / "scenes"))
        self.is_synthetic = "synthetic" in config["data"]
        self.has_backbone = config["features"].get("network", "none") != "none"

    @cached_property
    def manifest(self) -> DatasetManifest:
        self._await_index()
        return json.loads(self.manifest_path.read_bytes())

    @property
    def is_manifest_loaded(self) -> bool:
        return "manifest" in vars(self)

    def compute_source_digest(self) -> str:
        """Return a hash of the manifest's sources: data files, settings and code."""
        path = self.data_path.absolute()
        if self.is_synthetic:
            content = compute_code_version(f"{_STAGES_PACKAGE}.data:generate_scenes")
        else:
            external = map(Path, self._read_last_manifest().get("external_directories", []))
            directories = [path.parent if path.is_file() else path, *external]
            content = compute_directory_fingerprint(directories, exclude=self.results.parent)
        settings = json.dumps([self.config["data"], self.config["features"]], sort_keys=True)
        code = compute_code_version(f"{_STAGES_PACKAGE}.data:index_dataset")
        return compute_digest([str(path), content, settings, code])

    def is_manifest_current(self) -> bool:
        recorded = self._read_last_manifest().get("source_digest")
        return recorded is not None and recorded == self.compute_source_digest()

    def _read_last_manifest(self) -> dict[str, Any]:
        return json.loads(self.manifest_path.read_bytes()) if self.manifest_path.exists() else {}

    def compute_data_digest(self, labels: Sequence[str], splits: Sequence[str]) -> str:
        """Return a hash of the images of `splits`, and of their boxes of the classes `labels`."""
        boxes = [self.manifest["classes"][label][split] for label in labels for split in splits]
        return compute_digest([boxes, [self.manifest["shards"][split] for split in splits]])

    @cached_property
    def labels_by_slug(self) -> dict[str, str]:
        return {grid.slugify_label(label): label for label in self.manifest["classes"]}

    def select_classes(self, requested: Sequence[str] | None = None) -> list[str]:
        """Return the `requested` classes, or else the config's, or else all trainable ones."""
        trainable = self.manifest["trainable"]
        labels = list(requested or self.config.get("classes") or trainable)
        for label in labels:
            if label not in trainable:
                reason = self.manifest["skipped"].get(label, f"is not in {self.data_path}")
                raise InputError(f"class {label!r} {reason}; usable: {', '.join(trainable)}")
        return labels

    @property
    def detector_skipped(self) -> dict[str, str]:
        """The reason for each of the config's classes that `mixdet train` skips."""
        skipped = self.manifest["detector_skipped"]
        return {
            name: skipped[name] for name in self.config.get("classes", skipped) if name in skipped
        }

    @cached_property
    def detector_classes(self) -> list[str]:
        """The classes that the target `detector` trains, in the order of `mixdet train`."""
        if groups := self.config["features"].get("groups"):
            raise InputError(f"features.groups must be empty for the target detector, got {groups}")
        if labels := sorted(set(self.select_classes()) - set(self.detector_skipped)):
            return labels
        reasons = (f"class {label!r} {reason}" for label, reason in self.detector_skipped.items())
        raise InputError(f"{self.data_path} has no class to train: {'; '.join(reasons)}")

    def get_training_config(self, *keys: str) -> Config:
        """Return TrainingConfig's fields for the target `detector`: its features, and `keys`."""
        return {key: self.config[key] for key in keys} | {
            "features": "dinov2" if self.has_backbone else "hog",
            "colour": self.config["features"].get("colour", True),
        }

    def get_shard_paths(self, directory: str, splits: Iterable[str]) -> list[str]:
        pattern, shards = f"{self.results / directory / grid.SHARD}.h5", self.manifest["shards"]
        return [pattern.format(split=split, shard=i) for split in splits for i in shards[split]]

    @property
    def training_split(self) -> str:
        """That of the grid and the figures: `train` if the dataset has no test split."""
        return "trainval" if self.manifest["shards"]["test"] else "train"

    def expand_blocks(self, blocks: Iterable[Config], split: str = "") -> list[grid.GridPoint]:
        """Return the points of `blocks`, to be evaluated on `split` (by default the grid's)."""
        split = split or grid.EVALUATION_SPLIT[self.training_split]
        if not self.manifest["shards"][split]:
            raise InputError(f"{self.data_path} has no {split} split to evaluate on. Add one")
        named = [block | {"classes": self.select_classes(block.get("classes"))} for block in blocks]
        return grid.expand_grid(named, self.config)

    def get_points(self, key: str = "grid") -> list[grid.GridPoint]:
        """Return the points of the config's `grid` or `validation`."""
        if points := self.expand_blocks(self.config[key], "val" if key == "validation" else ""):
            return points
        raise InputError(f"config key `{key}` has no point: list measures, components, variants")

    @cached_property
    def scored_points(self) -> list[grid.GridPoint]:
        """The grid's points that have an AP: their class has objects in the evaluation split."""
        classes, split = self.manifest["classes"], grid.EVALUATION_SPLIT[self.training_split]
        return [point for point in self.get_points() if classes[point.label][split]["positives"]]

    def remove_stale_temp_files(self) -> None:
        """Delete temporary files older than a day. A killed run's jobs may still write the rest."""
        paths = list(self.results.rglob(".partial-*"))
        if "archives" in self.config["data"]:
            for pattern in (".partial-*/", ".partial-*.lock"):
                paths += self.data_path.parent.glob(pattern)
        for path in paths:
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _STALE_AFTER_SECONDS:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


@dataclass
class JobContext:
    """A job's wildcards, typed, and what follows from them. Absent ones keep their defaults."""

    plan: ExperimentPlan
    training_split: str = ""
    """Empty in a job that aggregates the grid, which uses the plan's."""
    seed_suffix: str = ""
    """Such as `-seed1`; empty for the config's `seed`."""
    split: str = ""
    shard: str = ""
    label: str = ""
    """The slug of `class_name`."""
    basis: str = ""
    batch: int = 0
    measure: str = ASPECT_RATIO
    components: int = 1
    variant: str = "fixed"
    c: float = 0
    overlap: float = 0
    parts: int = 0
    scales: str = ""
    kernel: str = ""
    weighting: str = ""
    rescorer: str = ""
    experiment: str = ""

    @classmethod
    def from_wildcards(cls, plan: ExperimentPlan, wildcards: Mapping[str, Any]) -> Self:
        types = cls.__annotations__
        return cls(plan, **{name: types[name](value) for name, value in wildcards.items()})

    @property
    def seed(self) -> int:
        return int(self.seed_suffix.removeprefix("-seed") or self.plan.config["seed"])

    @property
    def fit_splits(self) -> list[str]:
        return grid.FIT_SPLITS[self.training_split or self.plan.training_split]

    @property
    def evaluation_split(self) -> str:
        return self.split or grid.EVALUATION_SPLIT[self.training_split or self.plan.training_split]

    @property
    def flags(self) -> grid.Variant:
        return grid.VARIANTS[self.variant]

    @property
    def class_name(self) -> str:
        if self.label not in self.plan.labels_by_slug:
            raise InputError(f"{self.plan.data_path} has no class with the directory {self.label}")
        return self.plan.labels_by_slug[self.label]

    def get_class_summaries(self, splits: list[str]) -> list[ClassSummary]:
        return [self.plan.manifest["classes"][self.class_name][split] for split in splits]

    @property
    def positive_count(self) -> int:
        return sum(summary["positives"] for summary in self.get_class_summaries(self.fit_splits))

    @property
    def exemplar_count(self) -> int:
        if MEASURES[self.measure].needs_all_exemplars:
            return self.positive_count
        return min(self.positive_count, self.plan.config["exemplars"]["cap"])

    @property
    def batch_range(self) -> tuple[int, int]:
        """The batch's slice of the class's shuffled positives."""
        return self.batch * _EXEMPLAR_BATCH_SIZE, (self.batch + 1) * _EXEMPLAR_BATCH_SIZE

    @property
    def measure_function(self) -> str:
        return MEASURES[self.measure].function

    def get_training_shards(self) -> list[str]:
        return self._get_feature_shards(self.fit_splits)

    def get_evaluation_shards(self) -> list[str]:
        return self._get_feature_shards([self.evaluation_split])

    def _get_feature_shards(self, splits: list[str]) -> list[str]:
        """Return the stored pyramids. +S jobs compute theirs, unless `store_fine_features`."""
        is_fine = self.flags.fine and self.plan.config["store_fine_features"]
        return self.plan.get_shard_paths("features/fine" if is_fine else "features", splits)

    def get_token_shards(self) -> list[str]:
        return self.plan.get_shard_paths("maps", self.fit_splits) if self.plan.has_backbone else []

    def get_response_paths(self) -> list[str]:
        is_selective = MEASURES[self.measure].selects_features
        basis = self.plan.config["exemplars"]["method"] if is_selective else "hog"
        pattern = self.plan.results / grid.BATCH_DIR / "responses.h5"
        batches = range(-(-self.exemplar_count // _EXEMPLAR_BATCH_SIZE))
        return [self.format_path(pattern, basis=basis, batch=batch) for batch in batches]

    def get_spectrum_path(self) -> str | list[str]:
        """Return no path for the measure `ar` or one component, which need no spectrum."""
        if self.measure == ASPECT_RATIO or self.components == 1:
            return []
        return self.format_path(self.plan.results / grid.MEASURE_DIR / "spectrum.h5")

    def get_point_path(self, point: grid.GridPoint, name: str) -> str:
        suffix = "" if point.seed == self.plan.config["seed"] else f"-seed{point.seed}"
        pattern = f"{self.plan.results}/{grid.SPLIT_DIR}/{point.directory}/{name}"
        return self.format_path(pattern, seed_suffix=suffix)

    def format_path(self, pattern: object, **overrides: object) -> str:
        """Return `pattern` with this job's wildcards, but for `overrides`."""
        split = {"training_split": self.training_split or self.plan.training_split}
        return str(pattern).format_map(vars(self) | split | overrides)

    def serialize_call(self, function: str, arguments: Mapping[str, Any]) -> str:
        """Return the JSON that `stages.__main__` runs. A change in it reruns the job.

        `function` is MODULE:FUNCTION in `stages`. Callable `arguments` are applied to this job.
        """
        reference = f"{_STAGES_PACKAGE}.{function}"
        values = {
            key: value(self) if callable(value) else value for key, value in arguments.items()
        }
        call = {"stage": reference, "code": compute_code_version(reference), "arguments": values}
        return json.dumps(call, sort_keys=True)

    def compute_measure_version(self) -> str:
        """Return the code version of this measure alone, so that a new one reruns no other."""
        return compute_code_version(self.measure_function)
