"""What release 0.1 stored still opens, and what it named is still there."""

import json
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.numpy

from tests.support.answers import assert_same_answers
from tests.support.serving import GRANITE, STRICT, balanced, tiny
from ultraep_vllm.cli import main
from ultraep_vllm.placement import Placement
from ultraep_vllm.traces import read_trace

RELEASED = Path(__file__).parent / "0.1"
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


def test_the_trace_opens_whole():
    trace, stored = (
        read_trace(RELEASED / "trace.safetensors"),
        safetensors.numpy.load_file(RELEASED / "trace.safetensors"),
    )
    np.testing.assert_array_equal(np.concatenate(list(trace.chunks())), stored["load"])
    np.testing.assert_array_equal(trace.recording.home, stored["home"])
    assert (trace.recording.model, trace.recording.ranks, trace.recording.costs.copy) == (GRANITE, 2, 7)


def test_replay_keeps_its_fields_and_its_counted_figures(capsys):
    assert main(["replay", str(RELEASED / "trace.safetensors"), "--json"]) == 0
    now, then = json.loads(capsys.readouterr().out), json.loads((RELEASED / "replay.json").read_text())
    assert set(fields(then, "")) <= set(fields(now, ""))
    for name in ("steps", "layers", "experts", "ranks", "domain_size", "slots", "copy_cost"):
        assert now[name] == then[name]
    for name, policy in then["policies"].items():
        assert now["policies"][name]["slot_bytes"] == policy["slot_bytes"]
        assert now["policies"][name]["imbalance"] == pytest.approx(policy["imbalance"], abs=1e-3)


def test_the_placement_opens_whole():
    placement = Placement.load(RELEASED / "placement.json")
    placement.check_fits(layers=24, experts=32, ranks=2, model=GRANITE)
    assert json.loads(placement.dumps()) == json.loads((RELEASED / "placement.json").read_text())


def test_a_server_takes_the_placement_and_has_every_field_and_metric():
    model, path = tiny(experts=32, top_k=8, layers=24), RELEASED / "placement.json"
    flags, settings = ("-tp", 2, "--served-model-name", GRANITE), STRICT | {"placement": str(path)}
    with balanced(model.path, *flags, settings=settings) as server:
        server.model = GRANITE
        for expected in model.references[2:4] * 4:
            assert_same_answers(server, [expected])
        replies = [
            (route, server.get(route.replace("N", str(layer))).json())
            for route in ROUTES
            for layer in range(4 if "N" in route else 1)
        ]
        metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    found = {field for route, reply in replies for field in fields(reply, route)}
    found |= {line.split()[2] for line in metrics if line.startswith("# TYPE")}
    assert set((RELEASED / "names.txt").read_text().split()) - found == set()
    homes = [reply["expert_home"] for route, reply in replies if route == "layers/N"]
    assert homes == json.loads(path.read_text())["home"][:4]
