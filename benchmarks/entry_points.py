"""CPU time of every command and Python call, on synthetic scenes and on ten times as many.

Each runs in its own process, on one core, so its time includes start-up.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import yaml
from timing import ResourceUsage, measure_command, print_table

from mixdet.data.synthetic import write_scenes
from mixdet.io.images import find_images, read_image
from mixdet.io.video import VideoFrame, write_video

GROWTH = 10
IMAGES = "data/JPEGImages"
COMMANDS = {
    "check": "check data",
    "train": "train data -o model.h5 --features {features} --cores 1",
    "info": "info model.h5",
    "detect": f"detect model.h5 {IMAGES} -o detections.csv --threshold=-inf --cores 1",
    "detect --draw": f"detect model.h5 {IMAGES} --draw drawn --cores 1",
    "detect, video": "detect model.h5 scenes.mp4 --cores 1",
    "evaluate, model": "evaluate data model.h5 --split all --cores 1",
    "evaluate, detections": "evaluate data detections.csv --split all",
    "evaluate -o": "evaluate data detections.csv --split all -o scores.html",
    "label": f"label model.h5 {IMAGES} -o labelled --format coco --cores 1",
    "audit": "audit data -o audit.html --features {features} --cores 1",
    "run --dry-run": "run --dry-run --cores 1 --configfile grid.yaml",
}
"""Later ones read what `train` and `detect` wrote."""
CALLS = {
    "train()": "mixdet.train('data', features='{features}', cores=1, workdir='again')",
    "Detector.detect()": "model = load(); [model.detect(path, cores=1) for path in files]",
    "Detector.detect_many()": "list(load().detect_many(files, cores=1))",
    "Detections.plot()": "for result in load().detect_many(files, cores=1): result.plot()",
    "read_frames()": "for frame in mixdet.read_frames('scenes.mp4'): pass",
}
PRELUDE = f"""
import glob, mixdet
files, load = glob.glob('{IMAGES}/*'), lambda: mixdet.Detector.load('model.h5')
"""


@click.command()
@click.option("--scenes", default=40, help="The number of scenes in the smaller input.")
@click.option("--features", default="hog", help="The feature type of `train` and `audit`.")
@click.option("--skip", multiple=True, type=click.Choice([*COMMANDS, *CALLS]))
def main(scenes: int, features: str, skip: Sequence[str]) -> None:
    measure_command([sys.executable, "-m", "mixdet", "warm", "--training"])
    with tempfile.TemporaryDirectory() as scratch:
        directories = [
            write_inputs(Path(scratch, str(factor)), scenes, factor) for factor in (1, GROWTH)
        ]
        headings = [f"{scenes} scenes, CPU s", f"{GROWTH * scenes}, CPU s", "ratio", "peak MB"]
        print_table(["entry point", *headings], measure_entry_points(directories, features, skip))


def write_inputs(directory: Path, scenes: int, factor: int) -> Path:
    """Write `factor` x `scenes` labelled scenes, a video of them and a workflow's config."""
    quarter = factor * scenes // 4
    write_scenes(directory / "data", seed=1, train=2 * quarter, val=quarter, test=quarter)
    with write_video(directory / "scenes.mp4") as write_frame:
        for i, path in enumerate(find_images(directory / IMAGES)):
            write_frame(VideoFrame(read_image(path), i, i / 25, (i + 1) / 25))
    block = {"measures": ["ar", "mmi"], "components": [3, 5], "variants": ["fixed", "latent"]}
    grid = {"name": "entry_points", "grid": [block | {"seeds": [*range(factor)]}]}
    (directory / "grid.yaml").write_text(yaml.safe_dump(grid))
    # The rest of a plan is known only once the data are indexed.
    index = ["run", "--cores", "1", "--configfile", "grid.yaml", "--until", "indexed"]
    measure_in_directory(directory, [sys.executable, "-m", "mixdet", *index])
    return directory


def measure_entry_points(
    directories: Sequence[Path], features: str, skip: Sequence[str]
) -> Iterator[list[Any]]:
    entry_points = {name: ["-m", "mixdet", *text.split()] for name, text in COMMANDS.items()}
    entry_points |= {name: ["-c", PRELUDE + text] for name, text in CALLS.items()}
    for name, arguments in entry_points.items():
        if name not in skip:
            command = [
                sys.executable,
                *(argument.format(features=features) for argument in arguments),
            ]
            small, large = (measure_in_directory(directory, command) for directory in directories)
            peaks = f"{small.megabytes:.0f} and {large.megabytes:.0f}"
            yield [f"`{name}`", small.cpu, large.cpu, large.cpu / small.cpu, peaks]


def measure_in_directory(directory: Path, command: Sequence[str]) -> ResourceUsage:
    """Run `command` with an empty token cache, so that no entry point reuses another's tokens."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"MIXDET_CACHE": cache, "OMP_NUM_THREADS": "1"}
        return measure_command(command, cwd=directory, env=environment)


if __name__ == "__main__":
    main()
