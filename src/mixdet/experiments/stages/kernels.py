"""The structure kernel, its part weights, and the kernel latent SVM."""

from dataclasses import replace
from pathlib import Path

from mixdet.model_file import read_model, write_model
from mixdet.modeling.part_rescoring import get_part_rescorer
from mixdet.modeling.structure_kernel import StructureKernelConfig
from mixdet.training.parts.kernel_svm import (
    KernelSVMConfig,
    add_kernel_svms,
    initialise_kernels,
    initialise_part_weights,
)
from mixdet.training.parts.samples import load_kernels, load_placed_samples, save_kernels
from mixdet.utils import seeding


def fit_structure_kernels(
    *, objects: Path, part_count: int, settings: StructureKernelConfig, kernels: Path
) -> None:
    save_kernels(kernels, initialise_kernels(load_placed_samples(objects), part_count, settings))


def weight_kernel_parts(*, objects: Path, kernels: Path, seed: int, weighted: Path) -> None:
    placements, rng = load_placed_samples(objects), seeding.create_rng(seed, "part weights")
    save_kernels(weighted, initialise_part_weights(placements, load_kernels(kernels), rng))


def extend_with_kernel_svms(
    *,
    linear_model: Path,
    objects: Path,
    kernels: Path,
    seed: int,
    settings: KernelSVMConfig,
    model: Path,
) -> None:
    """Write `model`: `linear_model` with a kernel latent SVM for each of its `kernels`."""
    (mixture,), features = read_model(linear_model)
    inputs = (
        load_placed_samples(objects),
        load_kernels(kernels),
        settings,
        seeding.create_rng(seed, "kernel"),
    )
    rescorer = add_kernel_svms(get_part_rescorer(mixture), *inputs)
    write_model(model, [replace(mixture, part_rescorer=rescorer)], features)
