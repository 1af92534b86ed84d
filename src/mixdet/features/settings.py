"""The scales of the feature pyramid and the channels of its cells, and their stored form."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mixdet.errors import InputError

# Importing an extractor's module registers the extractor under its name.
from mixdet.features import colour as colour
from mixdet.features.backbone_channels import BackboneChannels
from mixdet.features.channels import ChannelExtractor, ChannelLayout
from mixdet.features.hog import HOG, FineHogChannels, add_fine_hog
from mixdet.utils import hdf5
from mixdet.utils.schema import (
    ANY_LENGTH,
    JsonObject,
    Numeric,
    Struct,
    Text,
    check_key,
    decode_member,
)

BACKBONE_KEYS = {
    "repository": Text(r"(\w[\w.-]*/\w[\w.-]*)?"),
    "revision": Text(r"([0-9a-f]{40})?"),
    "sha256": Text(r"[0-9a-f]{64}"),
}
"""The stored keys of `BackboneWeights`."""

# The stored keys of the built-in extractors that have fields, in field order. Other extractors are
# stored by their field names.
_EXTRACTOR_CODECS = {
    "quarters": Struct(FineHogChannels, {"sharp": Numeric(np.bool)}),
    "learnt": Struct(
        BackboneChannels,
        {
            **BACKBONE_KEYS,
            "layers": Numeric(np.int64, (range(1, 65),), 1, 64),
            "token_size": Numeric(np.floating, (), 0.1, 1e4),
            "projection": Numeric(np.floating, (ANY_LENGTH, range(1025))),
            "sizer": Numeric(np.floating, (ANY_LENGTH, 3)),
        },
    ),
}


@dataclass(frozen=True)
class FeatureSettings:
    levels_per_octave: int = 10
    scale: float = 1.0
    """The size of the first pyramid level relative to the image; above 1 for small objects."""
    max_megapixels: float = 16.0
    """The maximum size of the first level, which bounds memory."""
    channels: ChannelLayout = HOG

    @staticmethod
    def from_config(
        *,
        colour: bool = False,
        groups: Sequence[str] = (),
        network: str = "none",
        token_size: float = 20,
        **scales: Any,
    ) -> FeatureSettings:
        """Return the settings for a config's `features`: HOG, `colour`, `groups`, the backbone."""
        extractors = (
            _get_extractor_type(name)() for name in ["hog", *["colour"] * colour, *groups]
        )
        settings = FeatureSettings(**scales, channels=ChannelLayout(tuple(extractors)))
        return (
            settings
            if network == "none"
            else settings.with_extractor(BackboneChannels.create_unfitted(token_size))
        )

    def with_fine_hog(self) -> FeatureSettings:
        """Return a copy with the fine HOG channels of two-scale templates (+S)."""
        return replace(self, channels=add_fine_hog(self.channels))

    def with_extractor(self, extractor: ChannelExtractor) -> FeatureSettings:
        """Return a copy with `extractor` appended, and any other of the same name removed."""
        others = [other for other in self.channels.extractors if other.name != extractor.name]
        return replace(self, channels=ChannelLayout((*others, extractor)))

    def compute_first_scale(self, width: int, height: int) -> float:
        """Return the scale of the first pyramid level for an image of `width` x `height` pixels."""
        return min(self.scale, math.sqrt(1e6 * self.max_megapixels / (width * height)))

    def save_artifact(self, path: Path) -> None:
        with hdf5.create_artifact(path, "settings") as file:
            self.write_to_hdf5(file)

    @staticmethod
    def load_artifact(path: Path) -> FeatureSettings:
        with hdf5.open_artifact(path, "settings") as file:
            return FeatureSettings.read_from_hdf5(file)

    def write_to_hdf5(self, file: h5py.File) -> None:
        """Write the attribute `features` and the group `groups` to `file`."""
        groups = {
            extractor.name: codec.encode_value(extractor)
            if (codec := _EXTRACTOR_CODECS.get(extractor.name))
            else asdict(extractor)  # type: ignore[call-overload]
            for extractor in self.channels.extractors
        }
        file.attrs["features"] = JsonObject().encode_value(
            {
                "levels_per_octave": self.levels_per_octave,
                "scale": self.scale,
                "max_megapixels": self.max_megapixels,
                "channels": list(groups),
            }
        )
        hdf5.write_group(file.create_group("groups"), groups)

    @staticmethod
    def read_from_hdf5(file: h5py.File) -> FeatureSettings:
        """Return the settings that `write_to_hdf5` stored in `file`."""
        values = JsonObject().decode_value(file.attrs["features"], "/features")
        return decode_feature_settings(values, hdf5.read_group(file["groups"]))


def decode_feature_settings(values: Mapping[str, Any], groups: Any) -> FeatureSettings:
    """Return the settings for the stored `values` of `features` and the contents of `groups`."""
    names = values.get("channels")
    is_valid = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not (names and is_valid and names[0] == "hog" and len(set(names)) == len(names)):
        raise InputError(f"/features/channels must be unique names, hog first, got {names!r:.80}")
    check_key(isinstance(groups, dict), "/groups", "is missing")
    try:
        channels = ChannelLayout(tuple(_decode_extractor(name, groups) for name in names))
    except (TypeError, ValueError) as error:
        raise InputError(f"/groups does not describe valid channels ({error})") from error
    return FeatureSettings(
        values["levels_per_octave"], values["scale"], values["max_megapixels"], channels
    )


def _decode_extractor(name: str, groups: Mapping[str, Any]) -> ChannelExtractor:
    if name in _EXTRACTOR_CODECS:
        return decode_member(_EXTRACTOR_CODECS[name], groups, "/groups", name)
    extractor_type = _get_extractor_type(name)
    check_key(name in groups, f"/groups/{name}", "is missing")
    return extractor_type(**groups[name])


def _get_extractor_type(name: str) -> type[ChannelExtractor]:
    if name not in ChannelExtractor.registry:
        raise InputError(
            f"channel group must be one of {', '.join(ChannelExtractor.registry)}, got {name!r}"
        )
    return ChannelExtractor.registry[name]
