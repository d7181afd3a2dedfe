"""A replay's result as text. The HTML report shows the same pieces."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ultraep_vllm.replay.policies import POLICY_TITLES
from ultraep_vllm.replay.result import ReplayResult, Scenario


class _Column(NamedTuple):
    field: str  # Of `PolicyFigures`.
    title: str  # A star marks a modelled figure.
    format: Callable[[float], str]
    meaning: str


def _in_mebibytes(num_bytes: float) -> str:
    return f"{num_bytes / 2**20:,.1f}"


def _in_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.1 else 0}f}"


_EXPERT_COLUMNS = (
    _Column("imbalance", "imbalance", "{:.3f}".format, "the busiest rank's load over the mean, averaged; 1 is perfect"),
    _Column("worst_imbalance", "worst", "{:.3f}".format, "the highest in any layer and step"),
    _Column("copies", "copies", "{:.1f}".format, "experts sent between ranks, for each layer and step"),
    _Column("planned_share", "planned", "{:.0%}".format, "the layers that got a plan from their own batch"),
    _Column("slot_bytes", "extra MiB", _in_mebibytes, "a rank's slots and redundant experts"),
    _Column("break_even_tokens", "break-even*", "{:,}".format, "the tokens in a batch from which a plan pays"),
    _Column("modelled_layer_seconds", "layer ms*", _in_milliseconds, "a layer's expert kernels on its slowest rank"),
    _Column("modelled_expert_speedup", "experts*", "{:.2f}x".format, "the experts' speed, over no balancing"),
)
_WHOLE_MODEL_COLUMNS = (
    _Column("modelled_prefill_speedup", "prefill*", "{:.2f}x".format, "a whole prefill's speed, over no balancing"),
    _Column("modelled_ttft_seconds", "TTFT ms*", _in_milliseconds, "the time to first token, with no queue"),
    _Column("modelled_prefill_tokens_per_second", "prefill tok/s*", "{:,.0f}".format, "over all ranks"),
    _Column("modelled_decode_tokens_per_second", "decode tok/s*", "{:,.0f}".format, "over all ranks"),
    _Column("kv_cache_tokens_given_up", "KV tokens lost", "{:,}".format, "the KV cache that the extra memory takes"),
)
Table = list[list[str]]  # The header comes first.


def as_text(result: ReplayResult) -> str:
    commands = [f"  {command}" for command in command_lines(result)]
    sections = [
        [result.recommendation.text, *commands, *result.warnings],
        setup_lines(result),
        *map(_aligned, tables(result)),
        footnotes(result),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def command_lines(result: ReplayResult) -> list[str]:
    """The commands that follow the recommendation."""
    lines = []
    if result.recommendation.policy == "placement":
        lines.append(f"ultraep place TRACE --ranks {result.ranks} --domain-size {result.domain_size} -o placement.json")
    lines.append(result.recommendation.command)
    return lines


def setup_lines(result: ReplayResult) -> list[str]:
    """What was read, and what was simulated."""
    setup = (
        f"{result.ranks} ranks in domains of {result.domain_size}. Ours has {result.slots} slots a rank and "
        f"{result.redundant} redundant experts; EPLB has {result.eplb_redundant}."
    )
    if result.scaled_to_tokens is not None:
        setup = f"Scaled each step to {result.scaled_to_tokens:,} tokens. {setup}"
    if result.scenarios:
        setup += f" The recommendation and the policies' tables are for {result.policies['none'].imbalance:.2f}."
    settled = [f"{POLICY_TITLES[name]} {ratio:.2f}x" for name, ratio in result.recommendation.settled_speedups.items()]
    return [result.read, setup, f"Once the experts are arranged (modelled): {', '.join(settled[1:])}."]


def tables(result: ReplayResult) -> list[Table]:
    policy_tables = [_policy_table(result, columns) for columns in _column_sets(result)]
    return [_scenario_table(result.scenarios), *policy_tables] if result.scenarios else policy_tables


def _column_sets(result: ReplayResult) -> list[Sequence[_Column]]:
    return [_EXPERT_COLUMNS] if result.model is None else [_WHOLE_MODEL_COLUMNS, _EXPERT_COLUMNS]


def _policy_table(result: ReplayResult, columns: Sequence[_Column]) -> Table:
    rows = [["policy"] + [column.title for column in columns]]
    for name, figures in result.policies.items():
        row = [POLICY_TITLES[name]]
        for column in columns:
            value = getattr(figures, column.field)
            row.append("-" if value is None else column.format(value))
        rows.append(row)
    return rows


def _scenario_table(scenarios: Sequence[Scenario]) -> Table:
    rows = [["prefill* at an imbalance of"] + [f"{scenario.imbalance:.2f}" for scenario in scenarios]]
    for name in scenarios[0].policies:
        speedups = [scenario.policies[name].modelled_prefill_speedup for scenario in scenarios]
        rows.append([POLICY_TITLES[name]] + [f"{speedup:.2f}x" for speedup in speedups])
    rows.append(["recommended"] + [scenario.recommendation.policy for scenario in scenarios])
    return rows


def footnotes(result: ReplayResult) -> list[str]:
    basis = "* Modelled"
    if result.model:
        basis += f" for {result.model}"
    if result.gpu:
        basis += f" on {result.gpu}"
    basis += f". A copy costs {result.copy_cost:,} token-expert pairs."
    if result.step_model:
        basis += f" The times of attention and communication are from {result.step_model}."
    else:
        basis += " Some figures need --model."
    meanings = [f"{column.title}: {column.meaning}." for columns in _column_sets(result) for column in columns]
    other_notes = [note for note in result.notes if note not in result.warnings]
    return [*meanings, basis, f"Recommended slots: {result.recommended_slots}.", *other_notes]


def _aligned(rows: Table) -> list[str]:
    """The first column is aligned to the left, and the figures to the right."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for title, *figures in rows:
        padded_figures = [figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True)]
        lines.append("  ".join([title.ljust(widths[0]), *padded_figures]))
    return lines
