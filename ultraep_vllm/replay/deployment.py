"""How the simulated server spreads the model over its GPUs."""

from dataclasses import dataclass, replace

from ultraep_vllm.balancer.agreement import ALL_TO_ALL_SECONDS, TENSOR_PARALLEL_SECONDS, with_agreement
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.hardware import GpuSpec, ModelShape
from ultraep_vllm.replay.options import ALL_GATHER

# A quantized expert is split only between its blocks of scales, which are at most this wide. vLLM pads MXFP4's.
_BLOCK_WIDTH = 128
_TYPES_WITHOUT_BLOCKS = ("bf16", "fp8", "mxfp4")


@dataclass(frozen=True)
class Deployment:
    model: ModelShape | None
    gpu: GpuSpec
    settings: ResolvedSettings
    all2all_backend: str = ALL_GATHER

    @property
    def num_engines(self) -> int:
        """vLLM's data-parallel size. Attention is tensor-parallel only in one host, and if its KV heads divide."""
        num_ranks = self.settings.num_ranks
        num_kv_heads = 1 if self.model is None else self.model.num_kv_heads
        has_heads_to_split = num_kv_heads > 1 and (num_kv_heads % num_ranks == 0 or num_ranks % num_kv_heads == 0)
        fits_one_host = num_ranks <= min(self.gpu.host_size, self.settings.domain_size)
        is_tensor_parallel = has_heads_to_split and fits_one_host and num_ranks.bit_count() == 1
        return 1 if is_tensor_parallel and self.all2all_backend == ALL_GATHER else num_ranks

    @property
    def tensor_parallel_size(self) -> int:
        return self.settings.num_ranks // self.num_engines

    def settings_for_small_batches(self, num_experts: int) -> ResolvedSettings:
        """`settings`, with what it takes here to choose a small batch's copies."""
        is_all_gather = self.all2all_backend == ALL_GATHER
        settings = replace(self.settings, has_gathered_ids=is_all_gather and self.num_engines > 1)
        # An all-reduce's time is known only within one host.
        if not settings.costs.pair_seconds or settings.num_ranks > self.gpu.host_size:
            return settings
        seconds = TENSOR_PARALLEL_SECONDS if is_all_gather else ALL_TO_ALL_SECONDS
        return with_agreement(settings, seconds / settings.costs.pair_seconds, num_experts)

    @property
    def can_split_experts(self) -> bool:
        """Whether each rank can hold a slice of every expert, as it does without `--enable-expert-parallel`."""
        num_ranks = self.settings.num_ranks
        if self.model is None or num_ranks == 1 or self.settings.num_domains > 1 or self.all2all_backend != ALL_GATHER:
            return False
        unit = 1 if self.model.weight_type in _TYPES_WITHOUT_BLOCKS else _BLOCK_WIDTH
        return self.model.intermediate_size % (num_ranks * unit) == 0

    def share_of_tokens_on_a_rank(self, top_k: int) -> float:
        """An all-gather gives every rank the whole batch. DeepEP sends a token only to its experts' ranks."""
        return 1 if self.all2all_backend == ALL_GATHER else 1 - (1 - 1 / self.settings.num_ranks) ** top_k

    @property
    def kv_bytes_on_a_rank(self) -> float:
        """One token's KV cache on each rank of its engine. It is 0 if it is unknown."""
        if self.model is None:
            return 0
        return (self.model.kv_bytes_per_token or 0) / min(self.tensor_parallel_size, self.model.num_kv_heads)

    def kv_cache_tokens(self, bytes_per_rank: int) -> int | None:
        """The tokens that the whole server's KV cache would hold in this memory."""
        return int(bytes_per_rank / self.kv_bytes_on_a_rank) * self.num_engines if self.kv_bytes_on_a_rank else None

    def parallel_flags(self) -> list[str]:
        if self.num_engines == 1:
            return ["--tensor-parallel-size", str(self.tensor_parallel_size)]
        flags = ["--data-parallel-size", str(self.num_engines)]
        if self.num_engines > self.gpu.host_size:
            # With Ray, one command starts the engines on all hosts.
            flags += ["--data-parallel-size-local", str(self.gpu.host_size), "--data-parallel-backend", "ray"]
        if self.all2all_backend != ALL_GATHER:
            flags += ["--all2all-backend", self.all2all_backend]
        return flags
