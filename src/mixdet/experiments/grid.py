"""An experiment's grid points and result paths. The Snakefile imports this module."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from mixdet.training.clustering.measures import EMBEDDING, MEASURE_NAMES, MEASURES
from mixdet.utils.hashing import compute_digest

# By training split. Settings are chosen with `train`, and reported with `trainval`.
FIT_SPLITS = {"train": ["train"], "trainval": ["train", "val"]}
EVALUATION_SPLIT = {"train": "val", "trainval": "test"}


class Variant(NamedTuple):
    latent: bool
    fine: bool
    mirrored: bool


VARIANTS = {
    f"{kind}{fine}{noflip}": Variant(kind == "latent", bool(fine), not noflip)
    for kind, fine, noflip in product(("fixed", "latent"), ("", "-fine"), ("", "-noflip"))
}

# Snakemake's path patterns, relative to results/<name>.
SHARD = Path("{split}", "{shard}")
SPLIT_DIR = Path("{training_split}{seed_suffix}")
CLASS_DIR = SPLIT_DIR / "{label}"
BATCH_DIR = CLASS_DIR / "exemplars" / "{basis}" / "{batch}"
MEASURE_DIR = CLASS_DIR / "{measure}"
EMBEDDING_DIR = CLASS_DIR / EMBEDDING
CLUSTERS_DIR = MEASURE_DIR / "{components}"
MIXTURE_DIR = CLUSTERS_DIR / "{variant}" / "c{c}-overlap{overlap}"
PARTS_DIR = MIXTURE_DIR / "parts{parts}-{scales}"
KERNEL_DIR = PARTS_DIR / "{kernel}"
RESCORER_DIR = MIXTURE_DIR / "{rescorer}"
"""PARTS_DIR, or KERNEL_DIR with a weighting."""

EXEMPLAR_MEASURE_PATTERN = "|".join(MEASURES)
WILDCARD_PATTERNS = {
    "training_split": "|".join(FIT_SPLITS),
    "seed_suffix": r"(?:-seed\d+)?",
    "split": "train|val|test",
    "shard": r"\d+",
    "label": "[a-z0-9_-]+",
    "basis": "svm|lda|hog",
    "batch": r"\d+",
    "measure": "|".join(MEASURE_NAMES),
    "components": r"[1-9]\d*",
    "variant": "|".join(VARIANTS),
    "c": r"[\d.e+-]+?",
    "overlap": r"[\d.e-]+",
    "parts": r"[1-9]\d*",
    "scales": "multiscale|onescale",
    "kernel": "linear|poly|rbf",
    "weighting": "weighted|equal",
    "rescorer": r"parts\d+-[a-z]+(/[a-z]+/[a-z]+)?",
}


class GridPoint(NamedTuple):
    """The class and hyperparameters of one model. `parts` is 0 without a part rescorer."""

    label: str
    measure: str
    components: int
    variant: str
    c: float
    overlap: float
    parts: int = 0
    kernel: str = "none"
    multiscale: bool = False
    weighted: bool = False
    seed: int = 0

    @property
    def directory(self) -> str:
        """The model's directory, relative to SPLIT_DIR."""
        path = f"{self.measure}/{self.components}/{self.variant}/c{self.c}-overlap{self.overlap}"
        if self.parts:
            path += f"/parts{self.parts}-{'multiscale' if self.multiscale else 'onescale'}"
        if self.kernel != "none":
            path += f"/{self.kernel}/{'weighted' if self.weighted else 'equal'}"
        return f"{slugify_label(self.label)}/{path}"


def expand_grid(blocks: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> list[GridPoint]:
    """Return the distinct points of `blocks` in order, with defaults from `config`."""
    points = (
        GridPoint(label, measure, components, variant, float(c), float(overlap), *rescorer, seed)
        for block in blocks
        for label, measure, components, variant in product(
            block["classes"], block["measures"], block["components"], block["variants"]
        )
        for c in block.get("c", [config["c"][measure]])
        for overlap in block.get("overlap", [config["overlap"]])
        for rescorer in _expand_rescorers(block)
        for seed in block.get("seeds", [config["seed"]])
    )
    return list(dict.fromkeys(points))


def _expand_rescorers(block: Mapping[str, Any]) -> list[tuple[int, str, bool, bool]]:
    """Return each (parts, kernel, multiscale, weighted), with unused fields at their defaults."""
    defaults = {"parts": 0, "kernels": "none", "multiscale": True, "weighted": True}
    choices = product(*(block.get(key, [default]) for key, default in defaults.items()))
    return [
        (parts, kernel, multiscale, weighted and kernel != "none")
        if parts
        else (0, "none", False, False)
        for parts, kernel, multiscale, weighted in choices
    ]


def slugify_label(label: str) -> str:
    """Return a directory name for `label` that is unique even on case-insensitive file systems."""
    if re.fullmatch("[a-z0-9][a-z0-9_]{0,39}", label):
        return label
    prefix = re.sub("[^a-z0-9]+", "_", label.lower()).strip("_")[:24]
    return f"{prefix or 'class'}-{compute_digest(label)[:8]}"
