"""The part rescorer's rules, added to a finished run."""

import csv
import io
import math
import signal
from pathlib import Path

import numpy as np

from mixdet import Detector
from mixdet.data.records import load_index
from mixdet.evaluate.table import DetectionTable
from mixdet.experiments.stages.evaluation import load_detections

RULES = {
    *("propose", "parts", "structure_kernel", "part_weights", "kernel_svm", "windows", "rescore")
}


def test_rescore_survives_kills_and_matches_model_file(project):
    mixture_row = project.read_table().splitlines()[1]
    project.config["grid"][0] |= {"parts": [0, 3], "kernels": ["rbf"]}
    assert not any(job.endswith(("learn", "detect")) for job in project.list_pending_jobs())
    project.schedule_kill("run, while writing", *RULES)
    while (status := project.call_snakemake()[0]) == -signal.SIGKILL:
        project.remove_locks()
    assert status == 0
    assert {path.stem for path in project.probe_directory.glob("*.killed")} == RULES

    assert project.read_table().splitlines()[1] == mixture_row
    _, row = csv.DictReader(io.StringIO(project.read_table()))
    assert (row["parts"], row["kernel"], row["converged"]) == ("3", "rbf", "True")
    assert float(row["window_ap"]) > 0.7
    model = project.directory / Path(row["model"])
    detector = Detector.load(model)
    expected = DetectionTable.from_detections(
        (record.name, detector.detect(record.path, -math.inf))
        for record in load_index(project.results / "index.h5", ["test"])
    )
    np.testing.assert_equal(vars(load_detections(model.with_name("detections.h5"))), vars(expected))
