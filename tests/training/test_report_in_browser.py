SECTIONS = """all("section").map(section => ({
  label: section.querySelector("h2").innerText,
  componentImages: all(".component img", section).length,
  curveWidth: section.querySelector("polyline").getBoundingClientRect().width,
  falsePositives: all(".false-alarms img", section).length,
  unmatched: all(".unmatched td:first-child", section).map(cell => cell.innerText),
}))"""
CALIBRATION = 'document.querySelector("#calibration polyline").points.length'
LINKS = 'all("a").map(link => document.querySelector(link.hash + " h2").textContent)'


def test_render_report_is_complete_and_self_contained(browse, trained):
    page = browse(trained.report, sections=SECTIONS, links=LINKS, calibration=CALIBRATION)
    assert page["calibration"] > 2
    sections = {section["label"]: section for section in page["sections"]}
    assert tuple(sections) == tuple(page["links"]) == trained.labels
    for section in sections.values():
        assert section["componentImages"] > 3
        assert section["curveWidth"] > 50
    assert sum(section["falsePositives"] for section in sections.values()) > 0
    assert sections["yes"]["unmatched"] == ["train0001.jpg"]
    for skipped in ("rare", "speck", "unmatchable"):
        assert f"Class '{skipped}' was not trained" in page["text"]
