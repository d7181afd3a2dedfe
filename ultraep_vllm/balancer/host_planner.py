"""Compute on the CPU the plan that the device would make, and what it would save over the lookup table."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ultraep_kernels.planner.cpu.layer import plan_layer_on_cpu
from ultraep_kernels.planner.search import count_strategies
from ultraep_kernels.remap.split import split_on_cpu
from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.balancer.batch_load import busiest_time, on_demand_rounds, planned_pairs
from ultraep_vllm.balancer.forecast import RowFormat, reset_row, shares_in, source_in, with_replicas
from ultraep_vllm.balancer.routes import SWITCHED, mean_load_in
from ultraep_vllm.common.arrays import BoolArray, FloatArray, Int32Array, Int64Array
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.cost_model import CompiledCosts, plan_delay, row_time
from ultraep_vllm.core.handicaps import planner_handicaps
from ultraep_vllm.core.homes import find_homes, find_redundant


class PlannerSettings(NamedTuple):
    """What the planner is told in one bucket, on the device and here."""

    copy_cost: int
    read_cost: int
    domain_size: int
    num_strategies: int
    has_redundant: bool
    handicaps: Int32Array

    @classmethod
    def of(cls, settings: ResolvedSettings, bucket: int) -> Self:
        mean_load = mean_load_in(bucket, settings.num_ranks)
        return cls(
            copy_cost=settings.costs.planner_copy_at(mean_load, settings.num_slots),
            read_cost=round(settings.costs.read),
            domain_size=settings.domain_size,
            num_strategies=count_strategies(settings.num_slots),
            has_redundant=settings.num_redundant > 0,
            handicaps=planner_handicaps(settings),
        )


@cached_njit(nogil=True)
def plan_on_host(
    load: Int64Array, physical_to_logical: Int32Array, row: Int32Array, row_format: RowFormat, planner: PlannerSettings
) -> tuple[Int32Array, Int32Array]:
    """Plan one layer's `load` [experts] under a forecast's `row`.

    Returns the loads [ranks, static + slots], and the slots' sources [ranks, slots].
    """
    static_to_logical = physical_to_logical.ravel()
    counts = np.zeros((1, len(static_to_logical)), np.int32)
    for expert, home in enumerate(find_homes(static_to_logical, len(load))):
        counts[0, home] = load[expert]
    if planner.has_redundant:
        redundant = find_redundant(static_to_logical, len(load))
        hints = row[row_format.hints_start : row_format.hints_end]
        unused_output = np.empty_like(redundant[0])
        split_on_cpu(counts, hints, redundant, unused_output, np.int64(0), planner.read_cost, planner.domain_size)
    prefetched = source_in(row, row_format)
    source = np.full(prefetched.shape, -1, np.int32)
    quota = np.zeros(prefetched.shape, np.int32)
    plan_layer_on_cpu(
        counts[0],
        planner.copy_cost,
        prefetched,
        planner.domain_size,
        planner.num_strategies,
        source,
        quota,
        planner.read_cost,
        planner.handicaps,
    )
    return planned_pairs(counts[0], source, quota), source


@cached_njit(nogil=True)
def plan_savings(
    load: Int64Array,
    routes: NDArray[np.int8],
    was_planned: BoolArray,
    pairs: Int32Array,
    rounds: FloatArray,
    physical_to_logical: Int32Array,
    version: Int64Array,
    forecast: tuple[Int32Array, Int64Array],
    row_format: RowFormat,
    planner: PlannerSettings,
    costs: CompiledCosts,
    speeds: FloatArray,
    waterfill_per_load: float,
) -> FloatArray:
    """[layers]: the modelled time that a plan saved on one batch, or would have saved, over the forecast's table.

    load: [layers, experts].
    was_planned, pairs, rounds: as in the batch's record.
    forecast: its rows and its version.
    """
    savings = np.zeros(len(load))
    for layer in range(len(load)):
        mean_load = load[layer].sum() / row_format.num_ranks
        if mean_load == 0:
            continue
        row = forecast[0][layer].copy()
        if forecast[1][layer] != version[layer]:
            reset_row(row, row_format, physical_to_logical[layer])
        table_time = _table_time(load[layer], physical_to_logical[layer], row, row_format, costs, speeds)
        total_time = 0.0
        for expert_load in load[layer]:
            total_time += row_time(costs, expert_load)
        even_time = total_time / speeds.sum()
        # Waterfill takes the shared expert's work off the busiest rank, so that much imbalance needs no plan.
        table_time -= min(waterfill_per_load * mean_load, max(table_time - even_time, 0.0))
        if routes[layer] == SWITCHED:
            table_time += costs.plan_fixed

        # No plan beats a perfect balance with no copies, so the planner runs only where that would beat the table.
        plan_time = even_time + plan_delay(costs, 0.0, mean_load)
        if plan_time < table_time:
            layer_pairs = pairs[layer]
            layer_rounds = rounds[layer]
            if not was_planned[layer]:
                layer_pairs, source = plan_on_host(load[layer], physical_to_logical[layer], row, row_format, planner)
                layer_rounds = on_demand_rounds(source, source_in(row, row_format), row_format.num_static, costs)
            plan_time = busiest_time(layer_pairs, costs, speeds) + plan_delay(costs, layer_rounds, mean_load)
        savings[layer] = table_time - plan_time
    return savings


@cached_njit(nogil=True)
def _table_time(
    load: Int64Array,
    physical_to_logical: Int32Array,
    row: Int32Array,
    row_format: RowFormat,
    costs: CompiledCosts,
    speeds: FloatArray,
) -> float:
    logical = with_replicas(physical_to_logical, source_in(row, row_format))
    shares = shares_in(row, row_format)
    slowest = 0.0
    for rank in range(len(logical)):
        time = 0.0
        variance = 0.0
        for column, share in enumerate(shares[rank]):
            mean_pairs = load[logical[rank, column]] * share
            time += row_time(costs, mean_pairs)
            variance += mean_pairs * (1 - share)
        # The table assigns tokens by a hash, so a rank's load scatters by about one binomial standard deviation.
        slowest = max(slowest, (time + np.sqrt(variance)) / speeds[rank])
    return slowest
