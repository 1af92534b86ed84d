"""What 8-bit features and 16-bit products cost: AP on val with and without, for the same models."""

import math
from pathlib import Path

import click
import numpy as np
from timing import print_table, use_one_thread

from mixdet import Detections, Detector
from mixdet.data.records import load_index
from mixdet.evaluate.ap import precision_recall
from mixdet.evaluate.table import DetectionTable
from mixdet.features.channels import FEATURE_SCALE
from mixdet.features.hog import HOG
from mixdet.features.pyramid import Pyramid, build_pyramid
from mixdet.features.sources import read_record_image
from mixdet.model_file import read_model
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.templates import TemplateBank
from mixdet.ops.nms import apply_nms


class FloatScanner:
    """Scores windows in float32. The filter bank only lists the candidate windows."""

    def __init__(self, mixture: Mixture) -> None:
        self.mixture = mixture
        self.templates = TemplateBank.from_mixture(mixture, HOG)
        length = max(weights.size for weights in mixture.filters)
        self.flat = np.array(
            [np.pad(weights.ravel(), (0, length - weights.size)) for weights in mixture.filters]
        )

    def scan_pyramid(self, pyramid: Pyramid) -> Detections:
        candidates = self.templates.bank.find_windows(pyramid, self.mixture.min_score - 0.005)
        components, windows = (
            self.templates.get_template_indices(candidates),
            self.templates.extract_features(pyramid, candidates, self.flat.shape[1]),
        )
        scores = (
            np.einsum("ij,ij->i", windows, self.flat[components]) / FEATURE_SCALE
            + self.mixture.biases[components]
        )
        boxes = self.templates.compute_boxes(pyramid, candidates)
        kept = apply_nms(boxes, scores, 0 * components)
        kept = kept[scores[kept] > self.mixture.min_score]
        return Detections(boxes[kept], scores[kept], [self.mixture.label] * len(kept))


@click.command()
@click.argument("index", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(index: Path, models: list[Path]) -> None:
    """INDEX is a run's index.h5, and MODELS are models from its `train` directory."""
    use_one_thread()
    val = load_index(index, ["val"])
    groups, (settings, *_) = zip(*map(read_model, models), strict=True)
    detector = Detector([mixture for group in groups for mixture in group], settings)
    exact = [FloatScanner(mixture) for mixture in detector.mixtures]
    fast, plain = [], []
    for record in val:
        image = read_record_image(record)
        fast.append((record.name, detector.detect(image, -math.inf)))
        floats = build_pyramid(image, settings, dtype=np.float32)
        plain += [(record.name, scanner.scan_pyramid(floats)) for scanner in exact]
    rows = []
    for name, detections in (("8-bit features, 16-bit products", fast), ("float32", plain)):
        table = DetectionTable.from_detections(detections)
        curves = [precision_recall(val, table, label) for label in detector.labels]
        means = np.mean([(curve.ap_11_point, curve.ap_all_points) for curve in curves], axis=0)
        rows.append([name, *(f"{mean:.4f}" for mean in means)])
    print_table(["scanning", "mean 11-point AP", "mean all-point AP"], rows)


if __name__ == "__main__":
    main()
