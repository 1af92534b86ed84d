import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from mixdet.cli import run
from mixdet.cli.main import main


@pytest.fixture
def toy_workflow(tmp_path, monkeypatch):
    """A one-rule workflow bundled in a fake package, and an empty working directory."""
    root = tmp_path / "the package" / "_bundle"
    (root / "profiles/default").mkdir(parents=True)
    (root / "profiles/default/config.yaml").write_text("cores: 1\nconfig: [word=shipped]\n")
    (root / "Snakefile").write_text('rule all:\n    output: touch(config["word"])\n')
    monkeypatch.setattr(run, "__file__", str(root.parent / "cli/run.py"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return root


@pytest.mark.usefixtures("toy_workflow")
def test_build_snakemake_command_prefers_shipped_profile():
    Path("profiles/default").mkdir(parents=True)
    Path("profiles/default/config.yaml").write_text("cores: 1\nconfig: [word=local]\n")
    subprocess.run(run.build_snakemake_command([]), check=True, capture_output=True)
    assert Path("shipped").exists()


def test_run_forwards_arguments_and_resolves_shipped_paths(toy_workflow, monkeypatch):
    commands = []
    monkeypatch.setattr("os.execv", lambda program, command: commands.append(command))
    Path("config").mkdir()
    Path("config/mine.yaml").touch()
    arguments = ["-c2", "a b", "-np", "--configfile", "config/mine.yaml", "--profile"]
    CliRunner().invoke(main, ["run", *arguments, "profiles/default"], catch_exceptions=False)
    assert commands == [
        run.build_snakemake_command([*arguments, str(toy_workflow / "profiles/default")])
    ]
    assert commands[0][0] == sys.executable


@pytest.mark.usefixtures("toy_workflow")
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("my.yaml figure6", "Put targets first: mixdet run figure6 --configfile my.yaml"),
        ("my.yaml results/ap.csv", "results/ap.csv would be read as a config file"),
        ("my.yaml other.yaml", "other.yaml: no such config file"),
    ],
)
def test_run_rejects_bad_configfile_argument(values, message, monkeypatch):
    monkeypatch.setattr("os.execv", lambda program, command: None)
    Path("results").mkdir()
    for name in ("my.yaml", "results/ap.csv"):
        Path(name).touch()
    result = CliRunner().invoke(main, ["run", "--configfile", *values.split(), "-c1"])
    assert result.exit_code == 1
    assert message in result.output
