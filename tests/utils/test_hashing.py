import os

import pytest

from mixdet.utils import hashing


@pytest.fixture
def hash_modules(tmp_path, monkeypatch):
    """Write modules into a temporary package, and return the code version of `reference`."""
    monkeypatch.setattr(hashing, "_SOURCE_ROOT", tmp_path)
    (tmp_path / "mixdet").mkdir()

    def clear_caches():
        for value in vars(hashing).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()

    def hash_modules(reference="mixdet.stage", **modules):
        for name, code in modules.items():
            (tmp_path / f"mixdet/{name}.py").write_text(code)
        clear_caches()
        return hashing.compute_code_version(reference)

    yield hash_modules
    clear_caches()


def test_compute_digest_is_stable():
    """Every random seed derives from it."""
    assert hashing.compute_digest([0, "learn", "cat"]) == "dedd0d994e82f972"


@pytest.mark.parametrize(
    "statement",
    [
        "import mixdet.near",
        "from mixdet import near",
        "from mixdet.near import far",
        "def run():\n    from mixdet import near",
        "FUNCTION = 'mixdet.near:far'",
    ],
)
def test_compute_code_version_follows_nested_and_circular_imports(hash_modules, statement):
    near = "import numpy\nfrom mixdet import far, stage"
    original = hash_modules(stage=statement, near=near, far="C = 1", unused="C = 1")
    assert hash_modules(unused="C = 2") == original
    assert hash_modules(far="C = 2") != original


def test_compute_code_version_ignores_comments_and_layout(hash_modules):
    original = hash_modules(stage='def run():\n    """Old."""\n    return ["a", 1]', unused="")
    edited = "def run():  # import mixdet.unused\n\n    '''New.'''\n    return [\n'a',\n1,\n]"
    assert hash_modules(stage=edited) == original
    assert hash_modules(stage=edited.replace("'a'", "'b'")) != original


def test_compute_code_version_of_function_covers_only_its_dependencies(hash_modules):
    stage = (
        "from mixdet.used import a\nfrom mixdet.unused import b\nC = 1\n"
        "def run(): return helper()\ndef helper(): return a + C\ndef other(): return b + 5"
    )
    reference = "mixdet.stage:run"
    original = hash_modules(reference, stage=stage, used="a = 1", unused="b = 1")
    assert hash_modules(reference, stage=stage.replace("5", "6"), unused="b = 2") == original
    assert hash_modules(reference, stage=stage.replace("C = 1", "C = 2")) != original
    assert hash_modules(reference, stage=stage, used="a = 2") != original


@pytest.fixture
def data(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.jpg").write_text("old")
    return tmp_path


def compute_fingerprint(data):
    return hashing.compute_directory_fingerprint([data], exclude=data / "results")


def rewrite_keeping_size_and_mtime(path):
    original = path.stat()
    # A file system's clock ticks only every few milliseconds.
    while path.stat().st_ctime_ns == original.st_ctime_ns:
        path.write_text("new")
    os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))


@pytest.mark.parametrize(
    "change_file",
    [
        rewrite_keeping_size_and_mtime,
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_name("b.jpg")),
        lambda path: path.with_name("b.jpg").touch(),
    ],
    ids=["edit", "delete", "rename", "add"],
)
def test_compute_directory_fingerprint_detects_change(data, change_file):
    original = compute_fingerprint(data)
    change_file(data / "images/a.jpg")
    assert compute_fingerprint(data) != original


def test_compute_directory_fingerprint_ignores_results_hidden_and_bad_links(data):
    original = compute_fingerprint(data)
    for name in ("results", ".snakemake"):
        (data / name).mkdir()
        (data / name / "file").touch()
    (data / "images/loop").symlink_to(data)
    (data / "images/broken").symlink_to("nowhere")
    assert compute_fingerprint(data) == original
