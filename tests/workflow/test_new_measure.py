"""A measure is one new file and one line, as docs/developing.md shows."""

import re
from pathlib import Path

import numpy as np

from mixdet.utils import hdf5

DOCS = (Path(__file__).parents[2] / "docs/developing.md").read_text(encoding="utf-8")


def test_new_measure_reaches_table_and_claims_without_reruns(project, edit_code):
    section = DOCS.partition("## Adding a measure")[2]
    function, line, *_ = re.findall(r"(?s)```python\n(.*?)```", section)
    (project.package / "training/clustering/dot.py").write_text(function)
    table = project.package / "training/clustering/measures.py"
    table.write_text(table.read_text().replace("MEASURES = {\n", f"MEASURES = {{\n{line}"))

    project.config["grid"][0]["measures"] += ["dot", "ar"]
    affinity = project.results / "trainval/bird/dot/affinity.h5"
    jobs = project.run_jobs(target=str(affinity.relative_to(project.directory)))
    assert jobs == {"trainval/bird/dot/affinity"}
    (batch,) = project.results.rglob("responses.h5")
    responses = hdf5.load_artifact(batch, "responses")["responses"]
    matrix = hdf5.load_artifact(affinity, "affinity")["affinities"]
    np.testing.assert_allclose(matrix, responses.T @ responses, rtol=1e-4, atol=1e-9)

    # Each requests only the grid points that it shows.
    for figure in ("table1", "claims"):
        jobs = project.list_pending_jobs(figure)
        assert "trainval/bird/dot/2/latent/c0.004-overlap0.7/learn" in jobs
        assert not any("mmi" in job for job in jobs)
