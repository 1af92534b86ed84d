"""A model's test AP on transformed images.

    python benchmarks/robustness.py MODEL DATA PHOTOGRAPHS

PHOTOGRAPHS is a directory of scenes that show none of the model's classes.
"""

import math
import resource
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from timing import print_table, use_one_thread

from mixdet import Detector
from mixdet.data.parsing import RawRecord
from mixdet.data.read import read_dataset
from mixdet.data.records import ImageRecord
from mixdet.data.validation import validate_record
from mixdet.evaluate.summary import Evaluation
from mixdet.features.composite import CompositeRecord, CropPlacement
from mixdet.features.sources import read_record_image
from mixdet.io.images import find_images

LARGE_SIZE = 8660, 5774


def create_placement(
    record: ImageRecord, zoom: float = 1, corner: Sequence[int] = (0, 0)
) -> CropPlacement:
    image_box = np.array([0, 0, record.width, record.height])
    return CropPlacement(record, image_box, (zoom * image_box).astype(int) + np.tile(corner, 2))


def halve_image(record: ImageRecord) -> CompositeRecord:
    placement = create_placement(record, 1 / 2)
    return CompositeRecord.from_placements(
        record.name, *placement.target_box[2:].tolist(), [placement]
    )


def paste_in_scene(
    record: ImageRecord, scene: ImageRecord, rng: np.random.Generator
) -> CompositeRecord:
    """Return `record` halved, at a random position in `scene` stretched to the record's size."""
    size = np.array([record.width, record.height])
    background = create_placement(scene)._replace(target_box=np.array([0, 0, *size]))
    return CompositeRecord.from_placements(
        record.name,
        *size.tolist(),
        [background, create_placement(record, 1 / 2, rng.integers(size // 2))],
    )


def create_large_mosaic(records: Sequence[ImageRecord]) -> CompositeRecord:
    """Return a 50-megapixel image filled with rows of `records` at their own size."""
    placements, x, y, max_height = [], 0, 0, max(record.height for record in records)
    while y + max_height <= LARGE_SIZE[1]:
        record = records[len(placements) % len(records)]
        if x + record.width > LARGE_SIZE[0]:
            x, y = 0, y + max_height
            continue
        placements.append(create_placement(record, 1, (x, y)))
        x += record.width
    return CompositeRecord.from_placements("large", *LARGE_SIZE, placements)


def evaluate_detector(
    detector: Detector, records: Sequence[ImageRecord], min_size: float | None = None
) -> Evaluation:
    images = map(read_record_image, records)
    detections = (detector.detect(image, -math.inf, min_size=min_size) for image in images)
    return Evaluation.from_detections(records, detections, detector.thresholds, "test")


@click.command()
@click.argument("model")
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("photographs", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(model: str, data: Path, photographs: Path) -> None:
    use_one_thread()
    detector, rng = Detector.load(model), np.random.default_rng(0)
    test = [record for record in read_dataset(data).pictures if record.split == "test"]
    scenes = [
        validate_record(RawRecord(path, path, "test"), str(path), need_image=True, decode=False)[0]
        for path in rng.choice(find_images(photographs), 2 * len(test), replace=False)
    ]
    variants = {
        "unchanged": test,
        "halved": [halve_image(record) for record in test],
        "halved and set in scenes, with as many scenes alone": [
            *(
                paste_in_scene(record, scene, rng)
                for record, scene in zip(test, scenes, strict=False)
            ),
            *scenes[len(test) :],
        ],
    }
    results = {name: evaluate_detector(detector, records) for name, records in variants.items()}
    large, min_size = [create_large_mosaic(test)], max(detector.min_sizes.values())
    results["in one image of 50 megapixels, with min_size"] = evaluate_detector(
        detector, large, min_size
    )
    rows = (
        [name, result.summary.mean_ap_11_point, result.summary.mean_ap_all_points]
        for name, result in results.items()
    )
    print_table(["test images", "mAP50, 11-point", "mAP50, all-point"], rows)
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")


if __name__ == "__main__":
    main()
