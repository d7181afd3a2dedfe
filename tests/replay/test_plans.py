"""`--history`, `--redundant`, `--costs` and `--plans`."""

import json
from pathlib import Path

import numpy as np
import pytest

from ultraep_vllm.cli.main import main
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.placement.rebalance_policy import FIRST_CHECK_STEP
from ultraep_vllm.replay import plans_file, settings

COSTS = {"read": 20, "copy": 150, "plan": 60, "window": 400, "window_per_load": 0.8}
LAYERS = 3
EXPERTS = 16
RANKS = 4
NUM_STATIC = 5
FLAGS = ("trace.npy", "--ranks", RANKS, "--costs", "costs.json", "--redundant", 4)
POPULARITY = np.random.default_rng(0).dirichlet([0.7] * EXPERTS, (2, LAYERS))


def draw(sizes, popularity=POPULARITY[0], seed=0):
    return np.random.default_rng(seed).multinomial(np.array(sizes)[:, None], popularity)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("costs.json").write_text(json.dumps(COSTS))
    np.save("history.npy", draw([10**7]))
    np.save("trace.npy", draw([5000] * 4))


@pytest.fixture
def plans(replay):
    def run(loads, *args):
        np.save("trace.npy", loads)
        result = replay(*FLAGS, "--plans", "plans", *args)
        return result["policies"], dict(np.load("plans"))

    return run


def test_the_file_holds_every_pair_once_and_gives_the_printed_figures(plans):
    loads = draw([100, 200_000, 200_000, 100, 1500, 200_000], POPULARITY[1])
    policies, file = plans(loads, "--history", "history.npy")
    expert, pairs, prefetched, planned = (file.pop(name) for name in ("expert", "pairs", "prefetched", "planned"))
    assert not file
    assert expert.shape == pairs.shape == (6, LAYERS, RANKS, NUM_STATIC + 2)
    assert (prefetched.shape, planned.shape, planned.dtype) == ((6, LAYERS, RANKS, 2), (6, LAYERS), bool)
    np.testing.assert_array_equal(np.einsum("slrw,slrwe->sle", pairs, expert[..., None] == range(EXPERTS)), loads)
    assert not pairs[expert < 0].any()
    assert (expert[..., :NUM_STATIC] == expert[0, ..., :NUM_STATIC]).all()
    assert planned[[1, 2, 5]].any()
    assert not planned[[0, 3]].any()
    assert not pairs[[0, 3], ..., NUM_STATIC:].any()
    by_rank = pairs.sum(3)
    assert policies["ultraep"]["imbalance"] == pytest.approx((by_rank.max(2) / by_rank.mean(2)).mean())
    assert policies["ultraep"]["planned_share"] == pytest.approx(planned.mean())


def test_an_unplanned_batch_is_not_split_by_its_own_counts(plans):
    """Two batches of one size after the same past: the copies of the hottest expert keep their shares of it."""
    past = draw([900] * 6)
    shares = []
    Path("costs.json").write_text(json.dumps(COSTS | {"plan": 10**6}))
    hottest = POPULARITY[0].argmax(1)
    for popularity in (POPULARITY[0], (POPULARITY[1] + np.eye(EXPERTS)[hottest]) / 2):
        _, file = plans(np.vstack([past, draw([10**6], popularity)]), "--history", "history.npy")
        assert not file["planned"].any()
        pairs = file["pairs"][-1] * (file["expert"][-1] == hottest[:, None, None])
        shares.append(pairs / pairs.sum((1, 2), keepdims=True))
    assert (shares[0] > 0).sum() > LAYERS
    np.testing.assert_allclose(*shares, atol=0.01)


def test_without_a_history_the_layout_starts_as_vllms_and_then_moves(plans):
    policies, file = plans(draw([5000] * (FIRST_CHECK_STEP + 4)))
    layouts = file["expert"][..., :NUM_STATIC]
    busiest = file["pairs"].sum(3).max(2).mean(1)
    assert (layouts[:FIRST_CHECK_STEP].reshape(-1, RANKS * NUM_STATIC) == [*range(EXPERTS), 0, 1, 2, 3]).all()
    assert (layouts[FIRST_CHECK_STEP:] == layouts[-1]).all()
    assert (layouts[-1] != layouts[0]).any()
    assert busiest[-1] < busiest[0] or file["planned"][0].any()
    assert policies["ultraep"]["imbalance"] < policies["none"]["imbalance"]


def test_eplb_gets_the_same_history_and_redundant_experts(replay):
    np.save("trace.npy", [[[9000] + [200] * 15]] * 3)
    np.save("history.npy", [[9000] + [200] * 15])
    np.save("other.npy", [[200] * 15 + [9000]])

    def eplb(*args):
        return replay("trace.npy", "--axes", "steps,layers,experts", "--ranks", 4, *args)["policies"]["eplb"]

    assert eplb("--history", "history.npy", "--redundant", 0)["imbalance"] == pytest.approx(9600 / 3000)
    assert eplb("--history", "other.npy", "--redundant", 4)["imbalance"] > 1.5
    fitted = eplb("--history", "history.npy", "--redundant", 4)
    assert fitted["worst_imbalance"] < 1.05
    assert fitted["copies"] == 0


def test_reading_weights_counts_for_every_policy(replay):
    np.save("trace.npy", [[[10] * 4 + [1] * 12]] * 3)
    np.save("history.npy", [[[10] * 4 + [1] * 12]])
    policies = replay("trace.npy", "--ranks", 4, "--costs", "costs.json", "--history", "history.npy", "--redundant", 0)
    assert [policy["modelled_expert_speedup"] for policy in policies["policies"].values()] == [1] * 4
    assert policies["policies"]["eplb"]["imbalance"] == 1


def test_costs_override_the_models_one_by_one(replay):
    np.save("trace.npy", np.full((1, 2, 32), 100))
    Path("costs.json").write_text('{"read": 1}', "utf-8-sig")
    flags = "trace.npy", "--ranks", 4, "--model", "granite-1b", "--costs", "costs.json"
    assert replay(*flags)["copy_cost"] == replay(*flags[:-2])["copy_cost"] > 1000
    Path("costs.json").write_text('{"copy": 6.5}')
    assert [replay(*flags, *more)["copy_cost"] for more in ([], ["--copy-cost", 3])] == [7, 3]


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ('{"read": 1}', (20, 0.25, 100)),
        ('{"shared_per_load": 0.5}', (20, 0.5, 100)),
        ('{"plan": 10}', (0, 0, 0)),
        ('{"plan": 10, "plan_fixed": 4, "shared_per_load": 0.5}', (4, 0.5, 0)),
    ],
)
def test_a_file_with_its_own_plan_hides_only_what_it_says(text, hidden):
    Path("costs.json").write_text(text)
    recorded = Costs(plan=60, plan_fixed=20, shared_per_load=0.25, shared_min_load=100)
    costs = settings._read_costs(Path("costs.json"), defaults=recorded)
    assert (costs.plan_fixed, costs.shared_per_load, costs.shared_min_load) == hidden


def test_redundant_experts_count_as_memory_on_both_sides(replay):
    np.save("trace.npy", np.full((1, 2, 32), 100))
    policies = replay("trace.npy", "--ranks", 4, "--model", "granite-1b", "--redundant", 4)["policies"]
    assert [policy["slot_bytes"] / (3 * 2**20) for policy in policies.values()] == [0, 24, 24 + 4, 4, 0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--redundant", -4], "from 0 to 48"),
        (["--redundant", 52], "from 0 to 48"),
        (["--redundant", 5], "try --redundant 8"),
        (["--history", "absent"], "absent: No such file"),
        (["--history", "costs.json"], "cannot read costs.json"),
        (["--history", "narrow.npy"], "history has 3 MoE layers of 8 experts, but the trace has 3 of 16"),
        (["--costs", "absent"], "absent: No such file"),
        (["--costs", "trace.npy"], "cannot read the costs in trace.npy"),
        (["--costs", "/dev/zero"], "over 64 KiB"),
        (["--plans", "absent/plans"], "cannot write"),
        (["--plans", "trace.npy"], "is the trace itself"),
        (["--plans", "history.npy", "--history", "history.npy"], "is the history itself"),
        (["--plans", "out", "--html", "out"], "is the report itself"),
        (["--plans", "out"], "keep at most 3 steps"),
    ],
)
def test_bad_arguments_get_one_line(capsys, monkeypatch, words, message):
    monkeypatch.setattr(plans_file, "MAX_BYTES", 3000)
    np.save("narrow.npy", np.ones((1, LAYERS, 8)))
    assert main(["replay", *map(str, (*FLAGS, *words))]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "truncated"),
        ("[1]", "Expected `object`"),
        ('{"reads": 1}', "unknown field `reads`"),
        ('{"plan": -1}', "$.plan"),
        ('{"plan": 5, "plan_fixed": 6}', "must be at most 5"),
        ('{"copy": true}', "$.copy"),
        ('{"copy": 1e30}', "$.copy"),
        ('{"window": NaN}', "malformed"),
    ],
)
def test_bad_costs_are_named(capsys, text, message):
    Path("costs.json").write_text(text)
    assert main(["replay", *map(str, FLAGS)]) == 1
    assert message in capsys.readouterr().err
