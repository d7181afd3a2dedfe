"""The result as text."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ultraep_vllm.replay.comparison import NAMES

WARNING = "Warning: "


class _Column(NamedTuple):
    title: str
    form: Callable[[Any], str]
    meaning: str


_COLUMNS = {
    "imbalance": _Column("imbalance", "{:.3f}".format, "the busiest rank's load over the mean, averaged; 1 is perfect"),
    "worst_imbalance": _Column("worst", "{:.3f}".format, "the highest in any layer and step"),
    "copies": _Column("copies", "{:.1f}".format, "experts sent between ranks, for each layer and step"),
    "planned_share": _Column("planned", "{:.0%}".format, "the layers that got a plan from their own batch"),
    "slot_bytes": _Column("extra MiB", lambda size: f"{size / 2**20:,.1f}", "a rank's slots and redundant experts"),
    "break_even_tokens": _Column("break-even*", "{:,}".format, "the tokens in a batch from which a plan pays"),
    "modelled_expert_speedup": _Column("experts*", "{:.2f}x".format, "the experts' speed, over no balancing"),
    "modelled_prefill_speedup": _Column("prefill*", "{:.2f}x".format, "the same with the model's other products"),
}


def cells(result: dict[str, Any]) -> list[list[str]]:
    """A header, and a row for each policy."""
    rows = [["policy", *(column.title for column in _COLUMNS.values())]]
    for name, policy in result["policies"].items():
        values = ("-" if policy[key] is None else column.form(policy[key]) for key, column in _COLUMNS.items())
        rows.append([NAMES[name], *values])
    return rows


def commands(result: dict[str, Any]) -> list[str]:
    advice, lines = result["recommendation"], []
    if advice["policy"] == "placement":
        lines.append(
            "ultraep place TRACE --ranks {ranks} --domain-size {domain_size} -o placement.json".format_map(result)
        )
    return [*lines, f"vllm serve MODEL {advice['flags']}"]


def warnings(result: dict[str, Any]) -> list[str]:
    return [note for note in result["notes"] if note.startswith(WARNING)]


def heading(result: dict[str, Any]) -> list[str]:
    scaled = "Scaled each step to {scaled_to_tokens:,} tokens. " if result["scaled_to_tokens"] else ""
    setup = (
        "{ranks} ranks in domains of {domain_size}. Ours has {slots} slots a rank and {redundant} redundant experts; "
        "EPLB has {eplb_redundant}."
    )
    return [result["read"], (scaled + setup).format_map(result)]


def remarks(result: dict[str, Any]) -> list[str]:
    basis = "".join(f" {word} {result[key]}" for word, key in (("for", "model"), ("on", "gpu")) if result[key])
    return [
        *(f"{column.title}: {column.meaning}." for column in _COLUMNS.values()),
        f"* Modelled{basis}. A copy costs {result['copy_cost']:,} token-expert pairs."
        + ("" if result["model"] else " Some figures need --model."),
        f"Recommended slots: {result['recommended_slots']}.",
        *(note for note in result["notes"] if not note.startswith(WARNING)),
    ]


def as_text(result: dict[str, Any]) -> str:
    rows = cells(result)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, values, widths)]) for name, *values in rows]
    advice = [result["recommendation"]["text"], *(f"  {line}" for line in commands(result)), *warnings(result)]
    return "\n".join([*advice, "", *heading(result), "", *lines, "", *remarks(result)])
