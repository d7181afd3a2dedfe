"""The routing kernels' times under graph replay, beside their targets on an H100."""

from functools import partial

import torch

from benchmarks.gpu_check.bench import Bench, Figures, at_most
from benchmarks.plan_cost import KINDS, plan_times
from benchmarks.scoring import COPY_COST
from benchmarks.workloads import zipf_loads
from ultraep_kernels.planner import bind_plans
from ultraep_kernels.route_home import bind_route_home
from ultraep_vllm.runtime.layout import Layout
from ultraep_vllm.runtime.recorder import Recorder
from ultraep_vllm.runtime.routing import Router
from ultraep_vllm.runtime.tuning import Tuning

SLOTS = 2


def measure(bench: Bench) -> Figures:
    model, device, ranks, tokens = bench.model("deepseek-v3"), bench.device, bench.size(64, 2), bench.size(8192, 64)
    layout, cost = Layout.linear(model.experts, ranks, SLOTS), COPY_COST // ranks
    chance = torch.tensor(zipf_loads(ranks, model.experts, 1.5, 0, top_k=model.top_k).sum(0), device=device) + 1.0
    ids = chance.expand(tokens, -1).multinomial(model.top_k).int()
    sizes = {"layers": model.layers, "device": device, "backend": "triton"}
    router = Router(layout, Tuning(cost, 1, 1, 1, ranks), rank=1, max_pairs=ids.numel(), **sizes)
    recorder, out = Recorder(layout, **sizes), torch.empty_like(ids)
    record = recorder.bind(router)
    route_home = bind_route_home(
        router.positions[0], homes=layout.homes, slots=SLOTS, calls=recorder.skipped[0], backend="triton"
    )

    def count_and_reroute(is_spread: bool) -> None:
        router.count(0, ids, None, (lambda counts, summed: None) if is_spread else None)
        router.reroute(0, ids, out)

    def refill_and_record() -> None:
        router.load.copy_(loads)
        record()

    router.count(0, ids, None, lambda counts, summed: summed.copy_(counts))
    router.plan(0)
    loads = router.load[0].repeat(model.layers, 1)
    plans = plan_times(ranks, model.experts, SLOTS, device, "triton", bench.microseconds)
    return {
        "setup": f"{ranks} ranks, {model.experts} experts, {SLOTS} slots, {tokens} x {model.top_k} ids; microseconds",
        **{f"plan, {kind}": at_most(35, time) for kind, time in zip(KINDS, plans, strict=True)},
        "count and reroute": at_most(20, bench.microseconds(partial(count_and_reroute, False))),
        "count and reroute, spread": at_most(20, bench.microseconds(partial(count_and_reroute, True))),
        "route home, 64 tokens": bench.microseconds(partial(route_home, ids[:64], out[:64])),
        f"record {model.layers} layers, with one small copy": bench.microseconds(refill_and_record),
        f"predict {model.layers} layers": bench.microseconds(
            bind_plans(loads, router.predicted, cost, ranks, "triton")
        ),
    }
