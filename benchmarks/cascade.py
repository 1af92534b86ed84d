"""The time that the cascade saves, and the windows that it misses, against a full +S scan."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import click
import numpy as np
from timing import print_table, use_one_thread

from mixdet import Detections
from mixdet.data.records import ImageRecord, load_index
from mixdet.evaluate.ap import precision_recall
from mixdet.evaluate.table import DetectionTable
from mixdet.features.channels import ChannelLayout
from mixdet.features.pyramid import Pyramid
from mixdet.features.sources import ComputedPyramids
from mixdet.model_file import read_model
from mixdet.modeling.cascade import CascadeFilterBank
from mixdet.modeling.filter_bank import FilterBank
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.windows import compute_anchor_offsets, compute_window_boxes
from mixdet.ops.nms import apply_nms


@dataclass
class Trial:
    """One type of scanner with one mixture, and its results so far."""

    mixture: Mixture
    bank: FilterBank
    seconds: list[float] = field(default_factory=list)
    window_count: int = 0
    in_margin_count: int = 0
    detections: list[tuple[str, Detections]] = field(default_factory=list)

    @classmethod
    def from_mixture(
        cls, scanner_type: type[FilterBank], mixture: Mixture, channels: ChannelLayout
    ) -> Trial:
        filters = channels.interleave_flips(mixture.filters, mixture.flip_count)
        return cls(mixture, scanner_type(filters, mixture.biases.repeat(mixture.flip_count)))

    def scan_image(self, name: str, pyramid: Pyramid) -> None:
        label, min_score = self.mixture.label, self.mixture.min_score
        start = time.process_time()
        windows = self.bank.find_windows(pyramid, min_score)
        self.seconds.append(time.process_time() - start)
        self.window_count += len(windows.scores)
        self.in_margin_count += np.count_nonzero(windows.scores > -1)
        boxes = compute_window_boxes(
            pyramid, windows.cells, compute_anchor_offsets(self.bank.shapes)[windows.filters]
        )
        kept = apply_nms(boxes, windows.scores)
        kept = kept[windows.scores[kept] > min_score]
        detections = Detections(boxes[kept], windows.scores[kept], [label] * len(kept))
        self.detections.append((name, detections))

    def compute_ap(self, records: list[ImageRecord]) -> float:
        table = DetectionTable.from_detections(self.detections)
        return precision_recall(records, table, self.mixture.label).ap_11_point


@click.command()
@click.argument("index", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(index: Path, models: list[Path]) -> None:
    """INDEX is a run's index.h5, and MODELS are models of its +S cells."""
    use_one_thread()
    test = load_index(index, ["test"])
    groups, (settings, *_) = zip(*map(read_model, models), strict=True)
    trials = {
        scanner_type: [
            Trial.from_mixture(scanner_type, mixture, settings.channels) for (mixture,) in groups
        ]
        for scanner_type in (FilterBank, CascadeFilterBank)
    }
    pyramids = ComputedPyramids(settings)
    for record in test:
        pyramid = pyramids(record)
        for mixture_trials in zip(*trials.values(), strict=True):
            for trial in mixture_trials:
                trial.scan_image(record.name, pyramid)
    rows = [
        [
            scanner_type.__name__,
            # The first scan also transforms the filters.
            f"{1000 * fmean(fmean(trial.seconds[1:]) for trial in scanner_trials):.1f}",
            f"{sum(trial.in_margin_count for trial in scanner_trials):,}",
            f"{sum(trial.window_count for trial in scanner_trials):,}",
            f"{fmean(trial.compute_ap(test) for trial in scanner_trials):.4f}",
        ]
        for scanner_type, scanner_trials in trials.items()
    ]
    print_table(
        ["scanner", "ms", "windows above -1", "above the pre-NMS threshold", "mean AP"], rows
    )


if __name__ == "__main__":
    main()
