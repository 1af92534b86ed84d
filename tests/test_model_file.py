"""The stored keys of the model file, and its validation. All invalid files are built here."""

import hashlib
import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from mixdet.errors import InputError
from mixdet.features.backbone_channels import BackboneChannels
from mixdet.features.settings import FeatureSettings
from mixdet.model_file import read_model, write_model
from mixdet.modeling.mixture import BoxRefiner, Mixture, Refinement
from mixdet.modeling.part_models import (
    ComponentGroups,
    KernelSVM,
    PartFilters,
    PartModel,
    PartRescorer,
    StructureKernel,
)

STORED_MODELS = sorted(Path(__file__).parent.glob("**/format*.h5"))
ROOT_LENGTH = 4 * 5 * 32
LENGTH = 6 * 6 * 32 + 6 + ROOT_LENGTH
STAGE = "classes/0/second_stage"
PART_MODEL, SVM = f"{STAGE}/part_models/0", f"{STAGE}/svms/0"

# Format 4: each key with its scalar value or its shape. Attributes follow an @.
EXPECTED_CONTENTS = {
    "@kind": "model",
    "@features": '{"levels_per_octave": 4, "scale": 2.0, "max_megapixels": 3.0, '
    '"channels": ["hog", "quarters", "colour", "learnt"]}',
    "groups/quarters/sharp": True,
    "groups/learnt/repository": b"maker/backbone",
    "groups/learnt/revision": b"a" * 40,
    "groups/learnt/sha256": b"b" * 64,
    "groups/learnt/layers": (2,),
    "groups/learnt/token_size": 20,
    "groups/learnt/projection": (129, 8),
    "groups/learnt/sizer": (129, 3),
    "edges/0/mover/0": (417, 2),
    "edges/0/mover/1": (3, 1),
    "edges/0/judge/0": (421, 1),
    "classes/0@label": "cat",
    "classes/0@mirrored": True,
    "classes/0@voting": False,
    "classes/0@floor": -1.5,
    "classes/0@threshold": 0.25,
    "classes/0/filters/0": (2, 3, 184),
    "classes/0/biases": (1,),
    "classes/0/training": b'{"converged": true}',
    "classes/0/finish/edges": 0,
    "classes/0/finish/maps": (129, 14),
    "classes/0/finish/small": 40,
    "classes/0/finish/least": -1.25,
    "classes/0/finish/share": 0.75,
    "classes/0/finish/weights": (2, 11),
    f"{STAGE}/pools/leaders": (1,),
    f"{STAGE}/pools/turned": (1,),
    f"{STAGE}/multiscale": True,
    f"{STAGE}/least": -2,
    f"{STAGE}/most": 30,
    f"{STAGE}/gain": 0.5,
    f"{STAGE}/neutral": -3,
    f"{STAGE}/threshold": -4,
    f"{STAGE}/training": b'{"c": 1}',
    f"{PART_MODEL}/parts/filters": (1, 6, 6, 32),
    f"{PART_MODEL}/parts/anchors": (1, 2),
    f"{PART_MODEL}/parts/costs": (1, 2, 3),
    f"{PART_MODEL}/weights": (LENGTH,),
    f"{PART_MODEL}/bias": 5,
    f"{PART_MODEL}/box_weights": (ROOT_LENGTH + 1, 4),
    f"{SVM}/kernel/base": b"rbf",
    f"{SVM}/kernel/degree": 2,
    f"{SVM}/kernel/delta": 0.2,
    f"{SVM}/kernel/spatial": 0.003,
    f"{SVM}/kernel/gamma": 0.1,
    f"{SVM}/kernel/part_weights": (1,),
    f"{SVM}/kernel/centre": (LENGTH,),
    f"{SVM}/kernel/spreads": (2,),
    f"{SVM}/support": (3, LENGTH),
    f"{SVM}/coefficients": (3,),
    f"{SVM}/bias": 6,
}
DATASET_KEYS = [key for key in EXPECTED_CONTENTS if "@" not in key]


def create_ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """A model with every optional group. Positional arguments pin each field's stored key."""
    projections = create_ones(129, 8), create_ones(129, 3)
    backbone = BackboneChannels(
        "maker/backbone", "a" * 40, "b" * 64, np.array([9, 12]), 20.0, *projections
    )
    features = FeatureSettings.from_config(
        levels_per_octave=4, scale=2.0, max_megapixels=3.0, colour=True
    )
    parts = PartFilters(create_ones(1, 6, 6, 32), np.array([[0, 1]]), create_ones(1, 2, 3))
    part_model = PartModel(parts, create_ones(LENGTH), 5.0, create_ones(ROOT_LENGTH + 1, 4))
    support = create_ones(3, LENGTH, dtype=np.uint8)
    kernel = StructureKernel("rbf", 2, 0.2, 0.003, 0.1, create_ones(1), support[0], create_ones(2))
    svm = KernelSVM(kernel, support, create_ones(3), 6.0)
    groups = ComponentGroups(np.array([0]), np.array([False]))
    rescorer = PartRescorer(
        groups, {0: part_model}, {0: svm}, True, -2.0, 30, 0.5, -3.0, -4.0, {"c": 1}
    )
    refiner = BoxRefiner((create_ones(417, 2), create_ones(3, 1)), (create_ones(421, 1),))
    refinement = Refinement(refiner, create_ones(129, 14), 40.0, -1.25, 0.75, create_ones(2, 11))
    filters, training = (create_ones(2, 3, 184),), {"converged": True}
    mixture = Mixture(
        "cat", filters, np.zeros(1), True, -1.5, 0.25, training, rescorer, False, refinement
    )
    path = tmp_path_factory.mktemp("model") / "model.h5"
    write_model(path, [mixture], features.with_fine_hog().with_extractor(backbone))
    return path


def list_contents(path):
    contents = {}

    def add_node(key, node):
        contents.update({f"{key}@{name}": value for name, value in node.attrs.items()})
        if isinstance(node, h5py.Dataset):
            contents[key] = node.shape or node[()]

    with h5py.File(path) as file:
        add_node("", file)
        file.visititems(add_node)
    return contents


def write_with_checksum(path, body, version=4):
    header = f"mixdet model\nformat {version}\nsha256 {hashlib.sha256(body).hexdigest()}\n"
    path.write_bytes(header.encode().ljust(512, b"\0") + body)


@pytest.fixture
def get_error(model_path, tmp_path):
    """Return a function that edits a copy of a model, and returns the error of loading it."""

    def load_edited(edit, source=model_path, version=4):
        path = tmp_path / "edited.h5"
        path.write_bytes(source.read_bytes()[512:])
        with h5py.File(path, "r+") as file:
            edit(file)
        write_with_checksum(path, path.read_bytes(), version)
        with pytest.raises(InputError, match=r"edited\.h5: invalid model file") as error:
            read_model(path, is_detector=True)
        return str(error.value)

    return load_edited


def set_value(file, key, value):
    """Replace the dataset or attribute `key`, or delete it if `value` is None."""
    group_key, separator, name = key.rpartition("@")
    container = file[group_key or "/"].attrs if separator else file
    if name in container:
        del container[name]
    if value is not None:
        container[name] = value


def test_write_model_keys_are_pinned(model_path):
    assert list_contents(model_path) == EXPECTED_CONTENTS


def test_read_model_round_trip_keeps_bytes(model_path, tmp_path):
    write_model(tmp_path / "copy.h5", *read_model(model_path))
    assert (tmp_path / "copy.h5").read_bytes() == model_path.read_bytes()


def test_read_model_formats_1_to_5_lose_no_dataset(tmp_path):
    assert {path.name[6] for path in STORED_MODELS} == set("12345")
    for path in STORED_MODELS:
        write_model(tmp_path / "copy.h5", *read_model(path, is_detector=True))
        with h5py.File(path) as original, h5py.File(tmp_path / "copy.h5") as copy:
            for key in list_contents(path):
                if "@" not in key:
                    expected = original[key][()]
                    if original[key].dtype == np.float16:
                        expected = expected.astype(np.float32)
                    np.testing.assert_array_equal(copy[key][()], expected, strict=True)


def test_read_model_names_any_missing_key(get_error):
    for key in EXPECTED_CONTENTS.keys() - {"@kind"}:
        message = get_error(lambda file, key=key: set_value(file, key, None))
        assert re.sub(r"/\d$", "", key).replace("@", "/") in message


def test_read_model_names_any_array_of_wrong_shape(get_error):
    def append_row(file, key):
        set_value(file, key, np.insert(file[key][()], 0, 1, axis=0))

    # The first axis of these defines a size that other arrays are checked against.
    defining_keys = {"groups/learnt/layers", "classes/0/filters/0", f"{PART_MODEL}/parts/filters"}
    for key in set(DATASET_KEYS) - defining_keys - {f"{SVM}/support"}:
        if isinstance(EXPECTED_CONTENTS[key], tuple):
            assert f"{key} must have" in get_error(lambda file, key=key: append_row(file, key))


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("classes/0/biases", [np.nan], "must be finite"),
        ("classes/0/biases", [1e300], "must be between"),
        ("classes/0/biases", [1j], "must be numeric"),
        ("classes/0/biases", "text", "must be numeric"),
        ("classes/0/biases", h5py.Empty("f"), "must be numeric"),
        ("classes/0/biases", np.dtype("f"), "must be a group or a dataset"),
        ("classes/0/biases", h5py.SoftLink("/classes/0/finish/small"), "soft or external link"),
        ("classes/0/biases", h5py.ExternalLink("absent.h5", "/"), "soft or external link"),
        ("classes/0@threshold", np.inf, "must be finite"),
        ("classes/0@label", 3, "must be text"),
        ("classes/0/filters", 3, "must be a group"),
        ("classes/0/filters/0", create_ones(2, 3, 32), "must have shape (2, 3, 184)"),
        ("classes/0/filters/0", create_ones(0, 3, 184), "must have shape (1 to 128,"),
        ("classes/0/training", "{", "must be JSON"),
        pytest.param("classes/0/training", "[" * 10**5, "must be JSON", id="deep-json"),
        ("classes/0/training", '{"agnostic_nms": "no"}', "must be a bool"),
        ("classes/0/training", "[]", "must be a JSON object"),
        ("classes/0/training", '{"held_out": {"ap": "high"}}', "ap must be a number"),
        ("classes/0/training", '{"class_names": ["a", "a"]}', "duplicate labels ['a']"),
        ("classes/0/training", '{"class_names": 3}', "must be a list"),
        ("classes/0/finish/edges", 1, "must be between 0 and 0"),
        ("classes/0/finish/weights", create_ones(1, 11), "must have shape (2, 11)"),
        ("classes", None, "is missing"),
        ("groups", None, "is missing"),
        ("groups/learnt/repository", "../../directory", "must be text that matches"),
        ("groups/learnt/layers", [0, 12], "must be between 1 and"),
        ("groups/learnt/token_size", 0.0, "must be between"),
        (f"{STAGE}/pools/leaders", [1], "must be between 0 and 0"),
        (f"{PART_MODEL}/parts/anchors", [[0.5, 1]], "must have type int64"),
        (f"{PART_MODEL}/parts/filters", create_ones(1, 6, 6, 8), "must have shape"),
        (f"{SVM}/kernel/base", "sigmoid", "linear|poly|rbf"),
        (f"{SVM}/kernel/spreads", [0.0, 1], "must be between"),
        (f"{SVM}/support", np.ones((3, 32), np.uint8), "must have shape"),
        (f"{SVM}/support", np.full((3, LENGTH), 255, np.uint8), "displacements of at most 60"),
    ],
)
def test_read_model_rejects_value(get_error, key, value, expected):
    message = get_error(lambda file: set_value(file, key, value))
    assert key.replace("@", "/") in message
    assert expected in message


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scale", 1e6),
        ("scale", 0),
        ("scale", float("nan")),
        ("scale", "2"),
        ("levels_per_octave", 10**30),
        ("levels_per_octave", 2.5),
        ("max_megapixels", 1e-9),
        ("channels", ["colour", "hog"]),
        ("channels", ["hog", "hog"]),
        ("channels", ["hog", []]),
    ],
)
def test_read_model_rejects_setting(get_error, name, value):
    settings = json.dumps(json.loads(EXPECTED_CONTENTS["@features"]) | {name: value})
    assert f"/features/{name} must" in get_error(
        lambda file: set_value(file, "@features", settings)
    )


def test_read_model_rejects_storage(get_error, tmp_path):
    (local_file := tmp_path / "local.bin").write_bytes(bytes(8))
    layout = h5py.VirtualLayout((1,), "f8")
    layout[:] = h5py.VirtualSource(tmp_path / "absent.h5", "values", (1,))
    edits = {
        "uses external storage": lambda file: file.create_dataset(
            "added", (1,), "f8", external=[(local_file, 0, 8)]
        ),
        "is a virtual dataset": lambda file: file.create_virtual_dataset("added", layout),
        "uses compression": lambda file: file.create_dataset("added", (9,), "f8", compression=1),
        "must be contiguous": lambda file: file.create_dataset("added", (9,), "f8", chunks=True),
        "declares 8000000000000 bytes": lambda file: file.create_dataset("added", (10**12,), "f8"),
        "is a cycle": lambda file: set_value(file, "classes/added", file["classes"]),
        "is nested": lambda file: file.create_group("added/" * 20),
    }
    for expected, edit in edits.items():
        assert f"/added {expected}" in get_error(edit)


def test_read_model_rejects_duplicate_or_no_labels(get_error):
    assert "duplicate labels ['cat']" in get_error(lambda file: file.copy("classes/0", "classes/1"))
    assert "/classes is empty" in get_error(lambda file: file["classes"].clear())


def test_read_model_validates_legacy_format(get_error):
    source = next(path for path in STORED_MODELS if path.stem == "format1")
    for key, value in [("classes/0/filters/0", create_ones(2, 3, 40)), ("classes/0/filters", None)]:
        assert key in get_error(lambda file, k=key, v=value: set_value(file, k, v), source, 1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("box_head/token_count", 10**6),
        ("box_head/zoom", 0.5),
        ("box_head/backbone/repository", "../weights"),
        ("box_head/parameters/input.weight", None),
        ("box_head/parameters/strip2.weight", create_ones(2, 3)),
        ("box_head/parameters/projection.bias", None),
        ("box_head/rivals", create_ones(2, 3)),
        ("classes/0/filters/0", create_ones(5, 6, 75)),
        ("classes/0/box_calibration", None),
        ("classes/0/box_calibration", create_ones(2, 10)),
        ("classes/0/box_weights", None),
        ("classes/0/prototype", create_ones(3)),
        ("classes/0/training", "{}"),
    ],
)
def test_read_model_validates_box_head(get_error, key, value):
    source = next(path for path in STORED_MODELS if path.stem == "format5-box-head")
    assert key in get_error(lambda file: set_value(file, key, value), source, 5)


def test_read_model_rejects_body_that_is_not_hdf5(tmp_path):
    write_with_checksum(tmp_path / "model.h5", b"text")
    with pytest.raises(InputError, match=r"model\.h5: invalid model file: .*unreadable"):
        read_model(tmp_path / "model.h5")
