import csv
from statistics import fmean

import numpy as np
import pytest

from mixdet.errors import InputError
from mixdet.experiments.figures.accuracy import plot_mean_ap, plot_variation
from mixdet.experiments.figures.bootstrap import Estimate
from mixdet.experiments.figures.clustering import plot_spectra
from mixdet.experiments.figures.settings import Setting, find_oracles
from mixdet.experiments.figures.tables import evaluate_claims, load_published_results, plot_table

VOC_CLASSES = [
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
]
AR, MMI3, MMI5 = (Setting(m, "latent", n) for m, n in [("ar", 3), ("mmi", 3), ("mmi", 5)])
APS = {
    AR: {"bus": 0.1, "car": 0.3, "cat": 0.1},
    MMI3: {"bus": 0.4, "car": 0.5, "cat": 0.3},
    MMI5: {"bus": 0.2, "car": 0.8, "cat": 0.1},
}


def test_find_oracles_prefers_paper_component_counts():
    (oracle,) = find_oracles(
        {Setting("mmi", "latent", n): {"bus": n / 100} for n in (1, 3, 5, 10, 20)}
    )
    assert str(oracle) == "mmi +L+O (oracle of 3, 5, 10)"
    assert oracle.best_settings["bus"].components == 10


def test_plot_mean_ap_oracle_model_size():
    weights = {setting: dict.fromkeys(APS[AR], 300.0 * setting.components) for setting in APS}
    result = plot_mean_ap(APS, weights)
    (row,) = (row for row in result.rows if row["oracle"])
    assert (row["mean_ap"], row["weights"]) == pytest.approx((0.5, 1100))
    assert "bus, car, cat" in result.notes[0]


def test_plot_variation_ranks_by_oracle_and_fits_lines():
    rows = [row for row in plot_variation(APS).rows if row["setting"] == str(MMI5)]
    assert [row["class"] for row in rows] == ["car", "bus", "cat"]
    assert [row["gain"] for row in rows] == pytest.approx([0.5, 0.1, 0])
    assert [row["gain_fitted"] for row in rows] == pytest.approx([0.45, 0.2, -0.05])


def test_plot_spectra_truncates_to_shortest_spectrum():
    rows = plot_spectra({"e": [np.array([0, 0.2, 0.9]), np.array([0, 0.4])]}, ["a", "b"]).rows
    assert [row["eigenvalue"] for row in rows] == pytest.approx([0, 0.3])
    assert [row["difference"] for row in rows] == [None, pytest.approx(0.3)]


def test_load_published_results_matches_paper_means():
    means = [fmean(aps.values()) for aps in load_published_results(VOC_CLASSES).aps.values()]
    assert means == pytest.approx([0.227, 0.262, 0.269, 0.323, 0.267, 0.298], abs=0.0006)


def test_plot_table_marks_and_averages_published_rows():
    rows = plot_table({MMI3: APS[MMI3]}, load_published_results(list(APS[MMI3]))).rows
    means = {(row["source"], row["method"]): row["mean_ap"] for row in rows}
    assert means["measured", "mmi +L:3"] == pytest.approx(0.4)
    assert means["published", "mmi +L:10"] == pytest.approx((0.411 + 0.497 + 0.103) / 3)


def test_load_published_results_rejects_unknown_class():
    with pytest.raises(InputError, match="no class 'zebra'"):
        load_published_results(["bus", "zebra"])


def test_figure_result_save_escapes_class_names(tmp_path):
    # As mathematics, the first would stop matplotlib.
    names = [r"$\no_such_symbol$", "<b>", "=1+1"]
    result = plot_variation({setting: dict.fromkeys(names, 0.5) for setting in (AR, MMI3)})
    result.save(*(tmp_path / f"figure.{kind}" for kind in ("png", "pdf", "csv")), synthetic=True)
    rows = list(csv.DictReader((tmp_path / "figure.csv").read_text(encoding="utf-8").splitlines()))
    assert [row["class"] for row in rows] == [*names[:2], "'=1+1"]
    assert {row["synthetic"] for row in rows} == {"True"}
    assert "SYNTHETIC DATA" in [text.get_text() for text in result.figure.texts]


@pytest.mark.parametrize(("spread", "verdict"), [(0.05, "confirmed"), (0.2, "not confirmed")])
def test_evaluate_claims_requires_positive_interval(spread, verdict):
    aps = {
        AR: {"bus": Estimate(0.3, np.full(41, 0.3))},
        MMI3: {"bus": Estimate(0.4, 0.4 + np.linspace(-spread, spread, 41))},
    }
    overall, pair = evaluate_claims(aps, {AR: {"bus": 3}, MMI3: {"bus": 2}})
    assert overall["seeds"] == 2
    assert overall["verdict"] == pair["verdict"] == verdict
    assert (pair["difference"], pair["low"]) == pytest.approx((0.1, 0.1 - 0.95 * spread))
