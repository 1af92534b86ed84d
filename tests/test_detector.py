import io
import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image, ImageSequence
from scipy.special import logit
from threadpoolctl import threadpool_info, threadpool_limits

from mixdet import Detector, InputError
from mixdet.data.read import read_dataset
from mixdet.evaluate.ap import precision_recall
from mixdet.evaluate.summary import score_detector
from mixdet.evaluate.table import DetectionTable
from mixdet.features.backbone_channels import BackboneChannels
from mixdet.features.hog import compute_hog
from mixdet.features.settings import FeatureSettings
from mixdet.modeling.mixture import Mixture, Thresholds

BOX = [64, 40, 128, 88]
FORMAT_1 = Path(__file__).parent / "files/format1.h5"


@pytest.fixture(scope="module")
def image(noise):
    return noise(160, 200)


@pytest.fixture(scope="module")
def detector(image):
    """A detector whose filter scores mixture patch of the image 1."""
    patch = compute_hog(image)[4:10, 7:15]
    weights = patch - patch.mean(axis=(0, 1))
    weights /= np.vdot(weights, patch)
    mixture = Mixture(
        "=a/b",
        (weights,),
        np.zeros(1),
        True,
        min_score=0.1,
        threshold=0.7,
        training={"converged": True},
    )
    return Detector([mixture], FeatureSettings())


def test_detect_finds_patch(detector, image):
    detections = detector.detect(image)
    assert (detections.boxes.tolist(), detections.labels) == ([BOX], ["=a/b"])
    assert detections.scores == pytest.approx([1], abs=0.01)


def test_detect_finds_flipped_patch(detector, image):
    assert detector.detect(image[:, ::-1]).boxes.tolist() == [[72, 40, 136, 88]]


def test_detect_returns_image_pixels_at_any_scale(detector, image):
    downscaling = Detector(detector.mixtures, FeatureSettings(scale=0.5))
    doubled = image.repeat(2, axis=0).repeat(2, axis=1)
    assert downscaling.detect(doubled).boxes.tolist() == [[2 * corner for corner in BOX]]


def test_detect_threshold_truncates_ranked_list(detector, image):
    ranked = detector.detect(image, -math.inf)
    assert len(ranked) > 3
    assert ranked.scores.min() > 0.1
    thresholded = detector.detect(image, ranked.scores[2:4].mean())
    np.testing.assert_array_equal(thresholded.boxes, ranked.boxes[:3])


def test_detect_voting_adds_agreeing_filters(detector, image):
    (mixture,) = detector.mixtures
    four = replace(
        mixture, filters=mixture.filters * 4, biases=np.zeros(4), mirrored=False, voting=True
    )
    detections = Detector([replace(mixture, label="plain"), four], FeatureSettings()).detect(image)
    assert (detections.labels, detections.boxes.round().tolist()) == (["=a/b", "plain"], [BOX, BOX])
    assert detections.scores == pytest.approx([0.1 + 4 * 0.9 / 2, 1], abs=0.02)


def test_detect_voting_counts_votes_below_threshold(detector, image):
    voting = Detector([replace(detector.mixtures[0], voting=True)], FeatureSettings())
    ranked = voting.detect(image, -math.inf)
    thresholded = voting.detect(image, ranked.scores[2:4].mean())
    np.testing.assert_array_equal(thresholded.scores, ranked.scores[:3])


@pytest.mark.parametrize("size", [(1, 1), (30, 30), (3, 900)])
def test_detect_image_smaller_than_filters(detector, image, size):
    assert detector.detect(np.resize(image, (*size, 3)), -math.inf).boxes.shape == (0, 4)
    assert not detector.fits(*size[::-1])
    assert detector.fits(64, 48)


def test_detect_reads_path(detector, image, tmp_path):
    Image.fromarray(image).save(tmp_path / "a.png")
    assert detector.detect(str(tmp_path / "a.png")).boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    "array", [np.zeros((3, 90, 90), np.uint8), np.zeros((90, 90, 3)), np.zeros((0, 9, 3), np.uint8)]
)
def test_detect_rejects_invalid_array(detector, array):
    with pytest.raises(InputError, match="image must be a uint8"):
        detector.detect(array)


def test_detect_accepts_every_image_type(detector, image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "png")
    file.seek(0)
    opaque = np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])
    for source in (file, file.getvalue(), Image.fromarray(image), opaque):
        detections = detector.detect(source)
        assert detections.boxes.tolist() == [BOX]
        np.testing.assert_array_equal(detections.plot(), detector.detect(image).plot())


@pytest.fixture(scope="module")
def two_classes(detector):
    (mixture,) = detector.mixtures
    return Detector([replace(mixture, label="a"), replace(mixture, label="b")], detector.features)


def test_detect_classes_scans_subset(two_classes, image, monkeypatch):
    monkeypatch.setattr(two_classes, "inference", None)
    detections = two_classes.detect(image, classes=["b"])
    assert (detections.labels, detections.class_ids.tolist()) == (["b"], [1])
    assert two_classes.only(["b"]).inference is two_classes.only("b").inference
    assert (repr(two_classes), repr(two_classes.only("b"))) == (
        "<Detector of a, b>",
        "<Detector of b>",
    )


@pytest.mark.parametrize(("names", "class_id"), [([], 1), (["z", "a", "untrained", "b"], 3)])
def test_class_ids_index_the_training_data_names(two_classes, image, tmp_path, names, class_id):
    training = {"class_names": names} if names else {}
    detector = Detector(
        [replace(m, training=training) for m in two_classes.mixtures], two_classes.features
    )
    assert detector.class_names == (names or ["a", "b"])
    detector.only("b").save(tmp_path / "b.h5")
    for subset in (detector, detector.only("b"), Detector.load(tmp_path / "b.h5")):
        assert subset.detect(image, classes=["b"]).class_ids.tolist() == [class_id]


def test_detect_per_class_threshold(two_classes, image):
    assert two_classes.detect(image, {"a": 2}).labels == ["b"]
    detections = two_classes.detect(image, {"a": -math.inf})
    assert (len(detections["a"]), len(detections["b"])) == (
        len(two_classes.detect(image, -math.inf)) // 2,
        1,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["A"]}, "no class 'A'; it finds a, b"),
        ({"classes": []}, "empty"),
        ({"threshold": {"c": 1}}, "no class 'c'"),
        ({"threshold": {"a": math.nan}}, "must be a number"),
        ({"threshold": "0.5"}, "must be a number"),
    ],
)
def test_detect_rejects_invalid_options(two_classes, image, options, message):
    with pytest.raises(InputError, match=message):
        two_classes.detect(image, **options)


def test_detect_many_keeps_order_on_endless_stream(detector, image):
    results = detector.detect_many(itertools.cycle([image, image[:, ::-1]]), cores=2)
    assert [detections.boxes[0, 0] for detections in itertools.islice(results, 9)] == [
        64,
        72,
    ] * 4 + [64]


@pytest.mark.parametrize("source", ["array", "view", "pillow", "file", "buffer", "path"])
def test_detect_many_copies_reused_items(detector, image, tmp_path, source):
    frames = [Image.fromarray(np.roll(image, 8 * index, axis=1)) for index in range(4)]

    def generate_items():
        array, file, buffer, path = image.copy(), io.BytesIO(), bytearray(), tmp_path / "a.bmp"
        frames[0].save(tmp_path / "a.tif", save_all=True, append_images=frames[1:])
        with Image.open(tmp_path / "a.tif") as pages:
            for page in ImageSequence.Iterator(pages):
                page.save(path)
                array[:], buffer[:] = np.asarray(page), path.read_bytes()
                file.seek(0), file.write(buffer), file.seek(0)
                items = {"array": array, "view": array[:], "pillow": page, "file": file}
                yield (items | {"buffer": buffer, "path": path})[source]
        raise OSError("camera disconnected")

    results = detector.detect_many(generate_items(), cores=2)
    for index, frame in enumerate(frames):
        detections = next(results)
        assert detections.boxes[0, 0] == BOX[0] + 8 * index
        assert source == "path" or np.array_equal(detections.image, frame)
    with pytest.raises(OSError, match="camera disconnected"):
        next(results)


def test_detect_copies_array(detector, image):
    assert not np.shares_memory(detector.detect(image).image, image)


def test_detect_limits_blas_threads_during_call(detector, image, monkeypatch):
    def record_limits(*_):
        limits.append(
            {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}
        )
        return Thresholds(0, None, 0, 0)

    limits = []
    monkeypatch.setattr(Thresholds, "from_mixture", record_limits)
    with threadpool_limits(2):
        detector.detect(image)
        record_limits()
    assert (limits[0], limits[-1]) == ({1}, {2})


def test_thresholds_assignment_applies_to_detect_only_and_save(two_classes, image, tmp_path):
    detector = two_classes.only(["a", "b"])
    assert detector.detect(image, classes=["a"]).labels == ["a"]
    detector.thresholds["a"] = 2
    detector.save(tmp_path / "model.h5")
    assert Detector.load(tmp_path / "model.h5").thresholds == {"a": 2, "b": 0.7}
    assert detector.detect(image).labels == ["b"]
    assert len(detector.only("a").detect(image)) == len(detector.detect(image, classes=["a"])) == 0
    assert two_classes.only(["a", "b"]).detect(image).labels == ["a", "b"]
    detector.thresholds["typo"] = 0.5
    with pytest.raises(InputError, match="no class 'typo'"):
        detector.detect(image)


@pytest.mark.parametrize(("name", "key"), [("labels", 0), ("class_names", 0), ("min_sizes", "a")])
def test_read_only_attributes_reject_assignment(two_classes, name, key):
    value = getattr(two_classes, name)
    assert json.loads(json.dumps(value)) == value
    with pytest.raises(TypeError, match="read-only"):
        value[key] = 10
    with pytest.raises(AttributeError):
        setattr(two_classes, name, value)


@pytest.mark.parametrize("threshold", [50, -1, math.inf, {"left": 1.5}])
def test_detect_rejects_threshold_outside_confidence_range(image, threshold):
    detector = Detector.load(FORMAT_1.with_stem("format4-finish"))
    with pytest.raises(InputError, match=r"threshold must be a confidence from 0 to 1.*'left'"):
        detector.detect(image, threshold)
    with pytest.raises(InputError, match="threshold must be a confidence"):
        detector.detect_many([], threshold)


def test_score_detector_uses_full_ranked_list(two_classes, image, make_record, tmp_path):
    Image.fromarray(image).save(tmp_path / "a.png")
    record = make_record("a", [BOX, BOX], labels=["a", "unlearnt"], path=tmp_path / "a.png")
    strict = Detector([replace(m, threshold=2) for m in two_classes.mixtures], two_classes.features)
    summary = score_detector(strict, [record])
    assert summary.ap_coco == {"a": 1, "unlearnt": 0}
    assert (summary.split, summary.thresholds, summary.recall["a"]) == ("test", {"a": 2}, 0)


def test_detect_is_thread_safe(detector, noise):
    images = [noise(150 + 9 * seed, 200, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(
            pool.map(lambda pixels: detector.detect(pixels, -math.inf).scores, images)
        )
    np.testing.assert_equal(
        concurrent, [detector.detect(pixels, -math.inf).scores for pixels in images]
    )


def test_save_round_trips_as_plain_hdf5(detector, tmp_path):
    mixture = replace(detector.mixtures[0], voting=True)
    Detector([mixture], FeatureSettings(6, 1.5, 2)).save(tmp_path / "model.h5")
    loaded = Detector.load(tmp_path / "model.h5")
    np.testing.assert_equal(vars(loaded.mixtures[0]), vars(mixture))
    assert loaded.features == FeatureSettings(6, 1.5, 2)
    with h5py.File(tmp_path / "model.h5") as file:
        assert file["classes/0/filters/0"].shape == (6, 8, 32)


def test_load_format_1():
    loaded = Detector.load(FORMAT_1)
    filters = (np.arange(2 * 3 * 32, dtype=np.float32).reshape(2, 3, 32),)
    expected = Mixture("café", filters, np.array([-1.5]), True, -1.25, -0.5, {"converged": True})
    np.testing.assert_equal(vars(loaded.mixtures[0]), vars(expected))
    assert loaded.features == FeatureSettings(8, 2, 4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "damaged or incomplete"),
        (lambda data: data[:3000] + bytes([data[3000] ^ 1]) + data[3001:], "damaged or incomplete"),
        (lambda data: data.replace(b"format 1", b"format 9", 1), "has model format 9.*upgrade"),
        (lambda data: b"", "not a mixdet model"),
        (lambda data: b"\x80\x04cos\nsystem\n", "not a mixdet model"),
    ],
)
def test_load_rejects_damaged_or_newer_file(tmp_path, damage, message):
    (tmp_path / "model.h5").write_bytes(damage(FORMAT_1.read_bytes()))
    with pytest.raises(InputError, match=f"model.h5: {message}"):
        Detector.load(tmp_path / "model.h5")


def test_load_format_2_two_scales(image, tmp_path):
    old = Detector.load(FORMAT_1.with_stem("format2-fine"))
    old.save(tmp_path / "new.h5")
    for detector in (old, Detector.load(tmp_path / "new.h5")):
        # Its filter scores mixture window of the image's second octave 1.
        assert detector.detect(image).scores == pytest.approx([1], abs=1e-3)


def test_load_format_3_colour(image, tmp_path):
    old = Detector.load(FORMAT_1.with_stem("format3-colour"))
    assert (
        old.features
        == FeatureSettings.from_config(levels_per_octave=2, colour=True).with_fine_hog()
    )
    old.save(tmp_path / "new.h5")
    for detector in (old, Detector.load(tmp_path / "new.h5")):
        # The figures are those of the version that wrote it.
        detections, mirrored = (
            detector.detect(pixels, -math.inf)[:2] for pixels in (image, image[:, ::-1])
        )
        assert detections.boxes.tolist() == [[64, 48, 128, 96], [16, 48, 48, 72]]
        assert detections.scores == pytest.approx([1, 0.2245], abs=1e-3)
        assert mirrored.scores == pytest.approx([0.3233, 0.2850], abs=1e-3)


def test_load_format_4_refinement(tiny_backbone, tmp_path):
    """It was trained on synthetic arrows, with the tiny backbone and narrow perceptrons."""
    old = Detector.load(FORMAT_1.with_stem("format4-finish"))
    backbone, (left, right) = old.features.channels.find_extractor(BackboneChannels), old.mixtures
    assert [group.name for group in old.features.channels.extractors] == ["hog", "colour", "learnt"]
    assert (backbone.sha256[:8], backbone.layers.tolist()) == ("98713cf2", [9, 12])
    assert left.refinement.refiner is right.refinement.refiner
    # Another version of safetensors may write the same weights as other bytes.
    features = old.features.with_extractor(replace(backbone, sha256=tiny_backbone.sha256))
    Detector(old.mixtures, features).save(tmp_path / "new.h5")

    image = np.full((128, 256, 3), 90, np.uint8)
    arrow = np.array([[0, 3], [5, 3], [5, 0], [10, 5], [5, 10], [5, 7], [0, 7]])
    cv2.fillPoly(image, [8 * arrow + [20, 30], [-6, 6] * arrow + [220, 20]], (240, 220, 200))
    for detector in (Detector(old.mixtures, features), Detector.load(tmp_path / "new.h5")):
        detections = detector.detect(image)
        assert detections.labels == ["left", "right"]
        # Processors round the backbone's 8-bit products differently.
        expected = [[160.7, 20.2, 220.7, 79.9], [20.7, 30.7, 99.8, 109.8]]
        np.testing.assert_allclose(detections.boxes, expected, atol=0.5)
        assert logit(detections.scores) == pytest.approx([9.41, 6.03], abs=0.3)


def test_load_format_5_box_head(tiny_backbone):
    """It was trained on synthetic arrows, with the tiny backbone and 72 tokens."""
    stored = Detector.load(FORMAT_1.with_stem("format5-box-head"))
    image = np.full((128, 256, 3), 90, np.uint8)
    arrow = np.array([[0, 3], [5, 3], [5, 0], [10, 5], [5, 10], [5, 7], [0, 7]])
    cv2.fillPoly(image, [8 * arrow + [20, 30], [-7, 7] * arrow + [220, 20]], (240, 220, 200))
    detector = Detector(stored.mixtures, replace(stored.features, weights=tiny_backbone))
    detections = detector.detect(image)
    assert sorted(detections.labels) == ["left", "right"]
    boxes = np.vstack([detections["left"].boxes, detections["right"].boxes])
    expected = [[148.7, 20.3, 221.7, 90.7], [20.1, 30.2, 100.5, 112.4]]
    # Processors round the backbone's 8-bit products differently, so NMS may keep another proposal.
    np.testing.assert_allclose(boxes, expected, atol=1.5)
    assert logit(detections.scores) == pytest.approx([7.25, 7.22], abs=0.5)


def test_load_format_1_part_rescorer(image):
    detector = Detector.load(FORMAT_1.with_stem("format1-parts"))
    with_parts, without_parts = (
        detector.detect(image, -math.inf, parts=parts) for parts in (True, False)
    )
    # Its blank weights and bias of 1 lie 2 above its neutral score, and its gain is a half.
    assert with_parts.scores[0] == pytest.approx(without_parts.scores[0] + 1)
    assert with_parts.parts[0].shape == (1, 4)


def test_load_names_missing_model():
    with pytest.raises(InputError, match=r"nowhere\.h5: no such model"):
        Detector.load("nowhere.h5")


@pytest.mark.parametrize(
    ("name", "min_ap"),
    [("voc2007", 0.7), ("voc2007-fast", 0.3), ("voc2007-hog", 0.3), ("voc2007-paper", 0.3)],
)
def test_detect_shipped_model_on_photographs(request, shared, name, min_ap):
    detector = Detector.load(name)
    if detector.inference.backbone:
        request.getfixturevalue("real_backbone")
    assert len(detector.labels) == 20
    test = [p for p in read_dataset(shared / "data/voc-mini").pictures if p.split == "test"][:60]
    detections = ((r.name, detector.detect(r.path, -math.inf)) for r in test)
    table = DetectionTable.from_detections(detections)
    assert precision_recall(test, table, "bus").ap_all_points > min_ap
    assert precision_recall(test, table, "bicycle").ap_all_points > min_ap


# Without box refinement, a box moves by whole cells and components.
@pytest.mark.parametrize(
    ("name", "tolerance"), [("voc2007", 15), ("voc2007-hog", 15), ("voc2007-paper", 60)]
)
def test_detect_enlarged_photograph_gives_same_objects(request, shared, name, tolerance):
    detector = Detector.load(name).only(["bus", "bicycle"])
    if name == "voc2007":
        request.getfixturevalue("real_backbone")
    records = read_dataset(shared / "data/voc-mini").pictures
    record = next(r for r in records if r.name == "003635")
    with Image.open(record.path) as photograph:
        enlarged = photograph.resize((8 * record.width, 8 * record.height))
    expected, actual = detector.detect(record.path), detector.detect(enlarged)
    assert actual.labels == expected.labels == ["bus"]
    np.testing.assert_allclose(actual.boxes / 8, expected.boxes, atol=tolerance)


def test_detector_requires_one_bias_per_filter(detector):
    with pytest.raises(ValueError, match="zip"):
        Detector([replace(detector.mixtures[0], biases=np.zeros(2))], detector.features)
