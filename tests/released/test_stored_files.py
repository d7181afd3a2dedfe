"""What earlier releases stored still opens, and what they named is still there."""

import json
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.numpy

from testbed import faults
from testbed.answers import assert_same_answers
from testbed.serving import GRANITE, STRICT, balanced, eplb_config, homes, tiny
from ultraep_vllm.cli.main import main
from ultraep_vllm.placement.file import Placement
from ultraep_vllm.traces import read_trace

FIRST, SECOND = (Path(__file__).parent / name for name in ("0.1", "60df0e6"))
ROUTES = ("history", "layers/N", "layers/N/plan", "placement", "ranks", "stats")


def fields(value, path):
    """The path of every field, as `names.txt` writes them."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield f"{path}.{name}"
            yield from fields(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for each in value:
            yield from fields(each, f"{path}[]")


@pytest.mark.parametrize(("release", "copy_cost", "redundant"), [(FIRST, 7, 0), (SECOND, 11, 2)])
def test_the_trace_opens_whole(release, copy_cost, redundant):
    trace = read_trace(release / "trace.safetensors")
    stored, recording = safetensors.numpy.load_file(release / "trace.safetensors"), trace.recording
    np.testing.assert_array_equal(np.concatenate(list(trace.chunks())), stored["load"])
    np.testing.assert_array_equal(recording.home, stored["home"])
    np.testing.assert_array_equal(list(recording.layouts), stored.get("layout_starts", []))
    np.testing.assert_array_equal(list(recording.layouts.values()), stored.get("layouts", []))
    assert (recording.model, recording.settings.num_ranks, recording.settings.route) == (GRANITE, 2, "plan")
    assert (recording.settings.costs.copy, recording.settings.num_redundant, recording.can_rearrange) == (
        copy_cost,
        redundant,
        redundant > 0,
    )
    costs = recording.settings.costs
    assert costs.plan_fixed == costs.shared_per_load == costs.shared_min_load == 0


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_replay_keeps_its_fields_and_its_counted_figures(release, capsys):
    assert main(["replay", str(release / "trace.safetensors"), "--json"]) == 0
    now, then = json.loads(capsys.readouterr().out), json.loads((release / "replay.json").read_text())
    assert set(fields(then, "")) <= set(fields(now, ""))
    for name in ("steps", "layers", "experts", "ranks", "domain_size", "slots", "copy_cost"):
        assert now[name] == then[name]
    # The changelog has the upgrade step for EPLB's memory, and for its schedule and the placement's.
    for name in ("none", "ultraep", "placement"):
        assert now["policies"][name]["slot_bytes"] == then["policies"][name]["slot_bytes"]
    for name in ("none", "ultraep"):
        assert now["policies"][name]["imbalance"] == pytest.approx(then["policies"][name]["imbalance"], abs=1e-3)


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_the_placement_opens_whole(release):
    placement = Placement.load(release / "placement.json")
    placement.check_fits(num_layers=24, num_experts=32, num_ranks=2, model=GRANITE)
    assert json.loads(placement.dumps()) == json.loads((release / "placement.json").read_text())


def names_served(server, layers):
    replies = [
        (route, server.get(route.replace("N", str(layer))).json())
        for route in ROUTES
        for layer in range(layers if "N" in route else 1)
    ]
    metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    found = {field for route, reply in replies for field in fields(reply, route)}
    return found | {line.split()[2] for line in metrics if line.startswith("# TYPE")}


def test_a_server_takes_the_placement_and_has_every_field_and_metric():
    model, path = tiny(experts=32, top_k=8, layers=24), FIRST / "placement.json"
    flags, settings = ("-tp", 2, "--served-model-name", GRANITE), STRICT | {"placement": str(path)}
    with balanced(model.path, *flags, settings=settings) as server:
        server.model = GRANITE
        for expected in model.references[2:4] * 4:
            assert_same_answers(server, [expected])
        assert set((FIRST / "names.txt").read_text().split()) - names_served(server, 4) == set()
        assert [list(layer) for layer in homes(server)] == json.loads(path.read_text())["home"]
        assert server.stats()["measured"]["layout_saved_share"] != 0


def test_a_server_whose_experts_move_has_every_field_and_metric():
    model = tiny("qwen3_moe", experts=16, top_k=4)
    flags = "-tp", 2, "--no-enable-prefix-caching", *eplb_config(step_interval=3), *faults.EXTENSION
    with balanced(model.path, *flags, env=faults.RESTLESS) as server:
        for expected in model.references[2:4] * 4:
            assert_same_answers(server, [expected])
        assert set((SECOND / "names.txt").read_text().split()) - names_served(server, 3) == set()
