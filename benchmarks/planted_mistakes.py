"""How many of 24 mistakes, planted in a copy of a data set's labels, `mixdet audit` ranks early.

    python benchmarks/planted_mistakes.py DATA [SEED]

A box is deleted, cut to 40% of its width or, where there are several classes, given a wrong one.
The data set's own mistakes count against the audit.
"""

import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import measure_command, print_table

from mixdet.data.read import read_dataset
from mixdet.data.statistics import find_classes_with_enough_boxes
from mixdet.ops.boxes import compute_iou, compute_sizes

MISTAKE_COUNT = 24


class Mistake(NamedTuple):
    kind: str
    image: str
    boxes: np.ndarray
    """The true box, and the box as it was left."""


def plant_mistakes(data: Path, copy: Path, seed: int) -> list[Mistake]:
    """Write the data set as COCO JSON, with one mistake in each of 24 images."""
    rng, records = np.random.default_rng(seed), read_dataset(data).original_records
    classes, _ = find_classes_with_enough_boxes(records)
    kinds = ["deleted", "cut", "wrong class"][: 2 + (len(classes) > 1)]
    usable = [i for i, record in enumerate(records) if not record.difficult.all()]
    indices = rng.choice(usable, MISTAKE_COUNT, replace=False)
    plan = dict(zip(indices, kinds * MISTAKE_COUNT, strict=False))
    names = sorted({label for record in records for label in record.labels})
    categories = [{"id": i, "name": name} for i, name in enumerate(names)]
    files, mistakes = {}, []
    for index, record in enumerate(records):
        image, boxes, labels = (
            f"{index}{record.path.suffix}",
            record.boxes.copy(),
            [*record.labels],
        )
        if kind := plan.get(index):
            i = rng.choice(np.flatnonzero(~record.difficult))
            if kind == "cut":
                boxes[i, 2] -= 0.6 * compute_sizes(boxes[i])[0]
            else:
                others = [name for name in classes if name != labels[i]]
                labels[i] = None if kind == "deleted" else rng.choice(others)
            mistakes.append(Mistake(kind, image, np.array([record.boxes[i], boxes[i]])))
        (copy / record.split).mkdir(parents=True, exist_ok=True)
        shutil.copy(record.path, copy / record.split / image)
        file = files.setdefault(
            record.split, {"images": [], "annotations": [], "categories": categories}
        )
        size = {"width": record.width, "height": record.height}
        file["images"].append({"id": index, "file_name": image, **size})
        file["annotations"] += [
            {"image_id": index, "category_id": names.index(label), "iscrowd": int(difficult)}
            | {"bbox": [*box[:2], *compute_sizes(box)]}
            for box, label, difficult in zip(boxes, labels, record.difficult, strict=True)
            if label
        ]
    for split, file in files.items():
        (copy / split / "labels.json").write_text(json.dumps(file))
    return mistakes


def find_rank(mistake: Mistake, findings: list[dict]) -> float:
    """Return the 1-based rank of the first finding with an IoU of .5 with `mistake`."""
    for rank, finding in enumerate(findings, 1):
        is_same_image = Path(finding["image"]).name == mistake.image and finding["label"]
        if is_same_image and compute_iou(np.array([finding["box"]]), mistake.boxes).max() >= 0.5:
            return rank
    return np.inf


def main(data: Path, seed: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "data")
        mistakes = plant_mistakes(data, copy, seed)
        seconds = {}
        for command, *options in (
            ("audit", "--json", "-o", "page.html"),
            ("train", "-o", "model.h5"),
        ):
            # Each starts with an empty token cache.
            environment = os.environ | {"MIXDET_CACHE": f"{scratch}/{command}"}
            arguments = [sys.executable, "-m", "mixdet", command, copy, "--cores", "1", *options]
            with Path(scratch, f"{command}.out").open("w") as printed:
                seconds[command] = measure_command(
                    arguments, stdout=printed, cwd=scratch, env=environment
                ).cpu
        findings = json.loads(Path(scratch, "audit.out").read_text())["findings"]
    planted = Counter(mistake.kind for mistake in mistakes)
    early = Counter(
        mistake.kind for mistake in mistakes if find_rank(mistake, findings) <= 2 * MISTAKE_COUNT
    )
    print_table(
        ["mistake", "planted", f"among the first {2 * MISTAKE_COUNT}"],
        [
            *((kind, planted[kind], early[kind]) for kind in planted),
            ("all", MISTAKE_COUNT, early.total()),
        ],
    )
    print_table(["command", "CPU seconds"], seconds.items())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
