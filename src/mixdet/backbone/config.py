"""The settings that select one graph of the backbone."""

from dataclasses import dataclass

from mixdet.backbone.weights import BackboneWeights

PATCH_SIZE = 14
"""The side of DINOv2's patches, in pixels."""
PRECISIONS = ("int8", "float32")


@dataclass(frozen=True)
class BackboneConfig:
    weights: BackboneWeights
    layers: tuple[int, ...]
    """The 1-based layers whose normalised patch tokens are concatenated."""
    patch_size: int = PATCH_SIZE
    """The side of a patch in the input's pixels."""
    precision: str = "int8"
    is_compact: bool = False
    """Whether float matrices are rounded to float16, as in an exported 8-bit file."""
