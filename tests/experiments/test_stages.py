import pytest

from mixdet.experiments.stages.features import split_into_shards


@pytest.mark.parametrize(
    ("record_count", "shard_count"), [(255, 1), (256, 2), (2501, 4), (4952, 8)]
)
def test_split_into_shards_is_balanced(make_record, record_count, shard_count):
    names = [f"{index:06}" for index in range(record_count)]
    shards = split_into_shards([make_record(name) for name in names]).values()
    assert sorted(record.name for shard in shards for record in shard) == names
    expected = [record_count / shard_count] * shard_count
    assert [len(shard) for shard in shards] == pytest.approx(expected, rel=0.1)
