"""The layout in which vLLM's loaders put the experts, and the layouts with which a server may start instead.

A layout here is `Layout.physical_to_logical`: [layers, ranks, static], with -1 in an unused row.
"""

import numpy as np
from vllm.distributed.eplb.eplb_state import EplbState

from ultraep_vllm.common.arrays import Int32Array, Int64Array
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.layout import Layout, RankCapacity, linear_homes
from ultraep_vllm.placement.history_file import SavedHistory
from ultraep_vllm.placement.layout_search import choose_layout
from ultraep_vllm.placement.router_groups import GroupKeepingPolicy
from ultraep_vllm.vllm_compat import releases


def loader_layout(capacity: RankCapacity, num_experts: int, num_built_redundant: int) -> Int32Array:
    """[ranks, static], for any layer. A model without support for EPLB builds no redundant experts."""
    if num_built_redundant:
        logical_ids = EplbState.build_initial_global_physical_to_logical_map(num_experts, num_built_redundant)
        return np.reshape(logical_ids, (capacity.num_ranks, -1))
    return np.asarray(_with_unused_rows(linear_homes(1, num_experts, capacity.num_ranks), capacity)[0])


def from_home_ranks(home_ranks: Int64Array, capacity: RankCapacity) -> Int32Array:
    """Any redundant experts are copies of the next ranks' experts, until a rebalance check knows better."""
    layout = _with_unused_rows(home_ranks, capacity)
    if capacity.num_redundant:
        for layer, homes in zip(layout, layout.copy(), strict=True):
            for rank, rows in enumerate(layer):
                candidates = np.roll(homes, -1 - rank, 0).ravel()
                is_unused = rows < 0
                rows[is_unused] = np.resize(candidates[candidates >= 0], is_unused.sum())
    return layout


def from_initial_placement(path: str, layers: list[int], num_experts: int, capacity: RankCapacity) -> Int32Array:
    """The layout in a file of EPLB's `initial_placement`. vLLM has already checked it against the ranks."""
    plan = releases.read_initial_placement(path)
    try:
        rows = [plan.row(layer, num_experts, capacity.num_global_static, capacity.num_ranks) for layer in layers]
    except ValueError as error:
        raise BalancerError(f"{error}: make the file with `ultraep place --format vllm --model MODEL`") from None
    return np.reshape(rows, (len(layers), capacity.num_ranks, -1)).astype(np.int32)


def from_history(
    history: SavedHistory, linear: Int32Array, capacity: RankCapacity, domain_size: int, router_group_size: int | None
) -> Int32Array:
    settings = ResolvedSettings(
        capacity.num_ranks,
        capacity.num_slots,
        domain_size,
        Costs(read=history.read_cost),
        num_redundant=capacity.num_redundant,
        router_group_size=router_group_size,
    )
    if router_group_size:
        return GroupKeepingPolicy(settings).rearranged(history.summary, linear)
    return choose_layout(history.summary, settings)


def _with_unused_rows(home_ranks: Int64Array, capacity: RankCapacity) -> Int32Array:
    homes = Layout.from_home_ranks(home_ranks, capacity.num_ranks).physical_to_logical
    return np.pad(homes, [(0, 0), (0, 0), (0, capacity.num_static - homes.shape[2])], constant_values=-1)
