"""Step 6: choose every domain's plan together, for the least time of the whole layer.

Each domain writes a *summary* of its options to the scratch memory, and the last domain to finish reads them all.
"""

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu.vectors import pick
from ultraep_kernels.support.triton_import import tl, triton

# A summary is four vectors. The first, at offset 0, holds each option's ceiling.
ROUNDS_OFFSET = tl.constexpr(search.NUM_ROUND_CHOICES)  # Each option's rounds.
PROGRAM_OFFSET = tl.constexpr(2 * search.NUM_ROUND_CHOICES)  # The program that made each option's plan.
LOWEST_OFFSET = tl.constexpr(3 * search.NUM_ROUND_CHOICES)  # The lowest ceiling within each number of rounds.
SUMMARY_SIZE = tl.constexpr(4 * search.NUM_ROUND_CHOICES)


@triton.jit
def in_layer_units(load: tl.tensor, unit_shift: tl.tensor) -> tl.tensor:
    """Convert a load from its domain's units, so that domains can be compared."""
    return tl.minimum(load.to(tl.int64) << unit_shift, search.MAX_TIME).to(tl.int32)


@triton.jit
def write_summary(
    summary: tl.tensor,
    ceiling: tl.tensor,
    num_rounds: tl.tensor,
    program: tl.tensor,
    busiest: tl.tensor,
    NUM_STRATEGIES: tl.constexpr,
) -> None:
    """The three vectors have an entry for each strategy. The option after those is to move nothing, with program -1."""
    lanes = tl.arange(0, search.NUM_ROUND_CHOICES)
    lowest_ceiling = tl.zeros_like(lanes) + busiest
    for strategy in range(NUM_STRATEGIES):
        has_enough_rounds = lanes >= pick(num_rounds, lanes == strategy)
        strategy_ceiling = pick(ceiling, lanes == strategy)
        lowest_ceiling = tl.where(has_enough_rounds, tl.minimum(lowest_ceiling, strategy_ceiling), lowest_ceiling)
    tl.store(summary + lanes, tl.where(lanes == NUM_STRATEGIES, busiest, ceiling))
    tl.store(summary + ROUNDS_OFFSET + lanes, num_rounds)
    tl.store(summary + PROGRAM_OFFSET + lanes, tl.where(lanes == NUM_STRATEGIES, -1, program))
    tl.store(summary + LOWEST_OFFSET + lanes, lowest_ceiling)


@triton.jit
def quickest_layer(summaries: tl.tensor, copy_cost: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The ceiling and the rounds of the quickest layer. A tie goes to fewer rounds."""
    num_rounds = tl.arange(0, search.NUM_ROUND_CHOICES)
    ceiling = tl.zeros_like(num_rounds)
    for domain in range(tl.num_programs(1)):
        lowest_ceiling = tl.load(summaries + domain * SUMMARY_SIZE + LOWEST_OFFSET + num_rounds, cache_modifier=".cg")
        ceiling = tl.maximum(ceiling, lowest_ceiling)
    time = tl.minimum(ceiling + num_rounds.to(tl.int64) * copy_cost, search.MAX_TIME).to(tl.int32)
    best_rounds = tl.min(tl.where(time == tl.min(time), num_rounds, search.NUM_ROUND_CHOICES))
    return pick(ceiling, num_rounds == best_rounds), best_rounds


@triton.jit
def first_option_within(summary: tl.tensor, max_ceiling: tl.tensor, max_rounds: tl.tensor) -> tl.tensor:
    """The program of the domain's first option that is within this ceiling and these rounds."""
    options = summary + tl.arange(0, search.NUM_ROUND_CHOICES)
    ceiling = tl.load(options, cache_modifier=".cg")
    num_rounds = tl.load(options + ROUNDS_OFFSET, cache_modifier=".cg")
    program = tl.load(options + PROGRAM_OFFSET, cache_modifier=".cg")
    return tl.min(tl.where((ceiling <= max_ceiling) & (num_rounds <= max_rounds), program, search.INT_MAX))
