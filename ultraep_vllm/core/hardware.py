"""The shapes of named models, and the speeds of named GPUs."""

import math
from dataclasses import dataclass, field
from typing import Self

NVFP4_SPEED = 4  # On Blackwell, as `ModelShape.speed`.
# An expert has a gate, an up and a down projection, all of one size.
MATRICES_PER_EXPERT = 3
BF16_BYTES = 2
MXFP4_BYTES = 4.25 / 8  # Four bits a weight, and an 8-bit scale for each 32 weights.


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a Mixture-of-Experts model that the costs depend on."""

    num_moe_layers: int  # The number of MoE layers.
    num_experts: int  # The number of routed experts in each.
    top_k: int
    hidden_size: int  # The width of an expert's input.
    intermediate_size: int  # An expert's intermediate size.
    active_parameters: float  # The parameters of the whole model that one token uses.
    bytes_per_weight: float = BF16_BYTES  # In the experts, with their quantization scales.
    speed: int = 1  # The speed of the experts' matrix products, over bf16's.
    dense_layers: tuple[int, ...] = ()  # The numbers of the layers that have no experts.
    weight_type: str = "bf16"  # The experts' format: bf16, fp8, fp8_block, mxfp8, nvfp4, mxfp4, int4 or int8.
    architecture: str | None = None  # The name of the model's class.
    kv_bytes_per_token: float | None = None  # Over all layers, sliding windows too, in 16 bits. None if not certain.
    num_kv_heads: int = 1  # It is 1 for latent attention, whose cache tensor parallelism cannot split.
    num_groups: int = 1  # The router's `n_group`.
    config_path: str | None = field(default=None, compare=False)  # The local config.json that was read.

    @classmethod
    def of_one_bf16_expert(cls, expert_bytes: int, top_k: int) -> Self:
        """A stand-in for a model of which little more is known. Its experts are assumed half as wide as their input."""
        width = max(math.isqrt(expert_bytes // (2 * MATRICES_PER_EXPERT * BF16_BYTES)), 1)
        return cls(1, top_k, top_k, hidden_size=2 * width, intermediate_size=width, active_parameters=0)

    @property
    def expert_weights(self) -> int:
        """The number of weights in one expert."""
        return MATRICES_PER_EXPERT * self.hidden_size * self.intermediate_size

    @property
    def expert_bytes(self) -> int:
        return round(self.expert_weights * self.bytes_per_weight)

    @property
    def expert_share(self) -> float:
        """The routed experts' share of the arithmetic in an evenly loaded prefill."""
        return self.num_moe_layers * self.top_k * self.expert_weights / self.active_parameters


@dataclass(frozen=True)
class GpuSpec:
    """A GPU. Its rates are assumed: about 60% of the data sheet's arithmetic, and 80% of its bandwidth.

    The expert kernels' times do not come from these rates. See kernel_times.py.
    """

    measured_as: str  # Its name in aiconfigurator's measurements.
    flops: float  # Operations a second, in bf16.
    link_bytes: float  # Bytes a second over NVLink, into one GPU.
    memory_bytes: float  # Bytes a second from the GPU's own memory.
    network_bytes: float = 40e9  # Bytes a second from other domains, into one GPU.
    max_domain_size: int = 8  # The most GPUs that NVLink connects.
    host_size: int = 8  # The GPUs in one host.

    def domain_size(self, num_ranks: int) -> int:
        """The largest domain size that divides this many ranks."""
        return max(size for size in range(1, self.max_domain_size + 1) if num_ranks % size == 0)


# The sizes are as published with each checkpoint.
MODELS = {
    "deepseek-v3": ModelShape(
        num_moe_layers=58,
        num_experts=256,
        top_k=8,
        hidden_size=7168,
        intermediate_size=2048,
        active_parameters=37e9,
        bytes_per_weight=1,
        speed=2,
        dense_layers=(0, 1, 2),
        weight_type="fp8_block",
        architecture="DeepseekV3ForCausalLM",
        kv_bytes_per_token=70_272,
        num_groups=8,
    ),
    "deepseek-v2-lite": ModelShape(
        num_moe_layers=26,
        num_experts=64,
        top_k=6,
        hidden_size=2048,
        intermediate_size=1408,
        active_parameters=2.4e9,
        dense_layers=(0,),
        architecture="DeepseekV2ForCausalLM",
        kv_bytes_per_token=31_104,
    ),
    "qwen3-235b": ModelShape(
        num_moe_layers=94,
        num_experts=128,
        top_k=8,
        hidden_size=4096,
        intermediate_size=1536,
        active_parameters=22e9,
        architecture="Qwen3MoeForCausalLM",
        kv_bytes_per_token=192_512,
        num_kv_heads=4,
    ),
    "qwen3-30b": ModelShape(
        num_moe_layers=48,
        num_experts=128,
        top_k=8,
        hidden_size=2048,
        intermediate_size=768,
        active_parameters=3.3e9,
        architecture="Qwen3MoeForCausalLM",
        kv_bytes_per_token=98_304,
        num_kv_heads=4,
    ),
    "glm-4.5": ModelShape(
        num_moe_layers=89,
        num_experts=160,
        top_k=8,
        hidden_size=5120,
        intermediate_size=1536,
        active_parameters=32e9,
        dense_layers=(0, 1, 2),
        architecture="Glm4MoeForCausalLM",
        kv_bytes_per_token=376_832,
        num_kv_heads=8,
    ),
    "gpt-oss-120b": ModelShape(
        num_moe_layers=36,
        num_experts=128,
        top_k=4,
        hidden_size=2880,
        intermediate_size=2880,
        active_parameters=5.1e9,
        bytes_per_weight=MXFP4_BYTES,
        weight_type="mxfp4",
        architecture="GptOssForCausalLM",
        kv_bytes_per_token=73_728,
        num_kv_heads=8,
    ),
    "mixtral-8x7b": ModelShape(
        num_moe_layers=32,
        num_experts=8,
        top_k=2,
        hidden_size=4096,
        intermediate_size=14336,
        active_parameters=12.9e9,
        architecture="MixtralForCausalLM",
        kv_bytes_per_token=131_072,
        num_kv_heads=8,
    ),
    "granite-1b": ModelShape(
        num_moe_layers=24,
        num_experts=32,
        top_k=8,
        hidden_size=1024,
        intermediate_size=512,
        active_parameters=0.43e9,
        architecture="GraniteMoeForCausalLM",
        kv_bytes_per_token=49_152,
        num_kv_heads=8,
    ),
}
CHECKPOINTS = {
    "deepseek-v3": "deepseek-ai/DeepSeek-V3",
    "deepseek-v2-lite": "deepseek-ai/DeepSeek-V2-Lite",
    "qwen3-235b": "Qwen/Qwen3-235B-A22B",
    "qwen3-30b": "Qwen/Qwen3-30B-A3B",
    "glm-4.5": "zai-org/GLM-4.5",
    "gpt-oss-120b": "openai/gpt-oss-120b",
    "mixtral-8x7b": "mistralai/Mixtral-8x7B-v0.1",
    "granite-1b": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
GPUS = {
    "h100": GpuSpec("h100_sxm", flops=600e12, link_bytes=370e9, memory_bytes=2.7e12),
    "h200": GpuSpec("h200_sxm", flops=600e12, link_bytes=370e9, memory_bytes=3.8e12),
    "h800": GpuSpec("h100_sxm", flops=600e12, link_bytes=160e9, memory_bytes=2.7e12),  # An H100 with slower links.
    "b200": GpuSpec("b200_sxm", flops=1350e12, link_bytes=740e9, memory_bytes=6.4e12),
    "b300": GpuSpec("b300_sxm", flops=1350e12, link_bytes=740e9, memory_bytes=6.4e12, network_bytes=80e9),
    "gb200": GpuSpec("gb200", flops=1500e12, link_bytes=740e9, memory_bytes=6.4e12, max_domain_size=72, host_size=4),
    "gb300": GpuSpec("gb300", 1500e12, 740e9, 6.4e12, network_bytes=80e9, max_domain_size=72, host_size=4),
}
