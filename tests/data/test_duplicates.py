"""Near-duplicates in synthetic video frames: a disc on a textured background, with panning."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from mixdet.data import duplicates
from mixdet.data.read import read_dataset
from mixdet.data.synthetic import write_scenes


@pytest.fixture
def write_frame(builder):
    def write_image_and_label(
        name, background_seed, *, pan=0, disc=(30, 20), change=lambda image: image, labelled=True
    ):
        noise = np.random.default_rng(background_seed).integers(0, 180, (10, 30), np.uint8)
        image = Image.fromarray(noise).resize((300, 80), Image.Resampling.BICUBIC)
        x, y = disc
        ImageDraw.Draw(image).ellipse((x, y, x + 20, y + 20), 255)
        frame = change(image.crop((pan, 0, pan + 100, 80)))
        frame.save(builder.create_path(f"{name}.jpg"), quality=50 + pan)
        left = 80 - x if change is ImageOps.mirror else x - pan
        box = np.array([left, y, left + 20, y + 20]) * frame.width / 100
        builder.write_text(
            f"{name}.xml", builder.format_voc([("disc", *box)] * labelled, frame.size)
        )

    return write_image_and_label


def test_assign_splits_video_frames(builder, write_frame):
    for clip in range(8):
        for frame in range(5):
            write_frame(f"{frame}-{clip}", clip, pan=3 * frame)
    splits_by_group = defaultdict(set)
    for name, split in builder.read_splits().items():
        splits_by_group[name[-1]].add(split)
    assert sorted(map(tuple, splits_by_group.values())) == [("train",)] * 6 + [("val",)] * 2
    assert builder.read_splits(need_images=False) == builder.read_splits()


COPY_OPTIONS = [
    {"pan": 2},
    {"labelled": False},
    {"change": ImageOps.mirror},
    {"change": lambda image: image.resize((200, 160))},
    {"change": lambda image: image.point(lambda grey: 0.7 * grey)},
]


@pytest.mark.parametrize("copy", COPY_OPTIONS)
@pytest.mark.parametrize("evaluation_split", ["val", "test"])
def test_assign_splits_duplicate_across_splits(builder, write_frame, copy, evaluation_split):
    for background_seed in range(3):
        write_frame(f"train/{background_seed}", background_seed)
    write_frame(f"{evaluation_split}/fresh", 9)
    write_frame(f"{evaluation_split}/copy", 0, **copy)
    splits = builder.read_splits()
    assert splits["fresh"] == evaluation_split
    assert (splits.get("0"), splits["copy"]) == {"val": ("train",) * 2, "test": (None, "test")}[
        evaluation_split
    ]


def test_assign_splits_fixed_camera(builder, write_frame):
    positions = [(x, y) for x in (5, 30, 55, 78) for y in (5, 30, 55)]
    expected = {str(i): ("train", "train", "val", "test")[i % 4] for i in range(len(positions))}
    for (name, split), disc in zip(expected.items(), positions, strict=True):
        write_frame(f"{split}/{name}", 0, disc=disc)
    assert builder.read_splits() == expected
    assert builder.read_dataset().issues == []


def test_assign_splits_single_scene(builder, write_frame):
    for frame in range(20):
        write_frame(f"{('train', 'val', 'train', 'test')[frame % 4]}/{frame}", 0, pan=frame)
    counts = Counter(builder.read_splits().values())
    assert (counts["test"], counts.total()) == (5, 20)
    assert 3 <= counts["val"] <= 7
    assert any("val resembles train" in issue.message for issue in builder.read_dataset().issues)


def test_near_duplicates_synthetic_scenes(tmp_path):
    write_scenes(tmp_path, seed=0, train=20, val=10, test=10)
    records = read_dataset(tmp_path).pictures
    assert [p.split for p in records] == [p.name[:-4] for p in records]
    assert duplicates.near_duplicates(records) == []


def test_near_duplicates_linear_comparison_count(make_record, monkeypatch):
    rng = np.random.default_rng(0)
    originals = rng.integers(0, 250, (400, 32, 32), np.uint8)
    thumbnails = [*originals, *(originals + rng.integers(0, 3, originals.shape, np.uint8))]
    records = [replace(make_record(f"{i:03}"), thumbnail=t) for i, t in enumerate(thumbnails)]
    compared, compare = [], duplicates._compare_records
    monkeypatch.setattr(
        duplicates, "_compare_records", lambda *a: compared.append(a) or compare(*a)
    )
    pairs = duplicates.near_duplicates(records)
    assert sorted((int(p.first), int(p.second)) for p in pairs) == [
        (i, i + 400) for i in range(400)
    ]
    assert len(compared) < 5 * len(records)
