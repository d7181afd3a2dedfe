"""The dashboard's advice on a placement agrees with `ultraep replay` on the same server's trace."""

from dataclasses import fields, replace

import numpy as np
import pytest

from tests.replay.test_commands import GRANITE
from ultraep_server.trace import encode_trace
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.report import ServerInfo
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.core.layout import linear_homes
from ultraep_vllm.placement.layout_search import choose_layout
from ultraep_vllm.replay.live_advice import advice_for
from ultraep_vllm.replay.simulation import Simulation
from ultraep_vllm.traces import read_trace

NUM_LAYERS = 6
NUM_EXPERTS = 32
COSTS = Costs(copy=5, read=1, plan=2, window=10, window_per_load=0.8)
SETTINGS = ResolvedSettings(num_ranks=8, num_slots=2, domain_size=8, costs=COSTS, top_k=8, min_tokens=64, route="auto")


def granite_loads():
    return np.load(GRANITE)[:, :NUM_LAYERS].astype(np.int32)


def report_after(loads, settings, mode="ultraep"):
    """The report of a server that has served these loads. With redundant experts, it has already rearranged."""
    _, num_layers, num_experts = loads.shape
    layout = linear_homes(num_layers, num_experts, settings.num_ranks)
    mover = "none"
    if settings.num_redundant:
        layout = choose_layout(LoadSummary(loads.mean(0), len(loads)), settings)
        mover = "ultraep"
    server = Simulation(settings, layout)
    server.batches(loads)
    info = ServerInfo("granite", mode, "cpu", settings, num_experts, range(num_layers), expert_bytes=1024, mover=mover)
    return server.recorder.report(info)


def write_trace(report, path):
    path.write_bytes(encode_trace(report, [report.batches], range(len(report.batches))))
    return path


@pytest.mark.parametrize(
    ("changes", "mode", "pays"),
    [
        pytest.param({}, "ultraep", False, id="cheap plans even out the ranks"),
        # In the next three cases, advice that knows only the cost of a copy assumes a cheap plan for every batch.
        pytest.param({"costs": replace(COSTS, plan=10_000), "prefetch": False}, "ultraep", True, id="costly plans"),
        pytest.param({"route": "table", "prefetch": False}, "ultraep", True, id="never a plan"),
        pytest.param({"costs": replace(COSTS, read=10_000), "domain_size": 2}, "ultraep", False, id="memory-bound"),
        pytest.param({"route": "plan", "domain_size": 2}, "observe", True, id="observed, in small domains"),
        pytest.param({"num_redundant": 8, "domain_size": 2}, "ultraep", False, id="redundant experts"),
    ],
)
def test_the_advice_agrees_with_a_replay_of_the_servers_trace(replay, tmp_path, changes, mode, pays):
    report = report_after(granite_loads(), replace(SETTINGS, **changes), mode)
    advice = advice_for(report.batches.load(NUM_EXPERTS), report)

    trace = write_trace(report, tmp_path / "trace.safetensors")
    present = replay(trace)["policies"]["ultraep"]
    np.save(tmp_path / "older.npy", granite_loads()[:16])
    proposed = replay(trace, "--history", tmp_path / "older.npy")["policies"]["placement"]
    pays_in_replay = proposed["modelled_expert_speedup"] * 0.98 >= present["modelled_expert_speedup"]
    assert advice.pays == pays_in_replay == pays
    # The advice judges only the newer half of the batches, and the replay judges them all.
    assert advice.modelled_imbalance_present == pytest.approx(present["imbalance"], abs=0.02)
    assert advice.modelled_imbalance_proposed == pytest.approx(proposed["imbalance"], abs=0.04)


def test_the_advice_counts_min_tokens_in_tokens_and_not_in_pairs():
    """Padding can lift a small batch over the server's threshold. Like a replay, the advice sees only its real load."""
    loads = granite_loads()
    report = report_after(loads, SETTINGS)
    min_tokens = 2 * int(loads.sum(2).max()) // SETTINGS.top_k
    assert min_tokens < loads.sum(2).min()
    info = replace(report.info, settings=replace(SETTINGS, min_tokens=min_tokens))
    assert not advice_for(loads, report).pays
    assert advice_for(loads, replace(report, info=info)).pays


def test_a_placement_pays_only_where_replicas_cannot_do_the_job():
    loads = np.load(GRANITE).astype(np.int32)
    reports = [report_after(loads[:1], ResolvedSettings(8, 2, domain_size)) for domain_size in (2, 8)]
    assert [advice_for(loads, report).pays for report in reports] == [True, False]


def test_batches_without_load_give_no_advice():
    loads = granite_loads()
    report = report_after(loads[:1], SETTINGS)
    loads[3:] = 0
    with pytest.raises(ValueError, match="too few batches have had load"):
        advice_for(loads, report)


@pytest.mark.parametrize("route", ["auto", "plan", "table"])
def test_the_settings_survive_a_trace(tmp_path, route):
    costs = Costs(copy=7, read=1 / 3, plan=2 / 3, window=10 / 7, window_per_load=0.1 + 0.2, relay=False)
    costs = replace(costs, plan_fixed=1 / 7, shared_per_load=1 / 9, shared_min_load=2048, min_window_load=2.5)
    settings = ResolvedSettings(4, 3, 2, costs, prefetch=False, num_redundant=4, top_k=8, min_tokens=65, route=route)
    report = report_after(granite_loads()[:2], settings)
    assert read_trace(write_trace(report, tmp_path / "trace.safetensors")).recording.settings == settings

    # A new field must get a value above, and so a place in the trace, unless only a running server reads it.
    only_for_servers = {"is_min_tokens_given", "pair_seconds", "overlap", "copy_seconds"}
    only_for_servers |= {"adapts", "has_control", "rank_speed", "expert_overhead_seconds"}
    only_for_servers |= {"router_group_size", "has_gathered_ids", "agreeing_buckets", "agreement", "waterfill_per_load"}
    left_at_default = {
        field.name
        for instance in (settings, costs)
        for field in fields(instance)
        if getattr(instance, field.name) == field.default
    }
    assert left_at_default - {"route"} == only_for_servers
