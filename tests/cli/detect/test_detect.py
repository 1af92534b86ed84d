"""`mixdet detect`, with a stub detector whose results are known."""

import csv
import errno
import io
import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from mixdet.backbone.weights import DINOV2_SMALL
from mixdet.cli import pipeline
from mixdet.detections import Detections
from mixdet.errors import InputError
from mixdet.evaluate.csv_file import read_csv
from mixdet.io.frames import read_frames
from mixdet.io.video import read_video


def parse_image_names(text):
    return list(dict.fromkeys(row["image"] for row in csv.DictReader(io.StringIO(text))))


def test_detect_stdout_lists_each_path_once(run_detect):
    result = run_detect("./data/é b.png", "data")
    assert parse_image_names(result.stdout) == ["./data/é b.png", "data/007.png", "data/=1+1.png"]
    assert re.fullmatch(
        r"27 detections in 3 images \(0 with none\); [\d.]+ ms per image.\n", result.stderr
    )


def test_detect_keeps_order(run_detect):
    names = [f"{i}.png" for i in range(70)]
    for name in names:
        Path(name).write_bytes(Path("data/007.png").read_bytes())
    assert parse_image_names(run_detect(*names, "--cores", "2").stdout) == names


def test_detect_unreadable_images(run_detect):
    Path("data/0.png").write_bytes(Path("data/007.png").read_bytes()[:80])
    result = run_detect("missing.jpg", "data", "-o", "out.csv")
    assert result.exit_code == 1
    assert "data/0.png" in result.stderr
    assert "missing.jpg" in result.stderr
    assert len(parse_image_names(Path("out.csv").read_text())) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jpg"], "no image could be read"),
        (["empty"], "empty: no images"),
        (["data", "--threshold", "nan"], "nan"),
        (["data", "--track", "--coco-ids", "model"], "cannot hold track ids"),
        (["data", "--include-empty", "-o", "out.json"], "only to CSV"),
        (["data", "-o", "data/007.png"], "must end in .csv or .json"),
        (["data", "--draw", "out.csv/drawn"], "cannot be written (Not a directory)"),
    ],
)
def test_detect_failure_keeps_earlier_output(run_detect, arguments, message):
    Path("empty").mkdir()
    run_detect("data/007.png", "-o", "out.csv")
    earlier, paths = Path("out.csv").read_text(), set(Path().iterdir())
    result = run_detect("-o", "out.csv", *arguments)
    assert result.exit_code != 0
    assert message in result.stderr
    assert Path("out.csv").read_text() == earlier
    assert set(Path().iterdir()) == paths


def test_detect_full_disk(run_detect, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_fsync)
    result = run_detect("data", "-o", "out.csv")
    assert (result.exit_code, result.stderr) == (
        1,
        "Error: .out.csv.journal: No space left on device\n",
    )


def test_detect_draw_into_input_directory(run_detect):
    before = {path: path.read_bytes() for path in Path("data").iterdir()}
    for _ in range(2):
        assert len(parse_image_names(run_detect("data", "--draw", "data").stdout)) == 3
    assert {path: path.read_bytes() for path in before} == before
    drawings = {path.name for path in Path("data").iterdir() if path not in before}
    assert drawings == {"007.boxes.jpg", "=1+1.boxes.jpg", "é b.boxes.jpg"}


def test_detect_classes_option(run_detect):
    rows = parse_rows(run_detect("data/007.png", "--classes", "car, traffic light"))
    assert [row["label"] for row in rows] == ["car", "traffic light"]


def test_detect_image_too_small(run_detect):
    Image.new("RGB", (9, 9), "white").save("icon.png")
    result = run_detect("data", "icon.png", "--threshold", "1")
    assert result.exit_code == 0
    assert [line.split(" is too small")[0] for line in result.stderr.splitlines()[:-1]] == [
        "icon.png: 9x9 pixels"
    ]


def test_detect_unsupported_formats(run_detect):
    Path("data/a.CR2").touch()
    result = run_detect("data")
    assert (result.exit_code, len(parse_image_names(result.stdout))) == (0, 3)
    assert "Skipped data/a.CR2" in result.stderr


def test_detect_coco_ids(run_detect):
    images = [{"id": 30 + i, "file_name": name} for i, name in enumerate(["=1+1.png", "007.png"])]
    labels = {"images": images, "categories": [{"id": 8, "name": "car"}], "annotations": []}
    Path("labels.json").write_text(json.dumps(labels))
    options = ["--coco-ids", "labels.json", "-o", "out.json"]
    assert "é b.png: not in the dataset" in run_detect("data", *options).stderr
    for _ in range(2):
        assert run_detect("data/007.png", "data/=1+1.png", *options).exit_code == 0
    loaded = COCO("labels.json").loadRes("out.json").anns.values()
    results = [(row["image_id"], row["category_id"], row["bbox"]) for row in loaded]
    assert results == [(31, 8, [0, 10, 30, 40]), (30, 8, [20, 10, 30, 40])]


def parse_rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_detect_video_with_stride(run_detect, write_video):
    write_video("data/clip.avi", 10)
    for _ in range(2):
        options = "--classes car --stride 3 --draw data --cores 2"
        rows = parse_rows(run_detect("data", *options.split()))
        positions = [(row["frame"], row["xmin"]) for row in rows if "clip" in row["image"]]
        assert positions == [(str(i), f"{2.0 * i}") for i in (0, 3, 6, 9)]
    drawn = Path("data/clip.boxes.mp4")
    assert [frame.start_time for frame in read_video(drawn)] == [0, 0.25, 0.5, 0.75]
    *_, last = read_frames(drawn)
    assert last[32, 26].argmax() == 0
    assert last[32, 18, 2] > 100  # The outline is not red.


def test_detect_truncated_video(run_detect, write_video):
    write_video("clip.avi", 30)
    content = Path("clip.avi").read_bytes()
    Path("clip.avi").write_bytes(content[: content.index(b"movi") + 4000])
    Path("text.mp4").write_text("no video")
    result = run_detect("clip.avi", "text.mp4", "--classes", "car")
    assert result.exit_code == 1
    assert f"clip.avi: truncated or damaged video: only {len(parse_rows(result))} " in result.stderr
    assert "text.mp4: not a readable video" in result.stderr


@pytest.mark.parametrize("failing_frame", [0, 3, None])
def test_detect_failed_video_drawing_keeps_detections(
    run_detect, write_video, stub_detector, monkeypatch, failing_frame
):
    """With None, the failure comes when the finished video is flushed to disk."""
    write_video("clip.avi", 6)
    frame_indices, pad_image, replace_path = iter(range(6)), np.pad, Path.replace

    def pad_or_fail(image, *arguments):
        if next(frame_indices) == failing_frame:
            raise av.error.ExternalError(1, "encoder failed")
        return pad_image(image, *arguments)

    def replace_or_fail(path, target):
        if target.suffix == ".mp4":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace_path(path, target)

    monkeypatch.setattr(np, "pad", pad_or_fail)
    monkeypatch.setattr(Path, "replace", replace_or_fail)
    result = run_detect("clip.avi", "--draw", "drawn", "-o", "out.csv")
    assert result.exit_code == 1
    assert result.stderr.count("clip.boxes.mp4: the drawing could not be written") == 1
    assert len(Path("out.csv").read_text().splitlines()) == 1 + 6 * len(stub_detector.labels)
    assert not list(Path("drawn").iterdir())


def test_detect_failed_image_drawing_keeps_detections(run_detect):
    Image.new("L", (66_000, 1), "white").save("data/wider than JPEG.png")
    result = run_detect("data", "--draw", "drawn", "--classes", "car")
    assert (result.exit_code, len(parse_rows(result))) == (1, 4)
    assert "wider than JPEG.boxes.jpg: the drawing could not be written" in result.stderr
    assert len(list(Path("drawn").iterdir())) == 3


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_detect_signal_leaves_no_temporary_files(
    run_detect, write_video, monkeypatch, signal_number
):
    def write_and_interrupt(file, results, **options):
        for _ in results:
            if list(Path().glob("drawn/.*/*")):  # The encoder has created its temporary file.
                os.kill(os.getpid(), signal_number)

    write_video("clip.avi", 100)
    monkeypatch.setattr(pipeline, "write_csv", write_and_interrupt)
    paths_before = set(Path().rglob("*"))
    result = run_detect("clip.avi", "--draw", "drawn", "-o", "out.csv")
    assert result.exit_code == 128 + signal_number
    new_names = {str(path) for path in set(Path().rglob("*")) - paths_before}
    assert new_names == {"drawn", "out.csv.partial", "out.csv.status.partial", ".out.csv.journal"}


def test_detect_missing_weights_fails_once(run_detect, stub_detector, monkeypatch):
    monkeypatch.setattr(stub_detector, "inference", SimpleNamespace(backbone=(DINOV2_SMALL, [12])))
    monkeypatch.setenv("MIXDET_WEIGHTS", "missing.safetensors")
    result = run_detect("data", "-o", "out.csv")
    assert (result.exit_code, result.stderr.count("missing.safetensors")) == (1, 1)
    assert ".png" not in result.stderr
    assert not Path("out.csv").exists()


def test_detect_detector_error_is_not_attributed_to_an_image(
    run_detect, stub_detector, monkeypatch
):
    def fail_detection(*arguments, **options):
        raise InputError("the model failed")

    monkeypatch.setattr(stub_detector, "detect", fail_detection)
    result = run_detect("data")
    assert (result.exit_code, result.stderr) == (1, "Error: the model failed\n")


def test_detect_status_tells_empty_from_failed(run_detect):
    Image.new("RGB", (80, 60)).save("black.png")
    result = run_detect("black.png", "=missing.png", "data/007.png", "-o", "out.csv")
    assert "9 detections in 2 images (1 with none)" in result.stderr
    assert parse_image_names(Path("out.csv").read_text()) == ["data/007.png"]
    assert Path("out.csv.status").read_text().splitlines() == [
        "image,frame,status,detection_count,error",
        '"black.png",0,"ok",0,',
        """"'=missing.png",,"failed",,"'=missing.png: no such file\"""",
        '"data/007.png",0,"ok",9,',
    ]


def test_detect_keeps_foreign_status_file(run_detect):
    Path("out.csv.status").write_text("notes")
    assert "out.csv.status: exists" in run_detect("data", "-o", "out.csv").stderr
    assert Path("out.csv.status").read_text() == "notes"


def test_detect_include_empty(run_detect):
    Image.new("RGB", (80, 60)).save("black.png")
    for sources, row_count in [(["black.png", "data/007.png"], 9), (["black.png"], 0)]:
        assert run_detect(*sources, "--include-empty", "-o", "out.csv").exit_code == 0
        assert Path("out.csv").read_text().splitlines()[1] == '"black.png",,,,,,'
        assert len(read_csv(Path("out.csv")).scores) == row_count


def test_detect_passes_nms_options(run_detect, stub_detector, monkeypatch):
    calls, no_detections = [], Detections(np.zeros((0, 4)), np.zeros(0), [])
    monkeypatch.setattr(
        stub_detector, "detect", lambda *_, **options: calls.append(options) or no_detections
    )
    arguments = "--conf car=0.2 --iou 0.3 --agnostic-nms --max-detections 2"
    run_detect("data/007.png", *arguments.split())
    expected = {"threshold": {"car": 0.2}, "iou": 0.3, "agnostic_nms": True, "max_detections": 2}
    assert calls[0].items() >= expected.items()


def test_detect_track_counts_videos_and_sequences(run_detect, write_video, create_frames):
    write_video("clip.avi", 12)
    Path("frames").mkdir()
    for i, frame in enumerate(create_frames(12)):
        frame.save(f"frames/{i}.png")
    arguments = ["clip.avi", "frames", "--track", "--classes", "car"]
    result = run_detect(*arguments)
    rows = parse_rows(result)
    assert [row["image"] for row in rows[12:]] == [f"frames/{i}.png" for i in range(12)]
    ids = [row["track_id"] for row in rows]
    assert ids[:12] == ids[12:]
    assert (ids[0], set(ids[4:12])) == ("", {"1"})
    assert result.stderr.endswith("Tracked objects: car 2\n")

    run_detect(*arguments, "-o", "out.json")
    annotations = json.loads(Path("out.json").read_text())["annotations"]
    assert [str(annotation["track_id"] or "") for annotation in annotations] == ids


def test_detect_files_matches_command(run_detect):
    run_detect("data", "missing.png", "--classes", "car", "-o", "expected.csv")
    summary = pipeline.detect_files(
        "model", [Path("data"), "missing.png"], "out.csv", classes="car"
    )
    assert Path("out.csv").read_bytes() == Path("expected.csv").read_bytes()
    assert (summary.image_count, summary.errors) == (3, ["missing.png: no such file"])
