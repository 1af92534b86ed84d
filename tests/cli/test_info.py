"""mixdet info."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from mixdet import Detector
from mixdet.cli.main import main
from mixdet.features.backbone_channels import BackboneChannels
from mixdet.features.settings import FeatureSettings
from mixdet.modeling.mixture import BoxRefiner, Mixture, Refinement

OLD_MODELS = sorted((Path(__file__).parents[1] / "files").glob("format[123]*.h5"))


def run_info(*arguments):
    return CliRunner().invoke(main, ["info", *map(str, arguments)], catch_exceptions=False)


def test_info_describes_model_without_weights(tmp_path):
    projections = np.zeros((65, 8), np.float32), np.zeros((65, 3), np.float32)
    backbone = BackboneChannels("maker/network", "", "f" * 64, np.array([1]), 20, *projections)
    features = FeatureSettings(scale=2).with_extractor(backbone)
    refiner = BoxRefiner((np.zeros((417, 1)),), (np.zeros((421, 1)),))
    finish = Refinement(refiner, np.zeros((65, 14)), 40, -1, 1, np.zeros((1, 11)))
    training = {
        "agnostic_nms": True,
        "held_out": {"precision": 0.91, "recall": 0.72, "ap": 0.805},
        "data": {"pictures": 120, "objects": 345},
    }
    filters = (np.zeros((4, 9, features.channels.channel_count), np.float32),)
    cat = Mixture("[red]cat", filters, np.zeros(1), True, -1, 0.35, training, refinement=finish)
    unseen = replace(cat, label="dog", training=training | {"held_out": {"ap": None}})
    Detector([cat, unseen], features).save(model := tmp_path / "model.h5")

    printed = " ".join(run_info(model).stdout.split())
    assert "[red]cat 0.35 0.91 0.72 0.805 18 1 345 dog 0.35 - - - 18 1 345" in printed
    assert "from 0 to 1 NMS: class-agnostic Training images: 120" in printed
    summary = json.loads(run_info(model, "--json").stdout)
    assert summary["agnostic_nms"] is True
    assert summary["latency_ms"] is None
    assert summary["network"]["repository"] == "maker/network"
    assert summary["classes"]["[red]cat"]["recall"] == 0.72


@pytest.mark.parametrize(
    "model", ["voc2007-paper", *OLD_MODELS], ids=lambda model: Path(model).stem
)
def test_info_old_model_has_null_metrics(model):
    assert "records no precision" in run_info(model).stdout
    summary = json.loads(run_info(model, "--json").stdout)
    thresholds = {label: row["threshold"] for label, row in summary["classes"].items()}
    assert thresholds == Detector.load(model).thresholds
    assert (summary["confidences"], summary["network"], summary["training_pictures"]) == (
        False,
        None,
        None,
    )


def test_info_measures_box_head_latency(tiny_backbone):
    model = Path(__file__).parents[1] / "files/format5-box-head.h5"
    assert json.loads(run_info(model, "--json").stdout)["latency_ms"] > 0
    assert "ms per image on one core" in run_info(model).stdout


def test_info_rejects_other_file():
    assert "not a mixdet model file" in run_info(__file__).stderr
