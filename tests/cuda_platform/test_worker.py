"""The balancer in vLLM's real GPU worker and model runner, from their start to batches in and out of CUDA graphs."""

import collections
import itertools
import os
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from testbed import gpu
from testbed.cuda_platform.models import EXPERTS, LAYERS, TOP_K, tiny_model
from tests.cuda_platform.kernels import BALANCED
from ultraep_vllm.balancer import calibration
from ultraep_vllm.balancer import cuda_graphs as graphs
from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.balancer.routes import size_class
from ultraep_vllm.vllm_compat.patching import wrap

CAPTURED = 128
COMMON = [
    *(*BALANCED, "--moe-balancer-config.kernels", "triton", "-ep", "--max-model-len", 256),
    *("--max-num-batched-tokens", 256, "--max-num-seqs", 2, "-cc.prefill_cudagraph_capture_token_sizes", [2, CAPTURED]),
]
GIVEN = ("--moe-balancer-config.copy_cost", 1, "--moe-balancer-config.min_tokens", 64)
GIVEN += ("--moe-balancer-config.route", "plan", "--moe-balancer-config.overlap", 1)
SWAP = ("--moe-balancer-config.expert_kernel", "balancer")  # test_self_routing.py has the default
BREAKABLE = (("VLLM_USE_BREAKABLE_CUDAGRAPH", "1"),)
FULL = ("-cc.mode", 0, "-cc.cudagraph_mode", "FULL")
AGREE, SUM = [("broadcast", torch.int32), ("broadcast", torch.float32)], [("all_reduce", torch.int32)]


class Setup(NamedTuple):
    gpu: str
    arguments: tuple
    kernel: str
    collectives: list  # the balancer's, in each layer of a planned batch
    prefill_graphs: int = LAYERS + 1  # a cut at each attention layer
    environment: tuple = ()


# Without other flags vLLM compiles the model in pieces, and on Blackwell its all-to-all is FlashInfer's.
SETUPS = {
    "sm_90 tp compiled": Setup("sm_90", ("-tp", 2), "FlashInferCuteDSLSm90Experts", AGREE),
    "sm_90 dp breakable": Setup("sm_90", ("-dp", 2), "FlashInferCuteDSLSm90Experts", [], environment=BREAKABLE),
    "sm_100 dp compiled": Setup("sm_100", ("-dp", 2), "TrtLlmBf16ExpertsModular", SUM),
    "sm_100 tp full": Setup(
        "sm_100", ("-tp", 2, *FULL, *GIVEN, *SWAP), "TrtLlmBf16ExpertsModular", AGREE, prefill_graphs=1
    ),
}


class Batch(NamedTuple):
    prompts: tuple[int, int]  # the tokens of each data-parallel engine's new request; a lone engine gets the first
    is_replayed: bool
    is_planned: bool = True


BATCHES = [
    Batch((200, 150), is_replayed=False),
    Batch((100, 90), is_replayed=True),
    Batch((CAPTURED, 0), is_replayed=True),
    Batch((140, 0), is_replayed=False),
    Batch((70, 110), is_replayed=True),
    Batch((0, 0), is_replayed=True, is_planned=False),  # a decode, of the requests before it
]


def serve(arguments, environment):
    """What one rank saw at start and in each batch."""
    from vllm.compilation.counter import compilation_counter

    from testbed.cuda_platform import experts, nccl
    from testbed.cuda_platform.engine import Engine

    os.environ.update(environment)
    calibration.line_under = lambda points: (100, 0)  # Every prefetch is hidden, whatever this machine's speed.
    engine, stand_in, calls = Engine(arguments), gpu.installed(), collections.Counter()
    for owner, name in ((Balancer, "remap"), (stand_in.queue, "replay")):
        wrap(owner, name, lambda call, *args, name=name: calls.update([name]) or call(*args))
    (balancer,), layer = engine.worker.ultraep.balancers, engine.worker.ultraep.loading.layers[0]
    seen = SimpleNamespace(
        kernel=type(layer.quant_method.moe_kernel.fused_experts).__name__,
        traced=compilation_counter.num_graphs_seen,
        settings=balancer.remapper.recorder.settings,
        rows=balancer.slots.store.layout_state.capacity.num_local_experts,
        pair_seconds=experts.PAIR_SECONDS,
        counters=balancer.remapper.recorder.report(None),
        batches=[],
    )
    for batch, following in itertools.pairwise([*BATCHES, BATCHES[0]]):
        for log in (calls, stand_in.launches, nccl.calls, experts.served):
            log.clear()
        if tokens := batch.prompts[engine.worker.parallel_config.data_parallel_rank]:
            engine.add_request(tokens, new_tokens=1 if following.is_planned else 2)
        engine.step()
        seen.batches.append(
            SimpleNamespace(
                unfinished=len(stand_in.queue.pending),
                calls=calls.copy(),
                launches=stand_in.launches.copy(),
                collectives=collections.Counter(nccl.calls),
                routed=experts.routed[-LAYERS:],
                served=list(experts.served),
                counters=balancer.remapper.recorder.report(None),
            )
        )
    return seen


@pytest.fixture(scope="module", params=SETUPS)
def run(request, machines, tmp_path_factory):
    """The model has a shared expert, which vLLM runs on a side stream of its own."""
    setup, model = (
        SETUPS[request.param],
        tiny_model(tmp_path_factory.mktemp("model"), shared_expert_intermediate_size=256),
    )
    ranks = machines[setup.gpu].run(serve, [model, *COMMON, *setup.arguments], setup.environment, ranks=2)
    return SimpleNamespace(name=request.param, setup=setup, ranks=ranks, engines=2 if "-dp" in setup.arguments else 1)


def each_batch(run):
    """The batch, and what each rank saw of it."""
    return zip(BATCHES, zip(*(rank.batches for rank in run.ranks), strict=True), strict=True)


def is_captured_size(run, batch):
    """Whether the batch is in the same bucket as a captured prefill."""
    num_pairs = TOP_K * sum(batch.prompts[: run.engines])
    return batch.is_replayed or size_class(num_pairs) == size_class(TOP_K * CAPTURED * run.engines)


def routers_choice(run, ranks, layer):
    """[tokens, top_k] over the engines, without padding. Under tensor parallelism the first rank's router decides."""
    ids = torch.cat([rank.routed[layer] for rank in ranks[: run.engines]])
    return ids[ids[:, 0] >= 0]


def test_vllm_starts_on_its_default_kernel_and_traces_the_model_in_one_graph(run):
    for rank in run.ranks:
        assert (rank.kernel, rank.traced) == (run.setup.kernel, int("compiled" in run.name))


def test_the_expert_kernel_is_timed_once_it_is_tuned_unless_both_settings_are_given(run):
    for rank in run.ranks:
        assert (rank.settings.costs.pair_seconds == rank.pair_seconds) == (GIVEN[0] not in run.setup.arguments)
        assert (rank.settings.costs.planner_copy, rank.settings.min_tokens) == (1, 64)


def test_a_replay_runs_none_of_the_balancers_python(run):
    for batch, ranks in each_batch(run):
        replays = run.setup.prefill_graphs if batch.is_planned else 1
        assert [rank.calls for rank in ranks] == [{"replay": replays} if batch.is_replayed else {"remap": LAYERS}] * 2


def test_the_counters_forget_the_warm_up_and_see_each_batch_once(run):
    load, planned, skipped = np.zeros((LAYERS, EXPERTS), int), 0, 0
    for counters in (rank.counters for rank in run.ranks):
        assert counters.totals.batches.sum() == counters.totals.expert_load.sum() == counters.skipped_small == 0
    for batch, ranks in each_batch(run):
        planned, skipped = planned + batch.is_planned, skipped + (not batch.is_planned)
        for layer in range(LAYERS) if batch.is_planned else ():
            load[layer] += np.bincount(routers_choice(run, ranks, layer).flatten(), minlength=EXPERTS)
        for counters in (rank.counters for rank in ranks):
            assert (counters.totals.batches.tolist(), counters.skipped_small) == ([planned] * LAYERS, skipped)
            assert counters.totals.expert_load.tolist() == load.tolist()
    assert load.sum(1).tolist() == [TOP_K * sum(sum(batch.prompts[: run.engines]) for batch in BATCHES)] * LAYERS


def test_each_pair_reaches_the_expert_kernel_once_in_a_row_that_holds_its_expert(run):
    rows = run.ranks[0].rows
    for batch, ranks in each_batch(run):
        for layer in range(LAYERS):
            ids, marks = zip(*(rank.served[layer] for rank in ranks), strict=True)
            found, expected = sum(marks), 1 + layer * EXPERTS + routers_choice(run, ranks, layer)
            assert len(expected)
            assert found[found.any(1)].tolist() == expected.tolist()
            in_slots = sum(int(((rank_ids >= 0) & (rank_ids % rows >= EXPERTS // 2)).sum()) for rank_ids in ids)
            assert (in_slots > 0) == batch.is_planned


def test_replays_prefetch_and_a_batch_leaves_only_the_next_ones_first_prefetch_running(run):
    prefetches = [0]
    for batch, ranks in each_batch(run):
        for rank in ranks:
            # Each layer has an on-demand copy. Only between the layers of a full graph does the kernel prefetch too.
            is_full_graph = batch.is_replayed and run.setup.prefill_graphs == 1
            # Under route "auto", a captured size launches the lookup and its copy as well as the plan.
            is_switched = batch.is_planned and GIVEN[0] not in run.setup.arguments and is_captured_size(run, batch)
            num_copies = LAYERS * (1 + is_switched) + (LAYERS - 1) * is_full_graph
            assert rank.launches["weight_copy_kernel"] == num_copies * batch.is_planned
            assert rank.launches["lookup_kernel"] == LAYERS * (is_switched or not batch.is_planned)
            assert bool(rank.unfinished) == batch.is_planned
        prefetches.append(ranks[0].counters.totals.prefetches.sum())
    # A forecast is at least two batches old, and for their size.
    assert (np.diff(prefetches)[[0, 1, 4, 5]] > 0).tolist() == [False, False, True, False]


def test_the_balancers_collectives_go_through_nccl_in_replays_too(run):
    """Ranks with the same tokens take the first one's routing, and those on an all-to-all sum their counts."""
    for batch, ranks in each_batch(run):
        for rank in ranks:
            # vLLM gathers batches of unequal sizes with broadcasts of its own.
            for collective in SUM if run.engines > 1 else AGREE + SUM:
                # The counts of all layers are also summed once, after a large batch and after the first small one.
                in_layers = LAYERS * (collective in run.setup.collectives) * batch.is_planned
                expected = in_layers + (collective in SUM)
                assert rank.collectives[collective] == expected


def start_without_the_graph_hooks(arguments):
    from testbed.cuda_platform.engine import Engine

    os.environ.update(BREAKABLE)
    graphs._install_hooks = lambda graph_class: None
    with pytest.raises(gpu.CudaError, match="no capture is under way") as raised:  # vLLM ends it again as it unwinds
        Engine(arguments)
    assert raised.value.__context__.name == "STREAM_CAPTURE_UNJOINED"


def test_without_the_graph_hooks_vllms_capture_is_refused(machines, models):
    machines["sm_90"].run(start_without_the_graph_hooks, [models["bf16"], *COMMON, "-tp", 2], ranks=2)
