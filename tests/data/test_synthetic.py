from collections import Counter

from mixdet.data.read import read_dataset
from mixdet.data.synthetic import CLASSES, read_poses, write_scenes


def test_write_scenes_round_trip(tmp_path):
    write_scenes(tmp_path, seed=0, train=20, val=4, test=6)
    dataset = read_dataset(tmp_path)
    assert dataset.issues == []
    assert Counter(p.split for p in dataset.pictures) == {"train": 20, "val": 4, "test": 6}
    for label in CLASSES:
        poses = read_poses(tmp_path, label)
        counts = [len(record.get_positives(label)) for record in dataset.pictures]
        assert counts == [len(poses[record.name]) for record in dataset.pictures]
        assert counts.count(0) >= 15
        assert len({pose for names in poses.values() for pose in names}) == 4


def test_write_scenes_seed(tmp_path):
    def digests(name, seed):
        write_scenes(tmp_path / name, seed=seed, train=2, val=1, test=1)
        return [record.digest for record in read_dataset(tmp_path / name).pictures]

    assert digests("a", 0) == digests("b", 0) != digests("c", 1)
