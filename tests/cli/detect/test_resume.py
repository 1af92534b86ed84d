"""`mixdet detect --resume`, and the files of a run that is in progress or was killed."""

import gc
import json
import random
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from mixdet.cli.output import OutputFiles
from mixdet.cli.pipeline import detect_files
from mixdet.errors import InputError
from mixdet.evaluate.csv_file import read_csv

# Runs `mixdet detect` with the stub, which blocks in the call whose number is the first argument.
BLOCKING_PROGRAM = """
import itertools, runpy, sys, time
from mixdet.cli import main, pipeline
pipeline.Detector = stub = runpy.run_path(sys.argv.pop(1))["BrightPatchDetector"]
detect, calls, blocking_call = stub.detect, itertools.count(), int(sys.argv.pop(1))
def detect_or_block(*arguments, **options):
    if next(calls) == blocking_call:
        print("blocked", flush=True)
        time.sleep(600)
    return detect(*arguments, **options)
stub.detect = detect_or_block
main.main()
"""


@pytest.fixture
def mixed_inputs(write_video, create_frames):
    """Add an image sequence, a multi-page file, a video and an unreadable file to data/."""
    first, *others = create_frames(10)
    for i, frame in enumerate(create_frames(10)):
        frame.save(f"data/frame{i}.png")
    first.save("data/pages.tif", save_all=True, append_images=others)
    write_video("data/video.avi", 20)
    Path("data/broken.png").write_text("no image")


def read_files(directory):
    """Return the content of every file under `directory` but the record, which has a duration."""
    paths = (path for path in Path(directory).rglob("*") if path.suffix != ".finished")
    return {str(path): path.is_file() and path.read_bytes() for path in paths}


def interrupt_before_finishing(run_detect, monkeypatch, *arguments):
    """Run with `arguments` so that the journal is complete, but only the partial files exist."""

    replace_path = Path.replace

    def interrupt_rename(path, target):
        if path.suffix == ".partial":
            raise KeyboardInterrupt
        return replace_path(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_rename)
        assert "--resume continues" in run_detect(*arguments).stderr


def test_resume_after_three_kills(run_detect, mixed_inputs):
    options = "data --classes car --track --draw out/drawn -o out/out.csv --resume --cores 2"
    expected_stderr = run_detect(*options.split()).stderr
    expected = read_files("out")
    shutil.rmtree("out")
    rng, conftest = random.Random(0), Path(__file__).with_name("conftest.py")
    for _ in range(3):
        command = [sys.executable, "-c", BLOCKING_PROGRAM, conftest, str(rng.randint(8, 13))]
        command += ["detect", "model", *options.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline().strip() == b"blocked"
                assert "another run is writing" in run_detect(*options.split()).stderr
            finally:
                process.kill()
        assert not Path("out/out.csv").exists()
    assert expected["out/out.csv"].startswith(Path("out/out.csv.partial").read_bytes())
    assert Path("out/out.csv.partial").read_text().count("\n") > 2
    result = run_detect(*options.split())
    assert read_files("out") == expected
    assert (result.exit_code, "resumed" in result.stderr) == (1, True)
    assert result.stderr.splitlines()[-2:] == expected_stderr.splitlines()[-2:]


@pytest.mark.parametrize(
    "options",
    [
        "data --classes car --track --draw out/drawn -o out/out.csv",
        "data --classes car --track --stride 3 -o out/out.json",
        "data/007.png data/=1+1.png --coco-ids labels.json -o out/out.json",
    ],
)
def test_resume_journal_truncated_anywhere(
    run_detect, mixed_inputs, stub_detector, monkeypatch, options
):
    images = [{"id": i, "file_name": name} for i, name in enumerate(["=1+1.png", "007.png"])]
    labels = {"images": images, "categories": [{"id": 8, "name": "car"}]}
    Path("labels.json").write_text(json.dumps(labels))
    run_detect(*options.split())
    expected = read_files("out")
    interrupt_before_finishing(run_detect, monkeypatch, *options.split())
    journal_path = next(Path("out").glob(".*.journal"))
    content, calls, detect = journal_path.read_bytes(), [], stub_detector.detect
    monkeypatch.setattr(stub_detector, "detect", lambda *a, **k: calls.append(1) or detect(*a, **k))
    header_size, rng = content.index(b"\n") + 1, random.Random(0)
    for size in [header_size, len(content) - 1, *rng.sample(range(header_size, len(content)), 4)]:
        journal_path.write_bytes(content[:size] + b"\0\0\n" * (size % 2))
        for path in [*Path("out").glob("out.*"), *Path("out").glob("drawn/*.mp4")]:
            if path.suffix != ".mp4" or b"video.avi" in content[size:]:
                path.unlink()
        calls.clear()
        run_detect(*options.split(), "--resume")
        assert read_files("out") == expected
        assert len(calls) == content[content.rindex(b"\n", 0, size) :].count(b'"boxes"')


@pytest.mark.parametrize("is_finished", [False, True])
def test_resume_names_differences(run_detect, monkeypatch, is_finished):
    arguments = ["data", "-o", "out/out.csv", "--resume"]
    if is_finished:
        run_detect(*arguments)
    else:
        interrupt_before_finishing(run_detect, monkeypatch, *arguments)
    before = read_files("out")

    def assert_refused(message, *extra_arguments):
        result = run_detect(*arguments, *extra_arguments)
        assert (result.exit_code, message in result.stderr) == (1, True)
        assert read_files("out") == before

    assert_refused("--threshold was unset, now 0.3; --track was false", "--conf=0.3", "--track")
    assert_refused("--iou was unset, now 0.3", "--iou=0.3")
    assert_refused("input 4 was absent, now new.png", "new.png")
    Path("model").write_text("other weights")
    assert_refused("the model's SHA-256 was")
    Path("model").write_text("weights")
    assert run_detect(*arguments, "--cores=1").exit_code == 0
    before = read_files("out")
    Path("data/007.png").write_text("replaced")
    assert_refused("007.png has another size or modification time")


def test_resume_finished_run_does_nothing(run_detect, stub_detector, monkeypatch):
    arguments = ["data", "missing.png", "--threshold=-inf", "-o", "out.csv", "--resume"]
    run_detect(*arguments)
    modification_time = Path("out.csv").stat().st_mtime_ns
    monkeypatch.delattr(stub_detector, "detect")
    result = run_detect(*arguments)
    assert (result.exit_code, Path("out.csv").stat().st_mtime_ns) == (1, modification_time)
    assert "missing.png: no such file\n27 detections in 3 images" in result.stderr
    assert "already complete" in result.stderr

    Path("out.csv").write_bytes(Path("out.csv").read_bytes()[:-9])
    assert "modified after its run finished" in run_detect(*arguments).stderr
    Path(".out.csv.finished").unlink()
    assert "the record of its run, is missing" in run_detect(*arguments).stderr


def test_resume_needs_output(run_detect):
    assert "--resume needs an output file" in run_detect("data", "--resume").stderr


def test_interrupted_run_keeps_earlier_output(run_detect, monkeypatch):
    run_detect("data/007.png", "-o", "out.csv")
    earlier = Path("out.csv").read_bytes()
    interrupt_before_finishing(run_detect, monkeypatch, "data", "-o", "out.csv")
    assert Path("out.csv").read_bytes() == earlier
    with pytest.raises(InputError, match="is incomplete"):
        read_csv(Path("out.csv.partial"))
    assert run_detect("data/007.png", "-o", "out.csv").exit_code == 0
    assert not list(Path().glob("*.partial"))


def test_resume_recovers_from_accidental_restart(run_detect, stub_detector, monkeypatch):
    def interrupt_detection(*arguments, **options):
        raise KeyboardInterrupt

    interrupt_before_finishing(run_detect, monkeypatch, "data", "-o", "out/out.csv")
    monkeypatch.setattr(stub_detector, "detect", interrupt_detection)
    for _ in range(2):
        assert "add --resume" in run_detect("data", "-o", "out/out.csv").stderr
    assert "27 detections" in run_detect("data", "-o", "out/out.csv", "--resume").stderr
    assert {Path(name).name for name in read_files("out")} == {"out.csv", "out.csv.status"}


def test_hold_lock_is_per_output():
    with OutputFiles(Path("out.csv")).hold_lock():
        assert detect_files("model", "data", "out.json").image_count == 3


@pytest.mark.parametrize("output", ["out.csv", "out.json"])
def test_detect_files_memory_is_flat(write_video, output):
    def measure_peak_bytes(frame_count):
        write_video("clip.avi", frame_count)
        gc.collect()
        tracemalloc.start()
        try:
            detect_files("model", "clip.avi", output, cores=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(2)  # Imports.
    # One retained result takes over 1,000 bytes.
    assert measure_peak_bytes(200) - measure_peak_bytes(20) < 180 * 600
