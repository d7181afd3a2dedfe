import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.workloads import DATA
from tests.server.harness import chromium
from ultraep_vllm.cli.main import main

GRANITE = DATA / "granite/python-code.npy"


def test_policies_in_domains(replay):
    result = replay(GRANITE, "--ranks", 8, "--domain-size", 2)
    none, eplb, ultraep, placement = (policy["imbalance"] for policy in result["policies"].values())
    by_domain = np.load(GRANITE).reshape(32, 24, 4, -1).sum(3)
    by_rank = np.load(GRANITE).reshape(32, 24, 8, -1).sum(3)
    assert none == pytest.approx((by_rank.max(2) / by_rank.mean(2)).mean())
    assert ultraep == pytest.approx((by_domain.max(2) / by_domain.mean(2)).mean(), abs=0.005)
    assert placement < ultraep < none == eplb  # EPLB's first rearrangement is still to come.


def test_eplb_and_placement_cannot_see_the_future(replay, tmp_path):
    np.save(tmp_path / "once.npy", [[[90, 10, 0, 0]]] * 2)
    policies = replay(tmp_path / "once.npy", "--ranks", 2, "--domain-size", 1)["policies"]
    assert [policy["worst_imbalance"] for policy in policies.values()] == [2] * 4


def test_a_named_model_gives_memory_speed_and_the_break_even_size(replay):
    small, large = (replay(GRANITE, "--ranks", 8, "--model", "granite-1b", "--tokens", n) for n in (1000, 500_000))
    ours = large["policies"]["ultraep"]
    assert (large["policies"]["eplb"]["slot_bytes"], ours["slot_bytes"]) == (0, 2 * 3 * 2**20)
    assert (
        1 < ours["modelled_prefill_speedup"] < ours["modelled_expert_speedup"] < large["policies"]["none"]["imbalance"]
    )
    assert small["policies"]["ultraep"]["modelled_expert_speedup"] == 1  # no plan, and so no loss
    assert 1000 < ours["break_even_tokens"] < 500_000


def test_flat_hot_ranks_need_more_slots(replay, tmp_path):
    np.save(tmp_path / "flat.npy", [[[100] * 16 + [50] * 16]] * 2)
    assert replay(tmp_path / "flat.npy", "--ranks", 2)["recommended_slots"] == 4


def test_place_evens_out_domains_and_keeps_groups(tmp_path):
    load = np.load(GRANITE).sum(0)
    for groups, most in (([], 1.01), (["--groups", "8"], 1.1)):
        assert (
            main(["place", str(GRANITE), "--ranks", "4", "--domain-size", "2", "-o", f"{tmp_path}/out", *groups]) == 0
        )
        domain = np.array(json.loads((tmp_path / "out").read_text())["home"]) // 2
        assert (1 + abs(2 * (load * domain).sum(1) / load.sum(1) - 1)).mean() < most
        assert (np.ptp(domain.reshape(24, 8, 4), axis=2) == 0).all() == bool(groups)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["replay", GRANITE], "give --ranks"),
        (["replay", GRANITE, "--ranks", 64], "from 1 to the trace's 32 experts"),
        (["replay", GRANITE, "--ranks", 8, "--domain-size", 3], "must divide"),
        (["replay", GRANITE, "--ranks", 8, "--slots", -1], "slots must be from 0"),
        (["replay", GRANITE, "--ranks", 8, "--model", "deepseek-v3"], "has 256 experts"),
        (["replay", "absent.npy", "--ranks", 8], "absent.npy: No such file"),
        (["place", GRANITE, "--ranks", 8, "--groups", 5], "do not make 5 equal groups"),
        (["place", GRANITE, "--ranks", 8, "-o", "absent/file"], "cannot write"),
    ],
)
def test_bad_arguments_get_one_line(capsys, words, message):
    assert main(list(map(str, words))) == 1
    assert message in capsys.readouterr().err


def test_the_report_needs_no_vllm_and_no_network(tmp_path):
    trace = tmp_path / "<b>bold.npy"
    report = tmp_path / "report.html"
    trace.write_bytes(GRANITE.read_bytes())
    script = "import sys; sys.modules['vllm'] = None; from ultraep_vllm.cli.main import main; sys.exit(main())"
    assert "--moe-balancer ultraep" in subprocess.check_output(
        [sys.executable, "-c", script, "replay", trace, "--ranks", "8", "--html", report], text=True
    )
    with chromium() as browser:
        page = browser.new_context(offline=True).new_page()
        page.goto(report.as_uri())
        assert page.locator("h1").text_content() == page.title() == "Replay of <b>bold.npy"
        assert (page.locator(".js-plotly-plot").count(), page.locator(".heatmaplayer image").count()) == (6, 4)
