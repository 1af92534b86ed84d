"""The inputs of `mixdet detect` and `mixdet label`: files, directories and streams."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mixdet.errors import InputError
from mixdet.io.files import iterate_files
from mixdet.io.images import count_pages, is_image, is_unsupported_image
from mixdet.io.video import estimate_frame_count, is_video
from mixdet.utils.files import OutputKind, is_output

if TYPE_CHECKING:
    from mixdet.io.streams import VideoStream


def list_input_files(
    arguments: Sequence[str], *, videos: bool = False, natural_order: bool = False
) -> list[str]:
    """Return the files in `arguments` and the images under its directories, each once, as spelt.

    With `natural_order`, a directory's 2.png precedes its 10.png.
    """
    names: dict[str, str] = {}
    for argument in arguments:
        listed = _list_directory(argument, videos) if Path(argument).is_dir() else [argument]
        for name in sorted(listed, key=_split_numbers) if natural_order else listed:
            names.setdefault(os.path.realpath(name), name)
    return list(names.values())


def _split_numbers(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _list_directory(directory: str, include_videos: bool) -> list[str]:
    """Return the inputs under `directory` but earlier drawings, and report unsupported files."""
    names, skipped = [], []
    for path in iterate_files(Path(directory)):
        if is_image(path) or (include_videos and is_video(path)):
            if not is_output(path, OutputKind.DRAWING):
                names.append(str(path))
        elif is_video(path) or is_unsupported_image(path):
            skipped.append(path)
    examples = {path.suffix.lower(): path for path in reversed(skipped)}
    for suffix, count in Counter(path.suffix.lower() for path in skipped).items():
        others = f" and {count - 1} more {suffix} files" if count > 1 else ""
        click.echo(f"Skipped {examples[suffix]}{others}; export them as PNG or JPEG.", err=True)
    if not names:
        raise InputError(f"{directory}: no images in this directory")
    return names


@dataclass(frozen=True, slots=True)
class InputSource:
    """An input file or stream."""

    name: str
    """The path as the user gave it, or the stream's name without credentials."""
    frame_count: int = 1
    """The number of frames or pages in the header; 0 if it is unknown."""
    stream: VideoStream | None = None

    @classmethod
    def from_name(cls, name: str) -> InputSource:
        """Read the header of a file. Errors are reported later, when the file is decoded."""
        with suppress(InputError):
            count_frames = estimate_frame_count if is_video(Path(name)) else count_pages
            return cls(name, count_frames(Path(name)))
        return cls(name)

    @property
    def is_video(self) -> bool:
        return self.stream is not None or is_video(Path(self.name))

    @property
    def has_frames(self) -> bool:
        return self.frame_count > 1 or self.is_video


class SourceError(InputError):
    """The source named `image` cannot be read, or not to its end."""

    def __init__(self, message: str, image: str = "") -> None:
        super().__init__(message)
        self.image = image
