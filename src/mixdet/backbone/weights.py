"""Identifying, downloading and verifying the backbone's weights."""

import hashlib
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mixdet.errors import InputError

_FILE_NAME = "model.safetensors"


@dataclass(frozen=True)
class BackboneWeights:
    """A DINOv2 safetensors file. `repository` and `revision` are empty for a user's own file."""

    repository: str
    revision: str
    sha256: str


DINOV2_SMALL = BackboneWeights(
    repository="facebook/dinov2-small",
    revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
DINOV2_SMALL_LICENCE = "Apache-2.0"


def get_default_weights() -> BackboneWeights:
    """Return the weights for a new model: DINOv2-small, unless MIXDET_WEIGHTS_SHA256 is set."""
    sha256 = os.environ.get("MIXDET_WEIGHTS_SHA256", "").lower()
    return (
        BackboneWeights("", "", sha256)
        if sha256 and sha256 != DINOV2_SMALL.sha256
        else DINOV2_SMALL
    )


def fetch_weights(weights: BackboneWeights) -> Path:
    """Return the path of the verified file of `weights`, which is downloaded if necessary."""
    return _resolve_weights(weights, os.environ.get("MIXDET_WEIGHTS"))


def are_weights_available(weights: BackboneWeights) -> bool:
    """Return whether `fetch_weights` succeeds without a download."""
    is_local = os.environ.get("MIXDET_WEIGHTS") or _find_downloaded_weights(weights)
    try:
        return bool(is_local and fetch_weights(weights))
    except InputError:
        return False


@cache
def _resolve_weights(weights: BackboneWeights, user_path: str | None) -> Path:
    """Return the file of `weights`, at `user_path` or downloaded, with a verified checksum."""
    if user_path:
        path = Path(user_path).expanduser()
        remedy = "Set MIXDET_WEIGHTS to the correct file, or unset it."
    elif weights == DINOV2_SMALL:  # An untrusted model file must not choose what is downloaded.
        path = _find_downloaded_weights(weights) or _download_weights(weights)
        remedy = f"Delete {path.resolve()} to download it again."
    else:
        raise InputError(
            f"This version of mixdet does not download the backbone weights with SHA-256 "
            f"{weights.sha256!r}. Set MIXDET_WEIGHTS to their file."
        )
    try:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: cannot read the weights: {error.strerror}. {remedy}") from error
    if sha256 != weights.sha256:
        raise InputError(
            f"{path}: wrong or damaged weights: SHA-256 must be {weights.sha256}, got {sha256}. "
            f"{remedy}"
        )
    return path


def _find_downloaded_weights(weights: BackboneWeights) -> Path | None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    path = hub.try_to_load_from_cache(
        DINOV2_SMALL.repository, _FILE_NAME, revision=DINOV2_SMALL.revision
    )
    return Path(path) if weights == DINOV2_SMALL and isinstance(path, str) else None


def _download_weights(weights: BackboneWeights) -> Path:
    import huggingface_hub as hub

    from mixdet.data.download import retry_download

    location = weights.repository, _FILE_NAME
    url = hub.hf_hub_url(*location, revision=weights.revision)

    def download_file() -> str:
        if hub.constants.HF_HUB_OFFLINE:
            raise InputError("HF_HUB_OFFLINE is set")
        # This request fails at once when offline, where the download would keep retrying.
        hub.get_hf_file_metadata(url, token=False, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return hub.hf_hub_download(*location, revision=weights.revision, token=False)

    try:
        return Path(retry_download(download_file))
    except Exception as error:  # The client propagates the errors of several HTTP libraries.
        raise InputError(
            f"Cannot download the backbone weights into {hub.constants.HF_HUB_CACHE}: {error}\n"
            f"Download {url} on another machine and set MIXDET_WEIGHTS to that file, "
            "or train without the backbone: `--features hog`."
        ) from error
