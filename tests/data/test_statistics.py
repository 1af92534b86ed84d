from mixdet.data.statistics import find_classes_with_enough_boxes


def test_find_classes_with_enough_boxes_counts_trainval_only(make_record):
    def create_record(label, count, split, difficult=False):
        boxes, flags = [[0, 0, 9, 9]] * count, [difficult] * count
        return make_record(label, boxes, labels=[label] * count, difficult=flags, split=split)

    learnable, skipped = find_classes_with_enough_boxes(
        [
            create_record("enough", 4, "train"),
            create_record("enough", 1, "val"),
            create_record("few", 4, "train"),
            create_record("few", 9, "test"),
            create_record("hard", 9, "train", difficult=True),
            create_record("held out", 9, "val"),
        ]
    )
    assert learnable == ["enough"]
    assert skipped["few"].endswith("has 4")
    assert skipped["hard"].endswith("has 0")
    assert skipped["held out"].endswith("none in train")
