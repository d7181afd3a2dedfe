"""vLLM's real quantization methods create and convert the tensors, and a replica must get all of its home's."""

import gc
import types

import pytest
import torch

from tests.executor.layers import EXPERTS, build, loading_for, vllm_rank
from tests.support.ranks import run_ranks
from tests.support.serving import tiny
from ultraep_kernels.stream import bind_stream
from ultraep_vllm.runtime.errors import BalancerError


def compressed(form, weights, activations=None):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"all": scheme}}


FP8, INT4, INT8 = ({"num_bits": bits, "type": kind} for bits, kind in ((8, "float"), (4, "int"), (8, "int")))
PER_TOKEN, GROUPS = {"strategy": "token", "dynamic": True}, {"strategy": "group", "group_size": 32}
STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
NVFP4 = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}
GPTQ = {"quant_method": "gptq", "group_size": 128, "desc_act": False, "sym": True}
SCHEMES = {
    "fp8 per tensor": ("triton", STATIC_FP8),
    "fp8 per channel": ("triton", compressed("float-quantized", FP8 | {"strategy": "channel"}, FP8 | PER_TOKEN)),
    "fp8 block": ("triton", {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
    "nvfp4 marlin": ("marlin", NVFP4),
    "nvfp4 flashinfer": ("flashinfer_cutlass", NVFP4),
    "mxfp4": ("marlin", {"quant_method": "gpt_oss_mxfp4"}),
    "awq": ("marlin", {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}),
    "gptq int4": ("marlin", GPTQ | {"bits": 4}),
    "gptq int8": ("marlin", GPTQ | {"bits": 8}),
    "compressed-tensors int4": ("triton", compressed("pack-quantized", INT4 | GROUPS)),
    "compressed-tensors int4 marlin": ("marlin", compressed("pack-quantized", INT4 | GROUPS)),
    "compressed-tensors int8": (
        "triton",
        compressed("int-quantized", INT8 | {"strategy": "channel"}, INT8 | PER_TOKEN),
    ),
}


def reachable_tensors(layer):
    """Found without the product's lists of names."""
    found, seen, waiting = [], set(), [layer]
    while waiting:
        each = waiting.pop()
        if isinstance(each, torch.Tensor):
            found += [each] if each.numel() and not getattr(each, "retired", False) else []
        elif id(each) not in seen and not isinstance(each, type | types.FunctionType | types.ModuleType):
            seen.add(id(each))
            waiting += gc.get_referents(each)
    return found


def raw(tensor):
    return tensor.contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()


def check_scheme(config, group, backend, quantization):
    loading = loading_for(config, group)
    layers = [
        build(config, f"layers.{n}.mlp", backend, quantization, has_bias="mxfp4" in str(quantization)) for n in range(2)
    ]
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)
    store, peer = loading.store, 1 - group.rank
    store.connect(relay=False, timeout=60)
    for number, layer in enumerate(layers):
        store.poison(number)
        fill = bind_stream(store.addresses[0][number], store.banks[0], rank=group.rank)
        fill(torch.tensor([[-1, 6], [-1, 2]], dtype=torch.int32), 1, None)
        tensors = [
            each for each in reachable_tensors(layer) if each.shape != (2 * store.layout.rows,)
        ]  # but the id map
        per_expert = [each for each in tensors if each.shape[:1] == (store.layout.rows,)]
        assert len({each.data_ptr() for each in per_expert}) >= 4
        assert [raw(each[5]) for each in per_expert] == group.gather([raw(each[2]) for each in per_expert])[peer]
        shared = [raw(each) for each in tensors if each.numel() == 1 or len(each) == EXPERTS]
        assert shared == group.gather(shared)[peer]  # static activation scales among them


def every_scheme(group, model):
    with vllm_rank(group, model) as config:
        for name, scheme in SCHEMES.items():
            try:
                check_scheme(config, group, *scheme)
            except Exception as error:
                raise AssertionError(name) from error

        def loaded_with(**tensors):
            loading = loading_for(config, group)
            layer = build(config, "layers.0.mlp", "triton", STATIC_FP8)
            vars(layer).update(tensors)
            layer.quant_method.process_weights_after_loading(layer)
            return layer, loading

        # A router's bias with as many entries as there are rows, a global table, and a scalar.
        bias = torch.arange(6.0)
        layer, loading = loaded_with(e_score_correction_bias=bias, table=torch.arange(5), gain=torch.tensor(2.0))
        loading.store.poison(0)
        assert bias.tolist() == [0, 1, 2, 3, 4, 5]
        assert layer.w2_weight_scale[4:].isnan().all()
        with pytest.raises(BalancerError, match="per-expert tensor 'derived'"):
            loaded_with(derived=torch.arange(6.0))
        with pytest.raises(BalancerError, match="'gain' that differs between ranks"):
            loaded_with(gain=torch.tensor(float(group.rank)))


def test_replicas_of_quantized_experts_are_whole():
    run_ranks(2, every_scheme, tiny().path)
