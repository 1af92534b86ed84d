"""One finished run of a minimal workflow with every stage, and copies of it for tests to modify."""

import copy
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from filelock import FileLock

import mixdet
from mixdet.cli.run import get_workflow_root
from mixdet.data.synthetic import write_scenes

SCENES = {"seed": 0, "train": 24, "val": 6, "test": 10}
CONFIG = {
    "name": "minimal",
    "data": {"synthetic": SCENES},
    "classes": ["bird"],
    "features": {"levels_per_octave": 4},
    "exemplars": {"mining_images": 8, "calibration_images": 4},
    "c": {"mmi": 0.05},
    "learning": {"fixed_rounds": 1, "rounds": 1},
    "grid": [{"measures": ["mmi"], "components": [2], "variants": ["latent"]}],
}


class Project:
    """A working directory, with the config and interpreter with which Snakemake starts there."""

    def __init__(self, directory: Path, data: Path | None = None):
        self.directory = directory
        self.results = directory / "results/minimal"
        self.probe_directory = directory / "probe"
        self.probe_directory.mkdir(parents=True, exist_ok=True)
        self.config = copy.deepcopy(CONFIG) | ({"data": {"path": str(data)}} if data else {})
        self.python = [sys.executable]
        self.checkout = get_workflow_root()
        self.package = Path(mixdet.__file__).parent
        self.environment = {"PROBE_DIRECTORY": str(self.probe_directory), "no_proxy": "127.0.0.1"}

    def call_snakemake(self, *arguments: str, target: str = "tabulate") -> tuple[int, str]:
        """Return the exit status, and stdout with stderr."""
        (self.directory / "minimal.json").write_text(json.dumps(self.config))
        paths = os.pathsep.join(map(str, [Path(__file__).parent / "probe", self.package.parent]))
        process = subprocess.run(
            [
                *(*self.python, "-m", "snakemake", *target.split(), "--configfile", "minimal.json"),
                *("--snakefile", self.checkout / "Snakefile", "--cores", "1", *arguments),
            ],
            cwd=self.directory,
            env=os.environ | self.environment | {"PYTHONPATH": paths},
            start_new_session=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return process.returncode, process.stdout

    def run_workflow(self, *arguments: str, target: str = "tabulate") -> str:
        status, output = self.call_snakemake(*arguments, target=target)
        assert status == 0, output
        return output

    def expect_failure(self, *arguments: str, target: str = "tabulate") -> str:
        status, output = self.call_snakemake(*arguments, target=target)
        assert status == 1, output
        return output

    def run_jobs(self, *arguments: str, target: str = "tabulate") -> set[str]:
        """Run the workflow, and return the jobs that it started, by the names of their logs."""
        output = self.run_workflow(*arguments, target=target)
        return set(re.findall(r"log: results/minimal/logs/(\S+)\.log", output))

    def list_pending_jobs(self, target: str = "tabulate") -> set[str]:
        return self.run_jobs("--dry-run", target=target)

    def remove_locks(self) -> None:
        """Do what `--unlock` does, without Snakemake's start-up time."""
        shutil.rmtree(self.directory / ".snakemake/locks")

    def schedule_kill(self, mode: str, *rules: str) -> None:
        """Have the probe kill the next job of each of `rules`."""
        self.environment |= {"PROBE_MODE": mode, "PROBE_KILL": " ".join(rules)}

    def copy_workflow(self, checkout: Path) -> None:
        """Use a new copy of the workflow's files."""
        for name in ("workflow", "profiles", "envs"):
            shutil.copytree(self.checkout / name, checkout / name, copy_function=shutil.copy)
        shutil.copy(self.checkout / "Snakefile", checkout)
        self.checkout = checkout

    def read_table(self) -> str:
        return (self.results / "ap.csv").read_text()

    def find_temp_files(self) -> list[Path]:
        return list(self.directory.rglob(".partial-*"))


@pytest.fixture(scope="session")
def finished(tmp_path_factory, worker_id) -> Project:
    """An uninterrupted run on two cores, made once for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    shared = (base if worker_id == "master" else base.parent) / "workflow"
    project = Project(shared / "finished", shared / "data")
    with FileLock(shared / "lock"):
        if not (project.results / "ap.csv").exists():
            write_scenes(shared / "data", **SCENES)
            project.run_workflow("--cores", "2")
    return project


@pytest.fixture
def fresh(tmp_path) -> Project:
    """A project in which nothing has run. It generates the same scenes as `finished`."""
    return Project(tmp_path / "a project")


@pytest.fixture
def project(finished, tmp_path) -> Project:
    """A copy of the finished run."""
    shutil.copytree(finished.directory, tmp_path / "a project")
    return Project(tmp_path / "a project", Path(finished.config["data"]["path"]))


@pytest.fixture
def data(project, tmp_path) -> Path:
    """Give `project` a copy of the dataset, in which every file has a new mtime."""
    directory = tmp_path / "moved data"
    shutil.copytree(project.config["data"]["path"], directory, copy_function=shutil.copy)
    project.config["data"]["path"] = str(directory)
    return directory


@pytest.fixture
def edit_code(project, tmp_path):
    """Copy mixdet to another path, and return a function that appends code to a module of it."""
    package = tmp_path / "new install/src/mixdet"
    shutil.copytree(project.package, package, copy_function=shutil.copy)
    project.package = package
    project.copy_workflow(tmp_path / "new install")

    def edit_module(module, addition="EDITED = True"):
        path = package / module
        path.write_text(f"{path.read_text(encoding='utf-8')}\n{addition}\n", encoding="utf-8")

    return edit_module


@pytest.fixture
def archives(finished, tmp_path):
    """The dataset as an archive served on loopback: {url: checksum}."""
    archive = tmp_path / "served/scenes.tar"
    archive.parent.mkdir()
    with tarfile.open(archive, "w") as tar:
        tar.add(finished.config["data"]["path"], arcname=".")
    handler = partial(SimpleHTTPRequestHandler, directory=archive.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/scenes.tar"
        yield {url: hashlib.sha256(archive.read_bytes()).hexdigest()}
        server.shutdown()
