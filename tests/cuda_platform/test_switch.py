"""In prefills that vLLM has captured, the route follows the traffic."""

import collections

import pytest
import torch

from testbed.cuda_platform.models import EXPERTS, LAYERS
from tests.cuda_platform.test_worker import AGREE, CAPTURED, COMMON, FULL, SUM
from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.vllm_compat.patching import wrap

SETTINGS = {"min_tokens": 64, "overlap": 1, "rehome": "false", "adapt": "false"}
COPY_COST = "--moe-balancer-config.copy_cost"
# The hottest expert of each batch.
STEADY, SHIFTING, STEADY_AGAIN = [0] * 18, [(5 * step) % EXPERTS for step in range(1, 11)], [0] * 28


def serve(arguments):
    """For each batch: its record, the balancer's collectives, and whether each pair reached its own expert."""
    from testbed.cuda_platform import experts, nccl
    from testbed.cuda_platform.engine import Engine

    engine, eager_layers = Engine(arguments), []
    wrap(Balancer, "remap", lambda remap, *args: eager_layers.append(args[1]) or remap(*args))
    collectives, routed, marks = [], [], []
    for experts.Traffic.hottest_expert in STEADY + SHIFTING + STEADY_AGAIN:
        nccl.calls.clear()
        experts.served.clear()
        engine.add_request(CAPTURED, new_tokens=1)
        engine.step()
        collectives.append(collections.Counter(nccl.calls))
        routed.append(torch.stack(experts.routed[-LAYERS:]))
        marks.append(torch.stack([mark for _, mark in experts.served]))
    assert eager_layers == []
    batches = engine.worker.ultraep.balancers[0].remapper.recorder.report(None).batches
    return batches, collectives, torch.stack(routed), torch.stack(marks)


@pytest.mark.parametrize(
    ("flags", "in_each_layer"),
    [pytest.param(("-dp", 2, COPY_COST, 64), SUM, marks=pytest.mark.slow), (("-tp", 2, *FULL, COPY_COST, 40), AGREE)],
    ids=["dp in pieces", "tp in one graph"],
)
def test_a_captured_prefill_is_planned_while_the_traffic_shifts_and_only_then(machines, models, flags, in_each_layer):
    settings = [word for name, value in SETTINGS.items() for word in (f"--moe-balancer-config.{name}", value)]
    arguments = [models["bf16"], *COMMON, *flags, *settings]
    all_batches, all_collectives, routed, marks = zip(*machines["sm_100"].run(serve, arguments, ranks=2), strict=True)

    planned = all_batches[0].is_planned
    assert planned.tolist() == all_batches[1].is_planned.tolist()
    assert not planned[len(STEADY) - 1].any()
    assert planned[len(STEADY + SHIFTING) - 1].any()
    assert not planned[-1].any()
    assert all_batches[0].in_slots(all_batches[0].pairs)[-1].any()

    # The collectives are the same on both routes and on both ranks.
    counts = {step[collective] for steps in all_collectives for step in steps for collective in in_each_layer}
    assert counts == {LAYERS + (in_each_layer == SUM)}
    chosen = torch.cat(routed, 2) if "-dp" in flags else routed[0]
    found = sum(marks)
    expected = 1 + torch.arange(LAYERS)[:, None, None] * EXPERTS + chosen
    assert found[found.any(3)].tolist() == expected.flatten(0, 2).tolist()
