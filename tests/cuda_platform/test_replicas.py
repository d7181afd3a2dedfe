"""vLLM's real quantization methods create and convert the tensors, and a replica must get all of its home's."""

import gc
import os
import types

import pytest
import torch

from testbed.cuda_platform.models import EXPERTS
from tests.cuda_platform.kernels import BALANCED, KEEPING, SETUPS, SWAPPING, expected_kernels
from ultraep_kernels.weight_copy import bind_weight_copy
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.vllm_compat.patching import wrap

# With `--moe-backend`: the kernels that users ask for, and those that our refusals name.
ASKED_FOR = {
    ("fp8 static", "triton"): "TritonExperts",
    ("fp8 channel", "triton"): "TritonExperts",
    ("fp8 block", "triton"): "TritonExperts",
    ("fp8 block", "deep_gemm"): "TritonOrDeepGemmExperts",
    ("nvfp4", "cutlass"): "CutlassExpertsFp4",
    ("nvfp4", "marlin"): "MarlinExperts",
    ("nvfp4", "flashinfer_cutlass"): "FlashInferExperts",
    ("gpt-oss", "marlin"): "MarlinExperts",
    ("awq", "marlin"): "MarlinExperts",
    ("gptq int4", "marlin"): "MarlinExperts",
    ("gptq int8", "marlin"): "MarlinExperts",
    ("int4 ct", "triton"): "TritonWNA16Experts",
    ("int4 ct", "marlin"): "MarlinExperts",
    ("int8 ct", "triton"): "TritonExperts",
}


def reachable_tensors(layer):
    """Found without the product's lists of names. A bound method would lead on to the other layers."""
    found, seen, waiting = [], set(), [layer]
    while waiting:
        value = waiting.pop()
        if isinstance(value, torch.Tensor):
            found += [value] if value.numel() and not getattr(value, "retired", False) else []
        elif id(value) not in seen and not isinstance(
            value, type | types.FunctionType | types.MethodType | types.ModuleType
        ):
            seen.add(id(value))
            waiting += gc.get_referents(value)
    return found


def raw(tensor):
    return tensor.detach().contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()


def check_replicas(arguments):
    """Each rank borrows the other's third expert into its second slot, and then all experts move.

    Returns the kernel's name.
    """
    from vllm.distributed import get_ep_group
    from vllm.distributed.eplb.eplb_communicator import TorchDistGlooStagedEplbCommunicator
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    from testbed.cuda_platform import layers, operators

    with layers.built(arguments) as (worker, both):
        operators.skipped.clear()
        for layer in both:
            if layer.quant_method.uses_meta_device:
                layers.quantize_while_loading(layer)
            else:
                layers.load(layer)
        assert not operators.skipped, "its output was never written, so comparing it would prove nothing"
    store = worker.ultraep.loading.store
    group, rows = store.group, store.layout_state.capacity.num_local_experts
    store.connect(relay=False, timeout=60)
    for number, layer in enumerate(both):
        store.poison(number)
        fill = bind_weight_copy(store.addresses[0][number], store.banks[0], rank=group.rank)
        fill(torch.tensor([[-1, 6], [-1, 2]], dtype=torch.int32)[:, 4 - rows :].contiguous(), 1, None)
        moved = list(layer.get_expert_weights())  # by EPLB
        tensors = [
            tensor for tensor in reachable_tensors(layer) if not any(tensor is it for it in (layer.expert_map, *moved))
        ]
        per_expert = [tensor for tensor in tensors if tensor.shape[:1] == (rows,)]
        homes = group.gather([raw(tensor[2]) for tensor in per_expert])
        assert [raw(tensor[-1]) for tensor in per_expert] == homes[1 - group.rank]
        differing = {tensor.data_ptr() for tensor, *home in zip(per_expert, *homes, strict=True) if home[0] != home[1]}
        assert len(differing) >= (4 if worker.model_config.quantization else 2)
        assert {len(tensor) for tensor in moved} == {store.layout_state.capacity.num_static}
        assert differing <= {tensor.data_ptr() for tensor in moved}
        others = [raw(tensor) for tensor in tensors if tensor.shape[:1] != (rows,)]
        assert others == group.gather(others)[1 - group.rank]  # static activation scales among them

        def static_experts(per_expert=per_expert):
            own = [[raw(tensor[row]) for tensor in per_expert] for row in range(EXPERTS // 2)]
            return [expert for of_rank in group.gather(own) for expert in of_rank]

        before, old_layout = static_experts(), torch.arange(EXPERTS)[None]
        buffer, communicator = (
            [torch.empty_like(rows) for rows in moved],
            TorchDistGlooStagedEplbCommunicator(group.control),
        )
        rearrange_expert_weights_inplace(
            old_layout, old_layout.roll(3), [moved], buffer, get_ep_group().device_group, communicator
        )
        assert static_experts() == before[-3:] + before[:-3]
    return type(layer.quant_method.moe_kernel.fused_experts).__name__


def check_each(command_lines):
    kernels = {}
    for name, arguments in command_lines.items():
        try:
            kernels[name] = check_replicas(arguments)
        except Exception as error:
            raise AssertionError(name) from error
    return kernels


def first_met_in(gpu, setup):
    """Each quantization's kernel in `setup`, unless an earlier setup has it too."""
    earlier = [expected_kernels(gpu, other) for other in list(SETUPS)[: list(SETUPS).index(setup)]]
    return {
        name: ours
        for name, (_, ours) in expected_kernels(gpu, setup).items()
        if "refuses" not in ours and all(kernels[name][1] != ours for kernels in earlier)
    }


@pytest.mark.parametrize(
    ("gpu", "setup"), [(gpu, setup) for gpu in ("sm_90", "sm_100") for setup in SETUPS if first_met_in(gpu, setup)]
)
def test_replicas_are_whole_on_the_kernels_that_vllm_picks(machines, models, gpu, setup):
    expected = first_met_in(gpu, setup)
    lines = {name: [models[name], *SETUPS[setup], *SWAPPING, "--moe-balancer-config.slots", 2] for name in expected}
    assert machines[gpu].run(check_each, lines, ranks=2) == [expected] * 2


def test_experts_move_whole_under_the_kernels_that_route_by_themselves(machine, models):
    kernels = expected_kernels(machine.gpu, "tp")
    expected = {name: stock for name, (stock, _) in kernels.items() if stock.endswith("Monolithic")}
    lines = {name: [models[name], *SETUPS["tp"], *KEEPING] for name in expected}
    assert machine.run(check_each, lines, ranks=2) == [expected] * 2


def check_with_flashinfers_int4(command_lines):
    os.environ["VLLM_USE_FLASHINFER_MOE_INT4"] = "1"
    return check_each(command_lines)


def test_experts_move_whole_under_trt_llms_int4_kernel(machines, models):
    lines = {"kimi": [models["int4 ct"], *SETUPS["tp"], *KEEPING]}
    found = machines["sm_100"].run(check_with_flashinfers_int4, lines, ranks=2)
    assert found == [{"kimi": "TrtLlmMxint4ExpertsMonolithic"}] * 2


def test_replicas_are_whole_on_the_kernels_that_users_ask_for(machines, models):
    lines = {
        (name, backend): [models[name], *SETUPS["tp"], *BALANCED, "--moe-backend", backend]
        for name, backend in ASKED_FOR
    }
    assert machines["sm_100"].run(check_each, lines, ranks=2) == [ASKED_FOR] * 2


def test_replicas_are_whole_when_quantized_while_loading(machines, models):
    schemes = {"fp8_per_tensor": "TritonExperts", "fp8_per_block": "FlashInferExperts"}
    lines = {name: [models["bf16"], *SETUPS["tp"], *BALANCED, "--quantization", name] for name in schemes}
    assert machines["sm_90"].run(check_each, lines, ranks=2) == [schemes] * 2


def check_reloads(command_lines):
    """After a reload, the tensors that the first kernel and its graphs know hold what a first load would give."""
    from testbed.cuda_platform import layers

    for arguments in command_lines:
        with layers.built(arguments) as (worker, (fresh, _)):
            layers.load(fresh, version=1)
        with layers.built(arguments) as (worker, (layer, _)):
            layers.load(layer)
            first_kernel, rows = layer.quant_method.moe_kernel.fused_experts, worker.ultraep.loading.store.tensors[0]
            layer.bind([types.SimpleNamespace(slots=object())], 0)
            assert raw(layer.static_weights[0]) != raw(fresh.static_weights[0])
            layers.reload(layer, version=1)
        assert [*map(raw, layer.static_weights)] == [*map(raw, fresh.static_weights)], arguments
        for kernel in (first_kernel, layer.quant_method.moe_kernel.fused_experts):
            found, expected = (
                {
                    raw(tensor[:4] if tensor.shape[:1] == (6,) else tensor)
                    for tensor in reachable_tensors(one.quant_config)
                }
                for one in (kernel, fresh.quant_method.moe_kernel.fused_experts)
            )
            assert found == expected, arguments
            assert hasattr(kernel.apply, "__wrapped__"), "it would not wait for its slots"
        in_use = {
            tensor.data_ptr() for tensor in reachable_tensors(layer.quant_method.moe_quant_config) if tensor.ndim > 1
        }
        assert in_use | {layer.w13_weight.data_ptr()} <= {tensor.data_ptr() for tensor in rows}, arguments


def test_a_reload_reaches_the_first_loads_addresses_on_every_default_kernel(machine, models):
    machine.run(check_reloads, [[model, *SETUPS["tp"], *SWAPPING] for model in models.values()], ranks=2)


def load_with_other_tensors(arguments):
    from testbed.cuda_platform import layers
    from testbed.cuda_platform.processes import Place

    def loaded_with(**tensors):
        with layers.built(arguments) as (worker, (layer, _)):
            vars(layer).update(tensors)
            layers.load(layer)
        return layer, worker.ultraep.loading.store

    # A router's bias with as many entries as there are rows, a global table, and a scalar.
    bias = torch.arange(6.0)
    layer, store = loaded_with(e_score_correction_bias=bias, table=torch.arange(5), gain=torch.tensor(2.0))
    store.poison(0)
    assert bias.tolist() == [0, 1, 2, 3, 4, 5]
    assert layer.w2_weight_scale[EXPERTS // 2 :].isnan().all()
    with pytest.raises(BalancerError, match="per-expert tensor 'derived'"):
        loaded_with(derived=torch.arange(6.0))
    with pytest.raises(BalancerError, match="'gain' that differs between ranks"):
        loaded_with(gain=torch.tensor(float(Place.rank)))


def test_only_known_tensors_travel_and_unknown_ones_must_be_alike(machines, models):
    machines["sm_90"].run(load_with_other_tensors, [models["fp8 static"], *SETUPS["tp"], *BALANCED], ranks=2)


def load_and_then_move_weights(arguments):
    from testbed.cuda_platform import workers

    def load_and_move(load, **options):
        load(**options)
        weights = worker.ultraep.loading.layers[1].w2_weight
        weights.data = weights.data.clone()

    with workers.started(workers.engine_config(arguments)) as worker:
        wrap(worker.model_runner, "load_model", load_and_move)
        with pytest.raises(BalancerError, match=r"layers\.1\.mlp\.experts\.w2_weight was moved after"):
            worker.load_model()


def test_weights_that_leave_the_shared_memory_after_loading_stop_the_start(machines, models):
    """vLLM does that to weights that it takes for offloaded, and a model's own code may."""
    machines["sm_90"].run(load_and_then_move_weights, [models["bf16"], *SETUPS["tp"], *BALANCED], ranks=2)
