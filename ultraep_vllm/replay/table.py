"""The result as text."""

from collections.abc import Callable
from typing import Any

from ultraep_vllm.replay.comparison import NAMES

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "imbalance": ("imbalance", "{:.3f}".format),
    "worst_imbalance": ("worst", "{:.3f}".format),
    "copies": ("copies a layer", "{:.1f}".format),
    "planned_share": ("planned", "{:.0%}".format),
    "slot_bytes": ("extra MiB a rank", lambda size: f"{size / 2**20:,.1f}"),
    "break_even_tokens": ("break-even tokens*", "{:,}".format),
    "modelled_expert_speedup": ("experts*", "{:.2f}x".format),
    "modelled_prefill_speedup": ("prefill*", "{:.2f}x".format),
}


def cells(result: dict[str, Any]) -> list[list[str]]:
    """A header, and a row for each policy."""
    rows = [["policy", *(title for title, _ in _COLUMNS.values())]]
    for name, policy in result["policies"].items():
        rows.append(
            [NAMES[name], *("-" if policy[key] is None else form(policy[key]) for key, (_, form) in _COLUMNS.items())]
        )
    return rows


def heading(result: dict[str, Any]) -> str:
    return (
        "Steps: {steps:,}. {layers} MoE layers of {experts} experts; {ranks} ranks in domains of {domain_size}, "
        "{slots} slots a rank, {redundant} redundant experts."
    ).format_map(result)


def remarks(result: dict[str, Any]) -> list[str]:
    basis = "for {model} on {gpu}".format_map(result) if result["model"] else "without a model; give --model for more"
    return [
        f"* Modelled {basis}. A copy costs {result['copy_cost']:,} token-expert pairs.",
        f"Recommended slots: {result['recommended_slots']}.",
        *result["notes"],
    ]


def as_text(result: dict[str, Any]) -> str:
    rows = cells(result)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, values, widths)]) for name, *values in rows]
    return "\n".join([heading(result), "", *lines, "", *remarks(result)])
