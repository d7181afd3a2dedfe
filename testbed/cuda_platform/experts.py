"""The router's kernel and six bf16 expert kernels. They compute nothing, but note what they find as they run.

Every weight of an expert is that expert's mark, so a row says whose weights it holds, however they were shuffled.
"""

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import BatchedTritonExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.warmup import kernel_warmup

from testbed.cuda_platform.operators import stands_in_for
from testbed.cuda_platform.processes import Place
from testbed.gpu.torch_cuda import enqueue
from testbed.gpu.torch_streams import spend
from ultraep_vllm.balancer import tuning
from ultraep_vllm.plugin.layers import kernel_probe
from ultraep_vllm.plugin.worker import kernel_timing, shared_expert_calibration
from ultraep_vllm.vllm_compat.patching import wrap

# An expert kernel's time for any token, and for a pair of its own. Beside these, the real time of a copy is nothing.
TOKEN_SECONDS, PAIR_SECONDS = 3.0, 1.0
UNTUNED_SLOWNESS = 3  # of FlashInfer's kernels, until vLLM's warm-up has tuned them
_LARGEST_DECODE = 8

routed = []  # for each run of the router: its ids [tokens, top_k], with -1 for padding
served = []  # for each run of an expert kernel: its ids, and the mark of each pair's row, or 0 if on another rank


class Traffic:
    hottest_expert = 0


class Autotuner:
    has_run = False


def mark(layer, expert, experts):
    return 1 + layer * experts + expert


def install():
    import flashinfer.fused_moe

    wrap(DummyModelLoader, "load_weights", _load_marks)
    for module in (kernel_probe, kernel_timing, shared_expert_calibration):
        wrap(module, "time_once", lambda measure, device, work: measure(torch.device("cuda"), work))  # with events
    # Nothing here runs at the same instant, so what this measures is noise.
    wrap(tuning, "_overlap", lambda measure, *args: max(measure(*args), 1))
    wrap(kernel_warmup, "flashinfer_autotune", _tune)
    flashinfer.cute_dsl_fused_moe_bf16 = _cute_dsl
    flashinfer.fused_moe.cutlass_fused_moe = _cutlass
    flashinfer.fused_moe.trtllm_bf16_routed_moe = _trt_llm
    flashinfer.fused_moe.trtllm_bf16_moe = _trt_llm_monolithic


def _tune(tune, *args, **options):
    tune(*args, **options)
    Autotuner.has_run = True


def replace_tritons():
    """Not always, because Triton's interpreter can run the real one."""
    TritonExperts.apply = BatchedTritonExperts.apply = _triton
    modular_kernel.PIN_MEMORY = False  # inside a custom operator, `host_tensors` does not see that it is asked for


def _load_marks(load, loader, model, config):
    load(loader, model, config)
    if config.quantization:
        return
    for number, layer in enumerate(module for module in model.modules() if isinstance(module, RoutedExperts)):
        experts = layer.moe_config.num_logical_experts  # a redundant row starts as one of the first experts
        for row, expert in enumerate((layer.expert_map >= 0).nonzero()[:, 0].tolist()):
            for weights in (layer.w13_weight, layer.w2_weight):
                weights.data[row] = mark(number, expert % experts, experts)


@stands_in_for("_moe_C::topk_softmax")
def _route(weights, ids, places, logits, renormalize, bias=None, is_padding=None):
    """A few experts are hot. In a prefill no two ranks agree, where on a GPU they differ by rounding."""

    def run():
        seed = len(routed) * Place.ranks + (Place.rank if len(ids) > _LARGEST_DECODE else 0)
        chance = torch.arange(1.0, 1 + logits.shape[1]).pow(-2).roll(Traffic.hottest_expert).expand(len(ids), -1)
        ids.copy_(chance.multinomial(ids.shape[1], generator=torch.Generator().manual_seed(seed)))
        if is_padding is not None:
            ids.masked_fill_(is_padding[:, None], -1)
        weights.fill_(1 / ids.shape[1])
        routed.append(ids.clone())

    enqueue(run)


@stands_in_for("_moe_C::grouped_topk")
def _route_by_groups(logits, num_groups, num_top_groups, top_k, renormalize, scale, bias, *options):
    ids = logits.new_zeros((len(logits), top_k), dtype=torch.int32)
    enqueue(lambda: ids.copy_(top_experts(logits, bias, top_k, num_groups, num_top_groups)))
    return torch.full_like(ids, 1 / top_k, dtype=torch.float32), ids


def _cute_dsl(*, token_selected_experts, w1_weight, w2_weight, num_local_experts, local_expert_offset, **options):
    own = range(local_expert_offset, local_expert_offset + num_local_experts)
    _serve(token_selected_experts, (w1_weight, w2_weight), own, options["num_experts"], options["moe_output"])


def _cutlass(*, token_selected_experts, fc1_expert_weights, fc2_expert_weights, ep_rank, ep_size, output, **options):
    rows = len(fc1_expert_weights)
    own = range(ep_rank * rows, (ep_rank + 1) * rows)
    _serve(token_selected_experts, (fc1_expert_weights, fc2_expert_weights), own, ep_size * rows, output)


def _trt_llm(*, topk_ids, gemm1_weights, gemm2_weights, local_num_experts, local_expert_offset, **options):
    assert options["num_experts"] % 4 == 0  # as its launcher does
    own = range(local_expert_offset, local_expert_offset + local_num_experts)
    output = torch.empty_like(options["hidden_states"])
    _serve(topk_ids[0], (gemm1_weights, gemm2_weights), own, options["num_experts"], output)
    return output


def _trt_llm_monolithic(*, routing_logits, routing_bias, top_k, n_group, topk_group, routing_replay_out, **options):
    """It routes by the logits that it is given, and by groups of consecutive ones."""
    assert routing_logits.shape[1] == options["num_experts"]
    assert len(options["gemm1_weights"]) == len(options["gemm2_weights"]) == options["local_num_experts"]
    ids = routing_logits.new_zeros((len(routing_logits), top_k), dtype=torch.int64)

    def route():
        ids.copy_(top_experts(routing_logits, routing_bias, top_k, n_group, topk_group))
        if routing_replay_out is not None:
            routing_replay_out.copy_(ids)

    enqueue(route)
    return _trt_llm(topk_ids=[ids], **options)


def top_experts(logits, bias, top_k, num_groups, num_top_groups):
    scores = logits.float().sigmoid() + (0 if bias is None else bias)
    if num_groups:
        by_group = scores.unflatten(1, (num_groups, -1))
        worst_groups = by_group.topk(2).values.sum(2).argsort(descending=True)[:, num_top_groups:]
        by_group[torch.arange(len(scores))[:, None], worst_groups] = -torch.inf
    return scores.topk(top_k).indices


def _triton(kernel, *, w1, w2, topk_ids, output, global_num_experts, expert_tokens_meta, **options):
    ids = expert_tokens_meta.expert_num_tokens.ids if isinstance(kernel, BatchedTritonExperts) else topk_ids
    own = range(kernel.moe_config.ep_rank * len(w1), (kernel.moe_config.ep_rank + 1) * len(w1))
    _serve(ids, (w1, w2), own, global_num_experts, output, is_flashinfers=False)


def _serve(ids, weights, own, experts, output, is_flashinfers=True):
    def run():
        assert ids.max() < experts
        lowest, highest = torch.cat([tensor.reshape(len(own), -1) for tensor in weights], 1).float().aminmax(dim=1)
        marks = torch.where(lowest == highest, lowest, torch.nan)  # a row that is partly copied has none
        is_own = (ids >= own.start) & (ids < own.stop)
        served.append((ids.clone(), marks[(ids - own.start).clamp(0, len(own) - 1)].where(is_own, 0)))
        output.zero_()
        slowness = UNTUNED_SLOWNESS if is_flashinfers and not Autotuner.has_run else 1
        spend(len(ids) * TOKEN_SECONDS + int(is_own.sum()) * PAIR_SECONDS * slowness)

    enqueue(run)
