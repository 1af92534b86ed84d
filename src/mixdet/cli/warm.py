"""mixdet warm: compile the kernels and download the weights ahead of the first run."""

import math
import os
import tempfile
from pathlib import Path

import click

from mixdet.errors import InputError


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("--training", is_flag=True, help="Also compile the kernels of `mixdet train`.")
def warm(models: tuple[str, ...], training: bool) -> None:
    """Fill the caches, for example in a container image.

    Compiles the kernels that each MODEL needs for this CPU, and downloads its backbone, if any.
    The default is voc2007-paper.
    """
    from mixdet.data.synthetic import write_scenes
    from mixdet.detector import Detector
    from mixdet.native.jit import get_kernel_cache_directory

    get_kernel_cache_directory().mkdir(parents=True, exist_ok=True)
    if not os.access(get_kernel_cache_directory(), os.W_OK):
        raise InputError(f"{get_kernel_cache_directory()}: cannot be written; set NUMBA_CACHE_DIR")
    detectors = [Detector.load(model) for model in models or ["voc2007-paper"]]
    with tempfile.TemporaryDirectory() as temp_directory:
        data = Path(temp_directory, "scenes")
        write_scenes(data, seed=0, train=24 if training else 1, val=8 * training, test=0)
        if training:
            from mixdet.training.pipeline import train

            workdir = Path(temp_directory, "work")
            detectors.append(
                train(data, classes=["boat"], features="hog", workdir=workdir, cores=1, quiet=True)
            )
        for detector in detectors:
            detector.detect(min(data.glob("JPEGImages/*")), -math.inf)
    click.echo(f"Compiled kernels are in {get_kernel_cache_directory()}")
