"""How long vLLM's expert kernels take on a named GPU.

The rates in kernel_rates.json are fitted to NVIDIA's measurements in aiconfigurator, by scripts/fit_kernel_times.py.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ultraep_vllm.core.hardware import GpuSpec, ModelShape

RATES_PATH = Path(__file__).with_name("kernel_rates.json")
# Assumed: a kernel that was not measured on a GPU has another's rates. Marlin runs the first two, as it does INT4.
_STAND_INS = {"nvfp4": "int4", "int8": "int4", "mxfp4_mxfp8": "mxfp4", "mxfp8": "fp8_block"}
_KERNELS_OF_FEW_MODELS = ("int4", "mxfp4", "mxfp4_mxfp8")


class KernelTime(NamedTuple):
    """The parts of one layer's time on one rank, in seconds. Balancing shortens only the experts' part."""

    pair: float  # One more token in one expert.
    read: float  # Reading one expert's weights.
    fixed: float  # The launches, and the kernels' ramps.
    batch_pair: float  # Sorting and summing one pair of the whole batch, whichever rank has its expert.

    def expert_seconds(self, num_pairs: Any) -> Any:
        """This is `Costs.row_time`, in seconds."""
        return np.maximum(num_pairs * self.pair, self.read) * (num_pairs > 0)

    def common_seconds(self, num_batch_pairs: Any) -> Any:
        return self.fixed + num_batch_pairs * self.batch_pair


class KernelRates(NamedTuple):
    """One kernel's times on one GPU, for any model. A *value* is one number of a token's hidden state."""

    fixed: float  # Microseconds for each layer.
    token_value: float  # Picoseconds for each value of each token in the batch.
    routed_value: float  # Picoseconds for each value of each pair in the batch.
    pair_value: float  # Picoseconds for each value of each of the rank's own pairs.
    flop: float  # Femtoseconds for each operation.
    weight_byte: float  # Picoseconds to read a byte of weights.

    def for_expert(self, hidden_size: int, num_weights: float, bytes_per_weight: float, top_k: int) -> KernelTime:
        return KernelTime(
            pair=2 * num_weights * self.flop * 1e-15 + hidden_size * self.pair_value * 1e-12,
            read=num_weights * bytes_per_weight * self.weight_byte * 1e-12,
            fixed=self.fixed * 1e-6,
            batch_pair=hidden_size * (self.routed_value + self.token_value / top_k) * 1e-12,
        )


def kernel_time(model: ModelShape, gpu: GpuSpec, num_shards: int = 1) -> KernelTime:
    """num_shards: the ranks that share each expert, under tensor parallelism."""
    rates = _all_rates()[f"{gpu.measured_as} {_measured_kernel(model, gpu)}"]
    return rates.for_expert(model.hidden_size, model.expert_weights / num_shards, model.bytes_per_weight, model.top_k)


def assumptions(model: ModelShape, gpu: GpuSpec) -> list[str]:
    """Sentences for the user, on where this model's kernel time has less behind it than usual."""
    measured = _measured_kernel(model, gpu)
    if measured != _kernel(model):
        return [f"No {model.weight_type} kernel for this model was measured on this GPU, so {measured}'s stands in."]
    if measured in _KERNELS_OF_FEW_MODELS:
        return [f"The {model.weight_type} kernel's times come from one or two models, and may not suit others."]
    return []


def _kernel(model: ModelShape) -> str:
    if model.weight_type == "mxfp4" and model.architecture != "GptOssForCausalLM":
        return "mxfp4_mxfp8"  # The other models' MXFP4 experts take 8-bit activations.
    return model.weight_type


def _measured_kernel(model: ModelShape, gpu: GpuSpec) -> str:
    kernel = _kernel(model)
    if kernel == "nvfp4" and model.speed == 1:
        return _STAND_INS[kernel]  # Only its weights are quantized.
    return kernel if f"{gpu.measured_as} {kernel}" in _all_rates() else _STAND_INS[kernel]


@functools.cache
def _all_rates() -> dict[str, KernelRates]:
    return {name: KernelRates(**rates) for name, rates in json.loads(RATES_PATH.read_bytes()).items()}
