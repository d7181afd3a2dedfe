"""From a policy's sums to the figures that `ultraep replay` reports. Those about time are modelled."""

from typing import Any

from ultraep_vllm.hardware import Model
from ultraep_vllm.placement.simulation import Cluster
from ultraep_vllm.replay.policies import Summary
from ultraep_vllm.traces.source import Recording

_LEAST_REMOVED = 1e-3  # of imbalance; a policy that removes less has no break-even size


def figures(
    name: str, summaries: dict[str, Summary], cluster: Cluster, known: Model | Recording, experts: int
) -> dict[str, Any]:
    """`known` is the named model, or else what the trace says of it."""
    summary, none, costs = summaries[name], summaries["none"], cluster.costs
    model, is_planned = known if isinstance(known, Model) else None, name in ("ultraep", "placement")
    busiest, removed = summary.per_plan(summary.busiest), none.imbalance - summary.imbalance
    time = costs.time(busiest, summary.per_plan(summary.rounds)) if is_planned else busiest
    unbalanced, even = none.per_plan(none.busiest), none.per_plan(float(none.rank_load.sum())) / cluster.ranks
    other_work = even * (1 / model.expert_share - 1) if model else 0
    slot_sets = {"none": 0, "eplb": model.layers if model else len(summary.plans)}.get(name, 1)
    break_even = None
    if is_planned and removed >= _LEAST_REMOVED and known.top_k:
        break_even = costs.break_even(removed, cluster.ranks, experts, known.top_k) or None
    return {
        "imbalance": summary.imbalance,
        "worst_imbalance": summary.worst,
        "copies": summary.per_plan(summary.copies),
        "exposed_copies": summary.per_plan(summary.exposed_copies),
        "slot_bytes": known.expert_bytes and known.expert_bytes * cluster.slots * slot_sets,
        "break_even_tokens": break_even,
        "modelled_expert_speedup": unbalanced / time,
        "modelled_prefill_speedup": (unbalanced + other_work) / (time + other_work) if model else None,
    }
