"""CPU time and memory of `mixdet evaluate` on synthetic labels and detections, without images.

python benchmarks/evaluation.py DIRECTORY
"""

import json
import sys
from pathlib import Path

import numpy as np
from timing import measure_command

CASES = {
    # images, classes, and the objects and detections in each image
    "many images": (50_000, 200, 7, 20),
    "one crowded image": (1, 1, 5_000, 50_000),
}


def write_inputs(
    directory: Path, image_count: int, class_count: int, object_count: int, detection_count: int
) -> None:
    """Write labels.json, and detections.csv with jittered copies of its boxes."""
    rng, side = np.random.default_rng(0), round(200 * object_count**0.5)
    corners = rng.uniform(20, side - 120, (image_count, object_count, 2))
    boxes = np.concatenate([corners, rng.uniform(30, 100, corners.shape)], axis=2).round(1)
    class_ids = rng.integers(class_count, size=(image_count, object_count)).tolist()
    document = {
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "width": side, "height": side}
            for i in range(image_count)
        ],
        "categories": [{"id": k, "name": f"class {k}"} for k in range(class_count)],
        "annotations": [
            {"id": i * object_count + j, "image_id": i, "category_id": class_ids[i][j], "bbox": box}
            for i, image_boxes in enumerate(boxes.tolist())
            for j, box in enumerate(image_boxes)
        ],
    }
    (directory / "labels.json").write_text(json.dumps(document))
    with (directory / "detections.csv").open("w") as file:
        print("image,label,score,xmin,ymin,xmax,ymax", file=file)
        for i in range(image_count):
            targets = rng.integers(object_count, size=detection_count)
            jittered = boxes[i, targets] + rng.normal(0, 4, (detection_count, 4))
            jittered[:, 2:] += jittered[:, :2]
            for j, box in zip(targets.tolist(), jittered.round(2).tolist(), strict=True):
                score = round(rng.random(), 6)
                print(f"{i}.jpg", f"class {class_ids[i][j]}", score, *box, sep=",", file=file)


if __name__ == "__main__":
    for name, sizes in CASES.items():
        directory = Path(sys.argv[1]) / name
        if not directory.exists():
            directory.mkdir(parents=True)
            write_inputs(directory, *sizes)
        command = [sys.executable, "-m", "mixdet", "evaluate", "labels.json", "detections.csv"]
        usage = measure_command(command, cwd=directory)
        print(f"{name}: {usage.cpu:.1f} CPU s, {usage.megabytes:.0f} MB")
