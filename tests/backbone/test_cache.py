"""The size-bounded disk cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mixdet.backbone.cache import DiskCache, get_user_cache
from mixdet.errors import InputError


def test_disk_cache_evicts_least_recently_used(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=3500)
    for age, key in enumerate("abc"):
        cache.get_or_compute(key, lambda: bytes(1000))
        os.utime(tmp_path / f"{key}.cached", (age, age))
    assert cache.get_or_compute("a", pytest.fail) == bytes(1000)
    cache.get_or_compute("d", lambda: bytes(1000))
    assert {path.stem for path in tmp_path.iterdir()} == {"a", "c", "d"}


def test_disk_cache_concurrent_writers_stay_within_limit(tmp_path):
    def write_entries(seed):
        cache = DiskCache(tmp_path, max_bytes=20_000)
        for step in range(60):
            value = bytes([step * seed % 50]) * 500
            assert cache.get_or_compute(str(value[0]), lambda value=value: value) == value

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write_entries, (1, 3, 7)))
    assert 15_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 22_000


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_disk_cache_recomputes_damaged_entry(tmp_path, damage):
    cache = DiskCache(tmp_path, max_bytes=1000)
    cache.get_or_compute("a", lambda: b"right")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert (
        cache.get_or_compute("a", lambda: b"right")
        == cache.get_or_compute("a", pytest.fail)
        == b"right"
    )


def test_disk_cache_evicts_stale_temp_files_only(tmp_path):
    for name in ".partial-0000.cached", "notes.txt":
        (tmp_path / name).write_bytes(bytes(900))
    DiskCache(tmp_path, max_bytes=1000).get_or_compute("a", lambda: bytes(500))
    assert {path.name for path in tmp_path.iterdir()} == {"a.cached", "notes.txt"}


def test_disk_cache_tolerates_unwritable_directory(tmp_path):
    (tmp_path / "file").touch()
    assert (
        DiskCache(tmp_path / "file" / "cache", 1000).get_or_compute("a", lambda: b"value")
        == b"value"
    )


def test_get_user_cache_reads_size_from_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXDET_CACHE", str(tmp_path))
    monkeypatch.setenv("MIXDET_CACHE_SIZE", "0")
    assert get_user_cache().get_or_compute("a", lambda: b"value") == b"value"
    assert not any(tmp_path.iterdir())
    monkeypatch.setenv("MIXDET_CACHE_SIZE", "plenty")
    with pytest.raises(InputError, match=r"MIXDET_CACHE_SIZE must be .* got 'plenty'"):
        get_user_cache()


@pytest.fixture
def get_free_bytes(tmp_path, monkeypatch):
    """Simulate a disk of 100,000 bytes, and return a function that gives its free space."""

    def compute_free_bytes():
        return 100_000 - sum(path.stat().st_size for path in tmp_path.iterdir())

    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=compute_free_bytes()))
    return compute_free_bytes


def test_disk_cache_leaves_small_disk_mostly_free(tmp_path, get_free_bytes):
    cache = DiskCache(tmp_path, max_bytes=10**9)
    for key in range(120):
        assert cache.get_or_compute(str(key), lambda: bytes(1000)) == bytes(1000)
    assert 75_000 <= get_free_bytes() < 80_000


def test_reserve_space_evicts_entries_and_stops_growth(tmp_path, get_free_bytes):
    (tmp_path / "old.cached").write_bytes(bytes(90_000))
    cache = DiskCache(tmp_path, max_bytes=10**9)
    cache.reserve_space(tmp_path, 95_000)
    assert get_free_bytes() >= 95_000
    for key in range(10):
        cache.get_or_compute(str(key), lambda: bytes(1000))
    assert get_free_bytes() >= 95_000
