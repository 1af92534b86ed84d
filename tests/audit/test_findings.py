"""The audit's HTML report, in a browser."""

import numpy as np
from PIL import Image

from mixdet.audit.findings import AuditResult, Finding, FindingKind, render_audit_report
from mixdet.data.read import Dataset
from mixdet.utils.files import OutputKind, is_output
from mixdet.visualization.reports import save_page

MARKUP = "<script>'\"&amp;"
VISIBLE_AFTER_CLICK = """(
  all("input")[0].click(), all("article").map(card => card.checkVisibility())
)"""


def test_render_audit_report_escapes_names_and_filters_kinds(browse, make_record, noise, tmp_path):
    path = tmp_path / f"{MARKUP}{'long' * 30}.png"
    Image.fromarray(noise(100, 100)).save(path)
    record = make_record("a", [[10, 10, 40, 50]], path=path)
    box, other = record.boxes[0], np.array([5.0, 5, 99, 60])
    findings = [
        Finding(kind, record, box, MARKUP, 0.9, f"Why {MARKUP}", None, other, duplicate)
        for kind in FindingKind
        for duplicate in [record if kind is FindingKind.NEAR_DUPLICATE else None]
    ]
    audit = AuditResult(
        Dataset(tmp_path, "voc", [], [], original_records=[record]), findings, [MARKUP]
    )
    page = tmp_path / "audit.html"
    save_page(render_audit_report(audit), page)
    assert is_output(page, OutputKind.AUDIT_REPORT)

    rendered = browse(page, visible=VISIBLE_AFTER_CLICK)
    assert len(rendered["images"]) == len(FindingKind) + 1
    for rank, kind in enumerate(FindingKind, 1):
        assert f"{rank}. {kind}" in rendered["text"]
    for text in (f"Why {MARKUP}", path.name, f"learn “{MARKUP}”", "box 10, 10, 40, 50"):
        assert text in rendered["text"]
    assert rendered["visible"] == [False] + [True] * (len(FindingKind) - 1)
