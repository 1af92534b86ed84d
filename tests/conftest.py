"""Fixtures and settings for all tests."""

import hashlib
import html
import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from safetensors.numpy import save_file

from mixdet.backbone.weights import (
    DINOV2_SMALL,
    BackboneWeights,
    fetch_weights,
    get_default_weights,
)
from mixdet.data.read import read_dataset
from mixdet.data.records import ImageRecord
from mixdet.data.synthetic import write_scenes
from mixdet.errors import InputError
from mixdet.features.settings import FeatureSettings
from mixdet.features.sources import StoredPyramids, write_shard

# The same examples on every run, and no deadline that depends on system load.
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=50,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared() -> Path:
    """The directory of real data sets and reference results, which cannot be in the repository."""
    directory = os.environ.get("MIXDET_SHARED")
    if not directory:
        pytest.skip("needs real data: set MIXDET_SHARED to the directory with data/ and oracle/")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def make_record() -> Callable[..., ImageRecord]:
    """Return a factory of 100 x 100 records without image files. Its objects default to cats."""

    def create_record(
        name: str,
        boxes: Sequence[Sequence[float]] = (),
        *,
        labels: Sequence[str] = (),
        difficult: Sequence[bool] = (),
        crowd: Sequence[bool] = (),
        ignore_regions: Sequence[Sequence[float]] = (),
        path: Path | None = None,
        split: str = "test",
    ) -> ImageRecord:
        return ImageRecord(
            name=name,
            path=path or Path(f"{name}.jpg"),
            split=split,
            width=100,
            height=100,
            exif_applied=True,
            digest="",
            boxes=np.array(boxes, dtype=float).reshape(-1, 4),
            labels=tuple(labels or ["cat"] * len(boxes)),
            difficult=np.array(difficult or crowd or [False] * len(boxes), dtype=bool),
            truncated=np.zeros(len(boxes), dtype=bool),
            crowd=np.array(crowd or [False] * len(boxes), dtype=bool),
            ignore_regions=np.array(ignore_regions, dtype=float).reshape(-1, 4),
        )

    return create_record


@dataclass(frozen=True)
class Scenes:
    """Synthetic scenes, with their stored features."""

    directory: Path
    train: list[ImageRecord]
    test: list[ImageRecord]
    pyramids: StoredPyramids


@pytest.fixture(scope="session")
def scenes(tmp_path_factory) -> Scenes:
    """The demo's scenes, with fewer to test on."""
    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory / "data", seed=0, train=110, val=50, test=60)
    records = read_dataset(directory / "data").pictures
    write_shard(directory / "features.h5", records, FeatureSettings())
    return Scenes(
        directory / "data",
        [record for record in records if record.split != "test"],
        [record for record in records if record.split == "test"],
        StoredPyramids([directory / "features.h5"]),
    )


@pytest.fixture(scope="session")
def noise() -> Callable[..., np.ndarray]:
    """Make a seeded RGB image of smooth noise."""

    def create_noise_image(height: int, width: int, seed: int = 0) -> np.ndarray:
        coarse = np.random.default_rng(seed).integers(0, 256, (height // 5 + 2, width // 5 + 2, 3))
        return cv2.resize(coarse.astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)

    return create_noise_image


@pytest.fixture(scope="session", autouse=True)
def _default_signal_handlers() -> None:
    """Undo `nohup` and a shell's `&`, whose ignored signals mixdet and subprocesses inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory) -> Iterator[None]:
    """Keep the tests' tokens out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXDET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_backbone_environment(tmp_path_factory) -> dict[str, str]:
    """The variables that put a DINOv2 of 12 layers, 64 wide and random, instead of the real one."""
    width, hidden, random = 64, 32, np.random.default_rng(0)
    matrices = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14)}
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 1 + 5 * 5, width),
    }
    gains = ["layernorm"]
    for layer in (f"encoder.layer.{index}" for index in range(12)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            matrices[f"{layer}.attention.{name}"] = width, width
        matrices |= {f"{layer}.mlp.fc1": (hidden, width), f"{layer}.mlp.fc2": (width, hidden)}
        shapes |= {f"{layer}.layer_scale{index}.lambda1": (width,) for index in (1, 2)}
        gains += [f"{layer}.norm1", f"{layer}.norm2"]
    tensors = {name: random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    for name, shape in (matrices | dict.fromkeys(gains, (width,))).items():
        deviation = 0.1 if name in gains else np.prod(shape[1:]) ** -0.5
        tensors[f"{name}.weight"] = random.normal(name in gains, deviation, shape)
        tensors[f"{name}.bias"] = random.normal(0, 0.1, shape[0])
    path = tmp_path_factory.mktemp("network") / "tiny.safetensors"
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, path)
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    return {"MIXDET_WEIGHTS": str(path), "MIXDET_WEIGHTS_SHA256": sha256}


@pytest.fixture
def tiny_backbone(tiny_backbone_environment, monkeypatch) -> BackboneWeights:
    """Make mixdet use the tiny backbone, in subprocesses too."""
    for name, value in tiny_backbone_environment.items():
        monkeypatch.setenv(name, value)
    return get_default_weights()


@pytest.fixture
def real_backbone() -> None:
    try:
        fetch_weights(DINOV2_SMALL)
    except InputError as error:
        pytest.skip(f"needs the real weights: {error}")


BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,900 --dump-dom"
)
PROBE = """<script>
addEventListener("load", () => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  document.title = JSON.stringify({
    text: document.body.innerText,
    tooWide: document.documentElement.scrollWidth > innerWidth,
    images: all("img").map(image => image.src.startsWith("data:") && image.naturalWidth > 0),
    externalElements: all("link, script, iframe").length - 1,
    QUERIES
  });
});
</script>"""


@pytest.fixture
def browse(tmp_path) -> Callable[..., dict]:
    """Open a page in a browser, and check that it fits the window and needs no other file.

    Gives its `text`, and the value of each keyword's JavaScript, which may call `all(selector)`.
    """
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs a browser: put chromium or google-chrome on PATH")
    flags = [*BROWSER_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []

    def open_page(page: Path, **queries: str) -> dict:
        script_fields = "".join(f"{name}: {script}," for name, script in queries.items())
        probe_page = tmp_path / "alone.html"
        probe_page.write_bytes(page.read_bytes() + PROBE.replace("QUERIES", script_fields).encode())
        dom = subprocess.run(
            [browser, *flags, probe_page.as_uri()], capture_output=True, check=True
        )
        report = json.loads(
            html.unescape(re.search("<title>(.*?)</title>", dom.stdout.decode())[1])
        )
        assert all(report["images"])
        assert not report["externalElements"]
        assert not report["tooWide"]
        return report

    return open_page
