"""A channel extractor is one new file and one line, as docs/developing.md shows."""

import csv
import io
import re
from pathlib import Path

import h5py
import pytest

from mixdet import Detector, InputError

DOCS = (Path(__file__).parents[2] / "docs/developing.md").read_text(encoding="utf-8")


def test_new_channel_extractor_trains_saves_and_loads(project, edit_code):
    section = DOCS.partition("## Adding a channel extractor")[2]
    module, line, *_ = re.findall(r"(?s)```python\n(.*?)```", section)
    (project.package / "features/brightness.py").write_text(module)
    edit_code("features/settings.py", line)

    project.config["features"]["groups"] = ["brightness"]
    project.config["grid"][0]["measures"] = ["ar"]
    project.config["c"] = {"ar": 0.05}
    project.run_workflow()

    (row,) = csv.DictReader(io.StringIO(project.read_table()))
    assert float(row["ap_all_points"]) > 0.3
    with h5py.File(project.directory / row["model"]) as file:
        weights = file["classes/0/filters/0"][()]
    assert weights.shape[2] == 32 + 8
    assert weights[..., 32:].std() > 0.1 * weights[..., :32].std()
    with pytest.raises(InputError, match=r"must be one of .*, got 'brightness'"):
        Detector.load(project.directory / row["model"])
