import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.errors import InputError
from mixdet.utils.files import create_temp_directory, fill_empty_directory, write_atomically


def write_file(path, content, *, interrupted):
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(content)
        if interrupted:
            raise KeyboardInterrupt


@given(attempts=st.lists(st.tuples(st.binary(), st.booleans()), max_size=4))
def test_write_atomically_keeps_last_completed_write(tmp_path_factory, attempts):
    path = tmp_path_factory.mktemp("atomic") / "out.bin"
    expected = {}
    for content, interrupted in attempts:
        if interrupted:
            with pytest.raises(KeyboardInterrupt):
                write_file(path, content, interrupted=True)
        else:
            write_file(path, content, interrupted=False)
            expected = {path: content}
        assert {file: file.read_bytes() for file in path.parent.iterdir()} == expected


def test_write_atomically_file_appears_on_exit(tmp_path):
    path = tmp_path / "new" / "figure.png"
    with write_atomically(path) as temp_path:
        temp_path.write_text("whole")
        assert temp_path.suffix == ".png"
        assert not path.exists()
    assert path.read_text() == "whole"


def test_create_temp_directory_deletes_only_stale_directories(tmp_path):
    for name in (".partial-0123abcd", ".partial-notes"):
        (tmp_path / name).mkdir()
    (tmp_path / ".partial-4567cdef.lock").touch()
    with create_temp_directory(tmp_path) as first, create_temp_directory(tmp_path) as second:
        assert set(tmp_path.glob("*/")) == {first, second, tmp_path / ".partial-notes"}
    assert [path.name for path in tmp_path.iterdir()] == [".partial-notes"]


def test_fill_empty_directory_rejects_concurrent_writer(tmp_path):
    with fill_empty_directory(tmp_path) as temp_directory:
        (temp_directory / "first").touch()
        with pytest.raises(InputError, match="another process"), fill_empty_directory(tmp_path):
            pass
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
