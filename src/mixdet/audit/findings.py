"""The findings of an audit, and their HTML report."""

import os
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from mixdet.data.read import Dataset
from mixdet.data.records import ImageRecord
from mixdet.visualization.reports import (
    DETECTION_COLOUR,
    GROUND_TRUTH_COLOUR,
    create_crop_uri,
    render_page,
)

_MAX_REPORTED_FINDINGS = 200
_NEIGHBOUR_COLOUR = "white"
_CROP_PIXELS = 280


class FindingKind(StrEnum):
    MISSING_BOX = "missing box"
    WRONG_CLASS = "wrong class"
    LOOSE_BOX = "loose box"
    MISPLACED_BOX = "misplaced box"
    REPEATED_BOX = "repeated box"
    NEAR_DUPLICATE = "near-duplicate picture"
    MISSPELT_CLASS = "misspelt class"


@dataclass(frozen=True, eq=False)
class Finding:
    """One likely label error."""

    kind: FindingKind
    record: ImageRecord
    box: np.ndarray
    """(4,) the suspect labelled box, the missing box, or the whole image."""
    label: str | None
    score: float
    """A ranking score from 0 to 1, not a probability."""
    reason: str
    suggested_label: str | None = None
    other_box: np.ndarray | None = None
    """(4,) the detection that contradicts `box`, or the box that it repeats."""
    other_record: ImageRecord | None = None


@dataclass(frozen=True)
class AuditResult:
    dataset: Dataset
    findings: list[Finding]
    """Sorted by decreasing score."""
    unchecked_classes: list[str]
    """The classes that no model could learn, whose missing and loose boxes are not found."""

    def get_relative_path(self, record: ImageRecord) -> str:
        return os.path.relpath(record.path, self.dataset.root)

    @property
    def notes(self) -> list[str]:
        """Sentences on what the findings do not cover."""
        notes = [
            f"No model could learn “{label}”, so its boxes were only partly checked."
            for label in self.unchecked_classes
        ]
        if issue_count := len(self.dataset.issues):
            notes.append(f"Problems with the files, which `mixdet check` lists: {issue_count}.")
        return notes


def get_image_box(record: ImageRecord) -> np.ndarray:
    """Return the (4,) box that covers the whole image of `record`."""
    return np.array([0.0, 0.0, record.width, record.height])


def render_audit_report(result: AuditResult) -> str:
    """Return a self-contained HTML page with the top findings of `result`."""
    findings, dataset = result.findings[:_MAX_REPORTED_FINDINGS], result.dataset
    return render_page(
        "audit/page.html.jinja",
        audit=result,
        dataset_name=dataset.root.name,
        image_count=len(dataset.original_records),
        box_count=sum(len(record.labels) for record in dataset.original_records),
        kinds=Counter(finding.kind for finding in findings).most_common(),
        cards=[(finding, _render_crops(finding)) for finding in findings],
    )


def _render_crops(finding: Finding) -> list[str]:
    """Return the data URIs of the image crops that show `finding`."""
    record, box, other_box, kind = finding.record, finding.box, finding.other_box, finding.kind
    if finding.other_record:
        pair = record, finding.other_record
        return [
            create_crop_uri(item, get_image_box(item), context_scale=1, outlines=[])
            for item in pair
        ]
    # Without the neighbouring boxes, a crop cannot show that a box is missing.
    outlines = [(neighbour, _NEIGHBOUR_COLOUR) for neighbour in record.boxes]
    region = box
    if other_box is not None and kind is not FindingKind.WRONG_CLASS:
        outlines.append(
            (
                other_box,
                GROUND_TRUTH_COLOUR if kind is FindingKind.REPEATED_BOX else DETECTION_COLOUR,
            )
        )
        region = np.concatenate([np.minimum(box, other_box)[:2], np.maximum(box, other_box)[2:]])
    outlines.append(
        (box, DETECTION_COLOUR if kind is FindingKind.MISSING_BOX else GROUND_TRUTH_COLOUR)
    )
    return [
        create_crop_uri(
            record, region, context_scale=1.5, outlines=outlines, output_size=_CROP_PIXELS
        )
    ]
