import pytest

from mixdet.errors import InputError
from mixdet.features.settings import FeatureSettings
from mixdet.features.sources import StoredPyramids, write_shard


def test_stored_pyramids_reports_truncated_shard(tmp_path, scenes):
    path, record = tmp_path / "shard.h5", scenes.train[0]
    write_shard(path, [record], FeatureSettings())
    pyramids = StoredPyramids([path])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 64 * 32 + 1])
    with pytest.raises(InputError, match=r"shard\.h5: .*delete it and run again"):
        pyramids(record)
