"""The recommendation, the report, and placements for other servers."""

import itertools
import json
import os
import shlex

import numpy as np
import pytest
import yaml

from tests.replay.test_commands import GRANITE
from tests.server.harness import chromium
from ultraep_vllm.cli.main import main
from ultraep_vllm.common.config import BalancerConfig
from ultraep_vllm.placement.file import Placement


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_recommendation_follows_the_traffic(replay):
    def advice(steps, *options):
        np.save("trace.npy", np.array(steps * 6)[:, None])
        return replay("trace.npy", "--ranks", 2, "--copy-cost", 10, *options)["recommendation"]

    even = [1000] * 4
    left = [3000, 1000, 0, 0]
    right = [0, 0, 1000, 3000]
    assert advice([even])["text"].startswith("Balancing will not pay")
    alone = advice([left], "--domain-size", 1, "--redundant", 4)
    assert alone["flags"] == """--enable-expert-parallel --enable-eplb --eplb-config '{"num_redundant_experts": 4}'"""
    assert alone["command"] == f"vllm serve MODEL --data-parallel-size 2 {alone['flags']}"
    ours = advice([left, right], "--slots", 1, "--redundant", 0)
    assert (ours["policy"], ours["over_eplb"] > 1.2) == ("ultraep", True)
    *flags, settings = shlex.split(ours["flags"])
    assert flags == ["--enable-expert-parallel", "--moe-balancer", "ultraep", "--moe-balancer-config"]
    assert BalancerConfig.parse(json.loads(settings)).slots == 1


def test_the_report_opens_with_it_and_fits_a_phone(tmp_path, capsys):
    np.save("trace.npy", np.full((4, 2, 4), 100))
    assert main(["replay", "trace.npy", "--ranks", "2", "--html", "report.html"]) == 0
    text = capsys.readouterr().out
    with chromium() as browser:
        page = browser.new_context(offline=True, viewport={"width": 360, "height": 700}).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator("h1 + strong").text_content() == text.splitlines()[0]
        explained = [text.partition(":")[0] for text in page.locator("li").all_text_contents()]
        assert set(page.locator("th").all_text_contents()[1:]) <= set(explained)
        assert set(page.locator(".maps .xtick").all_text_contents()) == {"0", "1"}
        # All four policies have the same line here.
        lines = page.locator(".js-plotly-plot").first.locator(".scatterlayer .js-line")
        widths = lines.evaluate_all("lines => lines.map(line => parseFloat(line.style.strokeWidth))")
        assert (len(widths), (np.diff(widths) < 0).all()) == (4, True)
        titles = [title.bounding_box() for title in page.locator("h3").all()]
        assert all(above["y"] + above["height"] < below["y"] for above, below in itertools.pairwise(titles))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def place(trace, *options):
    return main(["place", str(trace), "--ranks", "4", *options])


def test_other_servers_formats_have_the_same_homes_under_the_models_layer_numbers(tmp_path):
    np.save("trace.npy", np.random.default_rng(0).multinomial(6000, np.arange(64) / 2016, (2, 26)))
    for form, name in (("ultraep", "ours.json"), ("sglang", "sglang.json"), ("tensorrt", "tensorrt.yaml")):
        assert place("trace.npy", "--model", "deepseek-v2-lite", "--format", form, "-o", name) == 0
    home = np.array(Placement.load("ours.json").home)
    ((field, (dense, *rows)),) = json.loads((tmp_path / "sglang.json").read_text()).items()
    assert (field, dense) == ("physical_to_logical_map", list(range(64)))
    assert (np.argsort(rows) // 16 == home).all()  # `argsort` gives physical ids, and a rank has 16.
    config = yaml.safe_load((tmp_path / "tensorrt.yaml").read_text())
    assert config == {
        "num_slots": 64,
        "layer_updates_per_iter": 0,
        "initial_global_assignments": dict(enumerate(rows, 1)),
    }


def test_a_failed_write_leaves_the_old_placement(tmp_path, monkeypatch, capsys):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "homes.json").write_text("the old one")
    monkeypatch.setattr(os, "fsync", full_disk)
    assert place(GRANITE, "-o", "homes.json") == 1
    assert "No space left" in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("homes.json", "the old one")]
