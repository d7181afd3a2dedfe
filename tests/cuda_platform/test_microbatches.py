"""llm-d's two commands, with `--enable-dbo`, in vLLM's real engine and in its own threads for the microbatches."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from testbed import gpu
from testbed.cuda_platform.models import LAYERS, TOP_K, tiny_model
from testbed.gpu.torch_cuda import enqueue
from testbed.gpu.torch_streams import spend
from tests.cuda_platform.kernels import BALANCED
from ultraep_vllm.balancer import balancer, calibration, tuning
from ultraep_vllm.vllm_compat.patching import wrap

BUDGET, READ, PLAN, ATTENTION_SECONDS = 128, 40, 100, 1000
COMMON = [
    *(*BALANCED, "--moe-balancer-config.kernels", "triton", "-ep", "-dp", 2, "--enable-dbo"),
    *("--max-model-len", 256, "--max-num-batched-tokens", BUDGET),
]
DECODE = [
    *("--all2all-backend", "deepep_low_latency"),
    *("-cc.decode_cudagraph_capture_request_sizes", [BUDGET], "-cc.prefill_cudagraph_capture_token_sizes", [64]),
]
PREFILL = ["--all2all-backend", "deepep_high_throughput", "--dbo-prefill-token-threshold", 100, "--enable-eplb"]


def serve(arguments, steps, read=0, plan=0):
    """`steps` gives each step's new requests on each engine: their number, their prompts' tokens and their answers'."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    from testbed.cuda_platform import experts
    from testbed.cuda_platform.engine import Engine

    def note_sent(route, *args):
        ids = route(*args)
        enqueue(lambda: sent.append(ids.clone()))
        return ids

    sent = []
    wrap(balancer.Balancer, "remap", note_sent)
    experts.replace_tritons()
    wrap(TritonAttentionImpl, "forward", lambda run, *args, **kw: enqueue(lambda: spend(ATTENTION_SECONDS)))
    wrap(calibration.OverlapStopwatch, "__init__", lambda init, gaps, device: init(gaps, torch.device("cuda")))
    tuning._read_seconds = lambda *_: read * experts.PAIR_SECONDS
    calibration.time_repeatedly = lambda *_: plan * experts.PAIR_SECONDS
    engine, replays, seen = Engine(arguments), [], []
    wrap(gpu.installed().queue, "replay", lambda replay, *args: replays.append(1) or replay(*args))
    recorder = engine.worker.ultraep.balancers[0].remapper.recorder
    for requests, *tokens in steps:
        for log in (replays, experts.routed, sent, experts.served):
            log.clear()
        for _ in range(requests):
            engine.add_request(*tokens)
        engine.step()
        logs = {"routed": list(experts.routed), "sent": list(sent), "served": list(experts.served)}
        seen.append(SimpleNamespace(**logs, replays=len(replays), report=recorder.report(None)))
    return SimpleNamespace(steps=seen, setup=engine.worker.ultraep.info, capacity=recorder.layout_state.capacity)


def pairs_in_banks(ranks, step):
    """For each microbatch, its pairs in each bank of slots. Every pair must have met its own expert's weights, once."""
    steps, capacity, experts = [rank.steps[step] for rank in ranks], ranks[0].capacity, ranks[0].setup.num_experts
    microbatches = len(steps[0].routed) // LAYERS
    in_banks = torch.zeros(microbatches, capacity.num_banks, dtype=torch.int64)
    for turn in range(LAYERS * microbatches):
        layer, microbatch = divmod(turn, microbatches)
        chosen, sent = (torch.cat([getattr(seen, log)[turn] for seen in steps]) for log in ("routed", "sent"))
        found = torch.zeros(chosen.shape)
        for rank, (_, marks) in enumerate(seen.served[turn] for seen in steps):  # pairs arrive in the order sent
            found[sent // capacity.num_local_experts == rank] = marks[marks != 0]
        assert found.any()
        assert found.tolist() == (1 + layer * experts + chosen).where(chosen >= 0, 0).tolist()
        slot = sent[sent >= 0] % capacity.num_local_experts - capacity.num_static
        in_banks[microbatch] += (slot[slot >= 0] // capacity.num_slots).bincount(minlength=capacity.num_banks)
    return in_banks


@pytest.fixture(scope="module")
def decode(machines, tmp_path_factory):
    """A prompt of 60 tokens, and then five steps of a full batch. No batch reaches the usual threshold."""
    shape = {"hidden_size": 2048, "moe_intermediate_size": 32, "num_experts": 16}  # DeepEP takes no narrower model
    model = tiny_model(tmp_path_factory.mktemp("model"), **shape)
    steps = [(1, 60, 1), (BUDGET, 1, 5), *[(0,)] * 4]
    return machines["sm_90"].run(serve, [model, *COMMON, *DECODE], steps, READ, PLAN, ranks=2)


def test_a_decode_instance_gets_a_threshold_that_its_microbatches_reach(decode):
    for setup in (rank.setup for rank in decode):
        assert (setup.mover, setup.settings.costs.window) == ("ultraep", ATTENTION_SECONDS)
        assert setup.settings.min_tokens == 80 < BUDGET < 2 * BUDGET < READ * setup.num_experts / TOP_K


def test_both_microbatches_of_a_replayed_decode_use_prefetched_replicas_in_their_own_banks(decode):
    used = [pairs_in_banks(decode, step) for step in range(1, 6)]
    # The first step has the prompts, unsplit, and a forecast is two batches old.
    assert [(banks > 0).tolist() for banks in used[3:]] == [[[True, False], [False, True]]] * 2
    for rank in decode:
        assert [step.replays for step in rank.steps[1:]] == [0, 1, 1, 1, 1]
        report = rank.steps[-1].report
        assert report.totals.expert_load.sum(1).tolist() == [4 * 2 * BUDGET * TOP_K] * LAYERS
        assert not report.batches.is_planned.any()
        assert not report.batches.is_on_demand[:, 1:].any()


def test_an_unsplit_batch_of_that_size_runs_in_pieces_and_stays_small(decode):
    assert pairs_in_banks(decode, 0).tolist() == [[0, 0]]
    for first in (rank.steps[0] for rank in decode):
        assert (first.replays, first.report.skipped_small) == (LAYERS + 1, 1)


@pytest.mark.parametrize("redundant", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_a_prefill_instance_plans_each_microbatch_and_an_unsplit_batch(machines, models, redundant):
    """The redundant experts are the two hottest, and leave the slots nothing to do."""
    arguments = [models["bf16"], *COMMON, *PREFILL, "--eplb-config.num_redundant_experts", redundant]
    ranks = machines["sm_90"].run(serve, arguments, [(1, BUDGET, 1), (1, 110, 1), (1, 60, 1)], ranks=2)
    used = [(pairs_in_banks(ranks, step) > 0).tolist() for step in range(3)]
    first, second = [not redundant, False], [False, not redundant]
    assert used == [[first, second], [first, second], [first]]
    batches = ranks[0].steps[-1].report.batches
    assert batches.is_planned.tolist() == [[True] * LAYERS] * 5
    assert np.ptp(batches.pairs.sum(3), axis=2).max() <= 2
