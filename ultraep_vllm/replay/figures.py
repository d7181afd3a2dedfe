"""Turn a policy's totals into times: of a layer, and of the whole model's step."""

import math
from dataclasses import dataclass

from ultraep_vllm.core.kernel_times import KernelTime
from ultraep_vllm.replay.comparison import PolicyTotals
from ultraep_vllm.replay.deployment import Deployment
from ultraep_vllm.replay.result import PolicyFigures
from ultraep_vllm.replay.step_time import RestOfStep, StepSizes

# A policy that removes less imbalance than this has no break-even batch size.
_MIN_IMBALANCE_REMOVED = 1e-3


@dataclass(frozen=True)
class WholeStep:
    """What the whole model's figures need."""

    sizes: StepSizes
    rest: RestOfStep
    decode_totals: dict[str, PolicyTotals]  # By policy.


@dataclass(frozen=True)
class FigureMaker:
    deployment: Deployment
    num_layers: int  # The model's MoE layers, which may be more than the trace's.
    num_experts: int
    top_k: int | None
    expert_bytes: int | None
    kernel: KernelTime | None  # It is None if the costs are not a named GPU's.
    whole_step: WholeStep | None

    def figures(self, totals_by_policy: dict[str, PolicyTotals]) -> dict[str, PolicyFigures]:
        baseline = totals_by_policy["none"]
        return {name: self._of_policy(name, totals, baseline) for name, totals in totals_by_policy.items()}

    def _of_policy(self, name: str, totals: PolicyTotals, baseline: PolicyTotals) -> PolicyFigures:
        pair_seconds = self.deployment.settings.costs.pair_seconds
        extra_bytes = None if self.expert_bytes is None else self.expert_bytes * self._extra_experts_on_a_rank(name)
        has_plans = name in ("ultraep", "placement")
        return PolicyFigures(
            imbalance=totals.mean_imbalance,
            worst_imbalance=totals.worst_imbalance,
            copies=totals.copies / totals.num_samples,
            exposed_copies=totals.on_demand_copies / totals.num_samples,
            planned_share=totals.num_planned / totals.num_samples,
            slot_bytes=extra_bytes,
            kv_cache_tokens_given_up=None if extra_bytes is None else self.deployment.kv_cache_tokens(extra_bytes),
            break_even_tokens=self._break_even(baseline.mean_imbalance - totals.mean_imbalance) if has_plans else None,
            modelled_layer_seconds=self._kernels_time(totals) * pair_seconds or None,
            modelled_expert_speedup=self._layer_time(baseline) / self._layer_time(totals),
            **self._whole_model_figures(name, totals, baseline),
        )

    def _whole_model_figures(self, name: str, totals: PolicyTotals, baseline: PolicyTotals) -> dict[str, float]:
        if self.whole_step is None:
            return {}
        sizes = self.whole_step.sizes
        rest = self.whole_step.rest
        prefill_seconds = rest.prefill_seconds + self._experts_seconds(totals)
        decode_seconds = rest.decode_seconds + self._experts_seconds(self.whole_step.decode_totals[name])
        steps_for_a_prompt = math.ceil(sizes.prompt_tokens * self.deployment.num_engines / sizes.prefill_tokens)
        return {
            "modelled_prefill_speedup": (rest.prefill_seconds + self._experts_seconds(baseline)) / prefill_seconds,
            "modelled_ttft_seconds": steps_for_a_prompt * prefill_seconds,
            "modelled_prefill_tokens_per_second": sizes.prefill_tokens / prefill_seconds,
            "modelled_decode_tokens_per_second": sizes.decode_tokens / decode_seconds,
        }

    def _kernels_time(self, totals: PolicyTotals) -> float:
        """The mean time of a layer's kernels on its slowest rank, in token-expert pairs."""
        time = totals.busiest_time / totals.num_samples
        if self.kernel is None:
            return time
        pairs_on_a_rank = totals.mean_pairs * self.deployment.share_of_tokens_on_a_rank(self.top_k or 1)
        return time + float(self.kernel.common_seconds(pairs_on_a_rank)) / self.kernel.pair

    def _layer_time(self, totals: PolicyTotals) -> float:
        return self._kernels_time(totals) + totals.delay / totals.num_samples

    def _experts_seconds(self, totals: PolicyTotals) -> float:
        return self.num_layers * self._layer_time(totals) * self.deployment.settings.costs.pair_seconds

    def _extra_experts_on_a_rank(self, name: str) -> int:
        """Each layer has its own redundant experts, but all layers share the slots."""
        settings = self.deployment.settings
        num_redundant = self.num_layers * math.ceil(settings.num_redundant / settings.num_ranks)
        name_to_experts = {
            "eplb": num_redundant,
            "ultraep": num_redundant + settings.num_slots,
            "placement": settings.num_slots,
        }
        return name_to_experts.get(name, 0)

    def _break_even(self, imbalance_removed: float) -> int | None:
        if imbalance_removed < _MIN_IMBALANCE_REMOVED or not self.top_k:
            return None
        settings = self.deployment.settings
        num_tokens = settings.costs.break_even(imbalance_removed, settings.num_ranks, self.num_experts, self.top_k)
        return num_tokens if num_tokens > 0 else None  # It is 0 if all costs are unknown.
