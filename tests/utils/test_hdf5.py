import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from mixdet.errors import InputError
from mixdet.utils import hdf5

numbers = arrays(
    st.sampled_from([bool, np.uint8, np.int64, np.float32, np.float64]),
    array_shapes(min_dims=0, min_side=0),
)
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"))


@given(array=numbers, text=texts, names=st.lists(texts))
def test_load_artifact_round_trip(tmp_path_factory, array, text, names):
    path = tmp_path_factory.getbasetemp() / "round-trip.h5"
    hdf5.save_artifact(
        path, "sample", {"array": array, "text": text, "names": np.array(names, object)}
    )
    loaded = hdf5.load_artifact(path, "sample")
    np.testing.assert_array_equal(loaded["array"], array, strict=True)
    assert loaded["text"] == text
    assert loaded["names"].tolist() == names


def test_save_artifact_is_deterministic(tmp_path):
    for name in "ab":
        hdf5.save_artifact(tmp_path / name, "sample", {"x": np.arange(5)})
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_save_artifact_records_provenance(tmp_path, monkeypatch):
    monkeypatch.setitem(hdf5.provenance, "settings", "{}")
    hdf5.save_artifact(tmp_path / "a.h5", "sample", {})
    with hdf5.open_artifact(tmp_path / "a.h5", "sample") as file:
        assert file.attrs["settings"] == "{}"


def test_load_artifact_names_missing_file_or_wrong_kind(tmp_path):
    with pytest.raises(InputError, match=r"a\.h5: no such file"):
        hdf5.load_artifact(tmp_path / "a.h5", "sample")
    hdf5.save_artifact(tmp_path / "a.h5", "other", {})
    with pytest.raises(InputError, match=r"a\.h5: not a mixdet sample file"):
        hdf5.load_artifact(tmp_path / "a.h5", "sample")


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
def test_load_artifact_rejects_truncated_file(tmp_path, fraction):
    path = tmp_path / "a.h5"
    hdf5.save_artifact(path, "sample", {"x": np.arange(1000)})
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=r"a\.h5: damaged"):
        hdf5.load_artifact(path, "sample")
