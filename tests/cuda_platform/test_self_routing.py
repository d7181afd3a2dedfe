"""vLLM's kernels that route by themselves: when they stay, and that each pair then reaches its expert."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from testbed.cuda_platform.models import EXPERTS, LAYERS
from tests.cuda_platform.kernels import BALANCED, KEEPING, SETUPS, expected_kernels
from tests.cuda_platform.recipes import RECIPES
from tests.cuda_platform.test_worker import COMMON
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.common.report import KernelTiming

MIN_TOKENS = 16
GIVEN = [f"--moe-balancer-config.{setting}" for setting in ("copy_cost=1", "overlap=1", f"min_tokens={MIN_TOKENS}")]
MONOLITHIC, MODULAR = "TrtLlmBf16ExpertsMonolithic", "TrtLlmBf16ExpertsModular"


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """A bf16 DeepSeek-V3 whose 32 experts are in 8 groups."""
    return replace(RECIPES[0].checkpoint.shrunk(), form="bf16").write(tmp_path_factory.mktemp("grouped") / "model")


def serve(arguments):
    """Batches in and out of graphs, while experts move. Returns the report, and how many ran on each form."""
    from testbed.cuda_platform import experts
    from testbed.cuda_platform.engine import Engine
    from ultraep_vllm.placement.rebalance_policy import RebalancePolicy

    RebalancePolicy.rearranged = lambda self, summary, current: np.roll(current, 3, (1, 2))
    engine = Engine(arguments)
    ultraep = engine.worker.ultraep
    seen = []
    while ultraep.loading.layout_state.layout.version.min() < 2 or len(seen) % 3:
        experts.served.clear()
        experts.routed.clear()
        num_tokens = [100, 2, 5][len(seen) % 3]
        engine.add_request(num_tokens, new_tokens=1)
        engine.step()
        seen.append((num_tokens, len(experts.routed)))
        assert len(seen) < 200
    return seen, ultraep.info.expert_kernels, ultraep.balancers[0].remapper.recorder.load_summary().batches


@pytest.mark.parametrize("setup", ["tp", pytest.param("gather", marks=pytest.mark.slow)])
def test_only_batches_that_use_replicas_run_the_router_apart(machines, models, setup):
    eplb = "--eplb-config", '{"step_interval": 3, "use_async": false}'
    line = [models["bf16"], *COMMON, *GIVEN, *SETUPS[setup], *eplb, "--moe-balancer-config.adapt=false"]
    line += ["--moe-balancer-config.min_tokens=64"]
    (seen, (choice,), num_batches), _ = machines["sm_100"].run(serve, line, ranks=2)
    assert {(size, routers) for size, routers in seen if size != 5} == {(100, LAYERS), (2, 0)}
    assert (choice.vllm, choice.without_replicas, choice.with_replicas) == (MONOLITHIC, MONOLITHIC, MODULAR)
    assert num_batches > 1


@torch.inference_mode()
def route_while_experts_move(arguments, is_layout_only):
    """Each pair must reach the weights of the expert that the unpermuted logits and bias choose, and be counted."""
    from vllm.distributed import get_ep_group
    from vllm.forward_context import set_forward_context

    from testbed.cuda_platform import experts, workers
    from ultraep_vllm.distributed.relayout import move_static_experts
    from ultraep_vllm.plugin.layers import kernel_choice

    why_unusable = (lambda kernel: "is ruled out") if is_layout_only else kernel_choice.why_unusable
    with (
        workers.started(workers.engine_config(arguments)) as worker,
        mock.patch.object(kernel_choice, "why_unusable", why_unusable),
    ):
        worker.load_model()
    layer, store, (balancer,) = worker.ultraep.loading.layers[0], worker.ultraep.loading.store, worker.ultraep.balancers
    state, settings = store.layout_state, balancer.remapper.recorder.settings
    num_experts, group_size = state.num_experts, settings.router_group_size
    generator = torch.Generator().manual_seed(0)
    for num_tokens in (MIN_TOKENS - 1, 4 * MIN_TOKENS if is_layout_only else 3):
        if layer.e_score_correction_bias is not None:
            layer.e_score_correction_bias.data.copy_(torch.randn(num_experts, generator=generator) / 4)
        old = state.layout.physical_to_logical
        new = np.roll(old.reshape(len(old), -1, group_size or num_experts), (3, 3), (1, 2)).reshape(old.shape)
        with store.rewriting(new):
            move_static_experts(store.tensors[0], old[0], new[0], get_ep_group().device_group)

        logits = torch.randn(num_tokens, num_experts, generator=generator)
        routing = layer.e_score_correction_bias, layer.top_k, layer.num_expert_group, layer.topk_group
        expected = experts.top_experts(logits, *routing)
        balancer.remapper.counters.clear()
        with set_forward_context(None, worker.vllm_config):
            layer.forward_monolithic(torch.zeros(num_tokens, layer.hidden_size, dtype=torch.bfloat16), logits)
        torch.cuda.synchronize()
        assert sum(store.group.gather(experts.served[-1][1])).tolist() == (1 + expected).tolist()
        counted = sum(store.group.gather(balancer.remapper.counters.pairs[int(num_tokens >= MIN_TOKENS), 0].clone()))
        load = expected.flatten().bincount(minlength=num_experts)
        assert counted[:, : new.shape[2]].tolist() == load[torch.tensor(new[0]).long()].tolist()
    return group_size, settings.route, settings.prefetch


def test_the_kernel_follows_the_layout_and_keeps_the_routers_groups(machines, models, grouped):
    line = [*SETUPS["tp"], *KEEPING, *GIVEN]
    run = machines["sm_100"].run
    assert run(route_while_experts_move, [grouped, *line], False, ranks=2)[0] == (4, "auto", True)
    assert run(route_while_experts_move, [models["bf16"], *line], True, ranks=2)[0] == (None, "table", False)


def make_both_forms(command_lines):
    """The form that takes ids, and the view without slots, must hold the store's own memory."""
    from testbed.cuda_platform import layers
    from tests.cuda_platform.test_replicas import reachable_tensors
    from ultraep_vllm.balancer.recorder import LoadRecorder
    from ultraep_vllm.balancer.remapper import ExpertRemapper
    from ultraep_vllm.common.settings import ResolvedSettings

    choices = []
    for arguments in command_lines:
        with layers.built(arguments) as (worker, (layer, _)):
            layers.load(layer)
            state = worker.ultraep.loading.layout_state
            remapper = ExpertRemapper(LoadRecorder(state, ResolvedSettings(2, state.capacity.num_slots, 2)))
            layer.bind([mock.Mock(remapper=remapper)], 0)
        stored = {tensor.data_ptr() for tensor in worker.ultraep.loading.store.tensors[0]}
        with_slots = (state.capacity.num_local_experts,)
        view = layer._self_routing._experts
        assert not hasattr(view, "local_num_experts") or with_slots not in {
            it.shape[:1] for it in reachable_tensors(view)
        }
        for kernel in filter(None, [view, layer._form_with_ids and layer._form_with_ids.fused_experts]):
            per_expert = [it for it in reachable_tensors(kernel) if it.shape[:1] in (with_slots, (EXPERTS // 2,))]
            assert {tensor.data_ptr() for tensor in per_expert} <= stored, arguments
        choices.append((layer.kernel_choice.without_replicas, layer.kernel_choice.with_replicas))
    return choices


def test_vllms_kernel_stays_and_has_a_second_form_where_they_share_weights(machine, models):
    kernels = {name: pair for name, pair in expected_kernels(machine.gpu, "tp").items() if pair[0] != pair[1]}
    expected = [(stock, None if ours == "FlashInferExperts" else ours) for stock, ours in kernels.values()]
    lines = [[models[name], *SETUPS["tp"], *KEEPING] for name in kernels]
    assert machine.run(make_both_forms, lines, ranks=2)[0] == expected


def choose(cases):
    """Each case is a command line, and the other kernel's time over vLLM's at two sizes, or None to time them."""
    from testbed.cuda_platform import layers
    from ultraep_vllm.plugin.layers import kernel_probe

    choices = []
    for arguments, slowness in cases:
        timings = slowness and tuple(
            KernelTiming(size, 1, each) for size, each in zip((32, 8192), slowness, strict=True)
        )
        timer = mock.Mock(return_value=timings) if slowness else kernel_probe.time_kernels
        try:
            with mock.patch.object(kernel_probe, "time_kernels", timer), layers.built(arguments) as (_, (layer, *_)):
                choices.append(layer.kernel_choice)
        except BalancerError as error:
            choices.append(str(error))
    return choices


def test_a_swap_is_made_only_where_balancing_can_win_it_back(machines, models, grouped):
    fp8, deepseek = ([model, *SETUPS["tp"], *BALANCED] for model in (models["fp8 modelopt"], grouped))
    prefill_only = "--kv-transfer-config", '{"kv_connector": "ExampleConnector", "kv_role": "kv_producer"}'
    redundant = "--enable-eplb", "--eplb-config.num_redundant_experts", 2
    cases_and_kernels = [
        (fp8, (1, 1.03), "FlashInferExperts"),
        (fp8, (1, 1.1), "TrtLlmFp8ExpertsMonolithic"),
        (fp8, (1.05, 0.9), "TrtLlmFp8ExpertsMonolithic"),
        ([*fp8, *prefill_only], (2, 1.03), "FlashInferExperts"),
        (deepseek, (1, 2), MODULAR),
        (deepseek, (1.05, 1), MONOLITHIC),
    ]
    cases = [(line, slowness) for line, slowness, _ in cases_and_kernels] + [(deepseek, None), (fp8, None)]
    first, second = machines["sm_100"].run(choose, cases, ranks=2)
    assert first == second
    *given, timed, failed = first
    assert [choice.without_replicas for choice in given] == [kernel for *_, kernel in cases_and_kernels]
    assert [timing.tokens for timing in timed.timings] == [32, 8192]
    assert all(timing.vllm_seconds > timing.tokens < timing.balancer_seconds for timing in timed.timings)
    # No quantized kernel can run here.
    assert (failed.with_replicas, failed.reason) == (None, "the kernels could not be timed")

    # vLLM's own EPLB refuses this quantization.
    cases = [([*fp8, *redundant], None), ([*fp8, *redundant, *KEEPING[2:]], None)]
    swapped, refused = machines["sm_100"].run(choose, cases, ranks=2)[0]
    assert (swapped.with_replicas, swapped.reason) == (
        "FlashInferExperts",
        "it routes by itself, and there are redundant experts",
    )
    assert refused.endswith("there are redundant experts: drop 'expert_kernel'")
