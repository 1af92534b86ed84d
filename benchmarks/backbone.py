"""The backbone against transformers on PyTorch: CPU time on one thread, and agreement.

    pip install torch==2.13.0 transformers
    python -m benchmarks.backbone IMAGE...

As a script it would fail: transformers would import kernels.py from this directory.
`--figures` prints the reference figures of tests/backbone/test_reference.py instead.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import Dinov2Model

from benchmarks.timing import measure_matmul_gflops, print_table, time_interleaved, use_one_thread
from mixdet.backbone.config import PATCH_SIZE
from mixdet.backbone.tokens import compute_patch_tokens
from mixdet.backbone.weights import DINOV2_SMALL
from mixdet.io.images import read_image


def load_reference_model(layers: int) -> Dinov2Model:
    model = Dinov2Model.from_pretrained(DINOV2_SMALL.repository, revision=DINOV2_SMALL.revision)
    model.encoder.layer = model.encoder.layer[:layers]
    return model.eval()


@torch.inference_mode()
def compute_reference_tokens(
    model: Dinov2Model, image: np.ndarray, rows: int, columns: int
) -> np.ndarray:
    resized = Image.fromarray(image).resize(
        (columns * PATCH_SIZE, rows * PATCH_SIZE), Image.BICUBIC
    )
    pixels = (np.asarray(resized) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    batch = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]
    return model(batch).last_hidden_state[0, 1:].reshape(rows, columns, -1).numpy()


def compare_backbones(images: list[np.ndarray], layers: int):
    model = load_reference_model(layers)
    for rows, columns in (16, 16), (18, 24), (24, 32):
        run_mixdet = partial(
            compute_patch_tokens, DINOV2_SMALL, rows=rows, columns=columns, layers=[layers]
        )
        run_pytorch = partial(compute_reference_tokens, model, rows=rows, columns=columns)
        mixdet_ms, pytorch_ms = time_interleaved([run_mixdet, run_pytorch], images, rounds=1)
        worst = min(compute_mean_cosine(run_mixdet(image), run_pytorch(image)) for image in images)
        yield layers, rows * columns, mixdet_ms, pytorch_ms, pytorch_ms / mixdet_ms, worst


def compute_mean_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(torch.cosine_similarity(torch.tensor(first), torch.tensor(second), dim=-1).mean())


def print_figures() -> None:
    test = runpy.run_path(Path(__file__).parents[1] / "tests/backbone/test_reference.py")
    for layers in test["REFERENCE_VALUES"]:
        tokens = compute_reference_tokens(
            load_reference_model(layers), test["create_image"](), *test["GRID"]
        )
        print(layers, test["sample_tokens"](tokens).astype(float).round(2).tolist())


if __name__ == "__main__":
    use_one_thread()
    torch.set_num_threads(1)
    if sys.argv[1:] == ["--figures"]:
        print_figures()
    else:
        images = [read_image(Path(name)) for name in sys.argv[1:]]
        print(f"Matrix product: {measure_matmul_gflops():.0f} GFLOP/s")
        print_table(
            ["layers", "tokens", "mixdet, ms", "PyTorch, ms", "ratio", "worst mean cosine"],
            [row for layers in (9, 12) for row in compare_backbones(images, layers)],
        )
