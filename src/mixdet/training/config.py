"""The hyperparameters of `train`. The Snakefile imports this module, so it avoids numpy."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from mixdet.errors import InputError

ComponentCount = int | Literal["auto"]
MAX_COMPONENTS = 63
MAX_PARTS = 12
KERNELS = ("none", "linear", "poly", "rbf")
FEATURE_TYPES = ("dinov2", "hog")
FLIPS = ("auto", "none", "horizontal", "both")

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {
        "layers": (3, 6),
        "token_limits": (192, 192),
        "dataset_tokens": 46_000,
        "step_tokens": 160_000,
        "epoch_limits": (3, 5),
        "refinement_count": 1,
        "unlikely_count": 10,
        "max_components": 1,
    },
    "balanced": {},
    "accurate": {
        "token_limits": (576, 1296),
        "dataset_tokens": 480_000,
        "view_ratio_limits": (0.5, 12),
        "step_tokens": 2_800_000,
        "flip_averaging": True,
    },
}
"""The fields of `TrainingConfig` that each preset changes."""
DEFAULT_PRESET = "balanced"

_MAX_HOG_COMPONENTS = 10


@dataclass(frozen=True)
class TrainingConfig:
    """The fields before `seed` are options of `mixdet train`. See docs/training.md."""

    features: str = "dinov2"
    colour: bool = True
    components: ComponentCount = "auto"
    parts: int = 0
    kernel: str = "none"
    flip: str = "auto"
    rotate: bool = False
    pretrained: bool = True
    seed: int = 0
    measure: str = "mmi"
    objects_per_component: int = 8
    positive_iou_threshold: float = 0.65

    # With the backbone:
    layers: tuple[int, ...] = (3, 6, 9, 12)
    max_components: int = 6
    """The limit of `components="auto"`."""
    refinement_count: int = 2
    unlikely_count: int = 40
    """The number of proposals of an image beyond the likely ones."""
    flip_averaging: bool = False
    """Whether a model without parts or oriented classes also detects in the mirror image."""
    token_limits: tuple[int, int] = (432, 768)
    """The minimum and maximum token count of an image or tile."""
    dataset_tokens: int = 200_000
    """The token count of all views of a small dataset, which augmented views fill up."""
    view_ratio_limits: tuple[float, float] = (0.2, 8)
    """The minimum and maximum number of augmented views per image or tile."""
    step_tokens: int = 1_100_000
    """The token count of all batches of the box head, within `epoch_limits`."""
    epoch_limits: tuple[float, float] = (5, 10)

    # With HOG alone:
    mosaics: float = 1 / 3
    """The number of mosaics per training image."""
    template_area: tuple[float, float] = (1600, 5000)
    """The minimum and maximum area of a filter in pixels: 25 to 78 cells."""
    total_cost: float = 2
    """The summed cost of all objects of a class in equation 1."""
    total_weight: float = 1000
    """The summed weight of all objects of a class, in units of one negative."""

    def __post_init__(self) -> None:
        for name, allowed, description in [
            ("features", FEATURE_TYPES, " or ".join(FEATURE_TYPES)),
            (
                "components",
                ("auto", *range(1, MAX_COMPONENTS + 1)),
                f"auto or 1 to {MAX_COMPONENTS}",
            ),
            ("parts", range(MAX_PARTS + 1), f"0 to {MAX_PARTS}"),
            ("kernel", KERNELS, f"one of {', '.join(KERNELS)}"),
            ("flip", FLIPS, f"one of {', '.join(FLIPS)}"),
            ("rotate", (False, True), "True or False"),
        ]:
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"{name} must be {description}, got {value!r}")
        if self.kernel != "none" and not self.parts:
            raise InputError(f"kernel {self.kernel!r} needs parts > 0 (try --parts 6), got 0")
        if self.features == "hog" and (self.rotate or self.flip == "both"):
            option = "rotate" if self.rotate else "flip 'both'"
            raise InputError(f"{option} needs features 'dinov2', got 'hog'")

    def apply_preset(self, preset: str) -> TrainingConfig:
        """Return the config with the budgets of `preset`."""
        if preset not in PRESETS:
            raise InputError(f"preset must be one of {', '.join(PRESETS)}, got {preset!r}")
        if self.features == "hog" and preset != DEFAULT_PRESET:
            raise InputError(f"preset {preset!r} needs features 'dinov2', got 'hog'")
        return replace(self, **PRESETS[preset])

    def get_component_count(self, object_count: int) -> int:
        """Return the number of components for a class with `object_count` training boxes."""
        if self.components != "auto":
            return self.components
        count = object_count // self.objects_per_component
        limit = _MAX_HOG_COMPONENTS if self.features == "hog" else self.max_components
        return max(min(count, limit), 1)
