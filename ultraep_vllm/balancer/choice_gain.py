"""Predict whether choosing each batch's copies saves more than its kernel costs. See docs/development/decoding.md."""

import numpy as np

from ultraep_kernels.remap.choose import MAX_CHOSEN_PAIRS
from ultraep_kernels.remap.copy_search import READ_TIME, search_on_cpu
from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.balancer.forecast import CHOOSES_COPIES, Forecast, RowFormat, shares_in
from ultraep_vllm.balancer.routes import small_batch_pairs
from ultraep_vllm.balancer.scenarios import Scenarios
from ultraep_vllm.common.arrays import FloatArray, Int32Array
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.homes import find_homes, find_redundant
from ultraep_vllm.placement.estimate import chance_of_load, uniform_draws

# Assumed: the kernel's time on a GPU beyond the lookup's. It has a fixed part, and parts for each pair and each move.
CHOICE_SECONDS = 1.5e-6
SECONDS_PER_PAIR = 1e-9
SECONDS_PER_MOVE = 0.25e-6
# With more redundant experts than this, the search ends unfinished, and judging it takes the host too long.
MAX_REDUNDANT = 64
# More redundant experts make a sample dearer, and the gain clearer.
_MAX_SAMPLES = 32
_SAMPLED_REDUNDANT = 512


def read_times(settings: ResolvedSettings) -> Int32Array:
    """The kernel's `read_times`."""
    return np.rint(READ_TIME / settings.speeds).astype(np.int32)


def choice_time(costs: Costs, num_pairs: float, num_moves: FloatArray) -> FloatArray:
    """What the kernel adds to a layer, in token-expert pairs. It is 0 if their time is unknown."""
    seconds = CHOICE_SECONDS + SECONDS_PER_PAIR * num_pairs + SECONDS_PER_MOVE * num_moves
    return seconds / (costs.pair_seconds or np.inf)


def mark_worthwhile_layers(
    forecast: Forecast, physical_to_logical: Int32Array, scenarios: Scenarios, bucket: int, settings: ResolvedSettings
) -> None:
    """Set `CHOOSES_COPIES` where the choice beats the forecast's table on random batches of these scenarios.

    The cost of an agreement has no part in this, because its bucket pays that either way.
    """
    num_pairs = small_batch_pairs(bucket)
    if num_pairs > MAX_CHOSEN_PAIRS or not settings.can_choose_copies(bucket) or settings.num_redundant > MAX_REDUNDANT:
        return
    num_samples = min(_SAMPLED_REDUNDANT // settings.num_redundant, _MAX_SAMPLES)
    savings, num_moves = _sample_savings(
        forecast.rows,
        forecast.row_format,
        physical_to_logical,
        scenarios,
        uniform_draws(num_samples, physical_to_logical[0].size),
        read_times(settings),
        float(settings.costs.read),
    )
    forecast.rows[:, CHOOSES_COPIES] = savings > choice_time(settings.costs, num_pairs, num_moves)


@cached_njit(nogil=True)
def _sample_savings(
    rows: Int32Array,
    row_format: RowFormat,
    physical_to_logical: Int32Array,
    scenarios: Scenarios,
    draws: FloatArray,
    rank_read_times: Int32Array,
    read_cost: float,
) -> tuple[FloatArray, FloatArray]:
    """Each layer's mean saving, and its mean number of moves. `draws` is [samples, static ids]."""
    num_static = row_format.num_static
    savings = np.zeros(len(rows))
    num_moves = np.zeros(len(rows))
    for layer in range(len(rows)):
        static_to_logical = physical_to_logical[layer].ravel()
        homes = find_homes(static_to_logical, row_format.num_experts)
        redundant_to_home = find_redundant(static_to_logical, row_format.num_experts)
        shares = shares_in(rows[layer], row_format)
        for index, sample in enumerate(draws):
            loads = scenarios.loads[layer, index % scenarios.num_filled[layer]]
            holders = np.full(len(static_to_logical), -1, np.int32)
            by_table = np.zeros(row_format.num_ranks)
            for static_id, expert in enumerate(static_to_logical):
                rank, row = divmod(static_id, num_static)
                load = loads[expert] * shares[rank, row]
                if sample[static_id] < chance_of_load(load):
                    by_table[rank] += max(load, read_cost) * rank_read_times[rank]
                    holders[homes[expert]] = homes[expert]

            num_moves[layer] += search_on_cpu(holders, redundant_to_home, rank_read_times) / len(draws)
            by_choice = np.zeros(row_format.num_ranks)
            for expert, home in enumerate(homes):
                if holders[home] >= 0:
                    rank = holders[home] // num_static
                    by_choice[rank] += max(loads[expert], read_cost) * rank_read_times[rank]
            savings[layer] += (by_table.max() - by_choice.max()) / READ_TIME / len(draws)
    return savings, num_moves
