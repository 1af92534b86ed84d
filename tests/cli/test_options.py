import math

import click
import pytest

from mixdet.cli.options import add_postprocessing_options, parse_thresholds

LABELS = ["cat", "cat, wild", "size=2", "1,5", "stop sign (red)"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([], None),
        (["-inf"], -math.inf),
        (["0.2", "0.3"], 0.3),
        (["cat=0.5", "size=2=0.3"], {"cat": 0.5, "size=2": 0.3}),
        (["cat, wild=.5, 1,5=-1,cat = 1"], {"cat, wild": 0.5, "1,5": -1, "cat": 1}),
        (["stop sign (red)=0"], {"stop sign (red)": 0}),
        (["cat=0.5,0.2"], dict.fromkeys(LABELS, 0.2) | {"cat": 0.5}),
    ],
)
def test_parse_thresholds_valid(texts, expected):
    assert parse_thresholds(texts, LABELS) == expected


@pytest.mark.parametrize(
    "text", ["", "nan", "0,5", "cat", "cat=", "=0.5", "dog=0.5", "bobcat=0.5", "cat=0.1,cat=0.2"]
)
def test_parse_thresholds_invalid(text):
    with pytest.raises(click.BadParameter, match=f"classes cat, .*got {text!r}"):
        parse_thresholds([text], LABELS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", [None, None, None, None]),
        ("--conf .4 --nms-iou .7 --no-agnostic-nms --max-detections 3", [0.4, 0.7, False, 3]),
        ("--threshold cat=.4 --agnostic-nms", [{"cat": 0.4}, None, True, None]),
    ],
)
def test_add_postprocessing_options_passes_keywords(arguments, expected):
    keywords = {}

    @click.command()
    @add_postprocessing_options("--nms-iou")
    def record_keywords(postprocessing):
        keywords.update(postprocessing.to_keywords(LABELS))

    record_keywords(arguments.split(), standalone_mode=False)
    names = ["threshold", "iou", "agnostic_nms", "max_detections"]
    assert keywords == dict(zip(names, expected, strict=True))
