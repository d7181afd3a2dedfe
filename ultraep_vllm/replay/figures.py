"""From a policy's sums to the figures that `ultraep replay` reports. Those about time are modelled."""

from typing import Any

from ultraep_vllm.hardware import Model
from ultraep_vllm.placement.simulation import Cluster
from ultraep_vllm.replay.comparison import Summary
from ultraep_vllm.traces.source import Recording

_LEAST_REMOVED = 1e-3  # of imbalance; a policy that removes less has no break-even size


def figures(
    name: str,
    summaries: dict[str, Summary],
    cluster: Cluster,
    known: Model | Recording,
    experts: int,
    eplb_redundant: int | None,
) -> dict[str, Any]:
    """`known` is the named model, or else what the trace says of it."""
    summary, none, costs = summaries[name], summaries["none"], cluster.costs
    model, is_planned = known if isinstance(known, Model) else None, name in ("ultraep", "placement")
    removed, even = none.imbalance - summary.imbalance, float(none.rank_load.sum()) / cluster.ranks
    other_work = even * (1 / model.expert_share - 1) if model else 0
    layers = model.layers if model else len(summary.plans)
    extra_rows = {
        "none": 0,
        "eplb": layers * (cluster.slots if eplb_redundant is None else -(-eplb_redundant // cluster.ranks)),
        "ultraep": layers * -(-cluster.redundant // cluster.ranks) + cluster.slots,
        "placement": cluster.slots,
    }
    break_even = None
    if is_planned and removed >= _LEAST_REMOVED and known.top_k:
        break_even = costs.break_even(removed, cluster.ranks, experts, known.top_k) or None
    return {
        "imbalance": summary.imbalance,
        "worst_imbalance": summary.worst,
        "copies": summary.per_plan(summary.copies),
        "exposed_copies": summary.per_plan(summary.exposed_copies),
        "planned_share": summary.per_plan(summary.planned),
        "slot_bytes": known.expert_bytes and known.expert_bytes * extra_rows[name],
        "break_even_tokens": break_even,
        "modelled_expert_speedup": none.time / summary.time,
        "modelled_prefill_speedup": (none.time + other_work) / (summary.time + other_work) if model else None,
    }
