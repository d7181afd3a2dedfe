import numpy as np
import pytest

from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.placement.router_groups import GroupKeepingPolicy

GROUP_SIZE = 6


@pytest.mark.parametrize(("num_ranks", "can_gain"), [(2, True), (3, True), (8, False), (16, True)])
def test_groups_stay_whole_and_the_ranks_get_more_even(num_ranks, can_gain):
    load = np.random.default_rng(num_ranks).exponential(100, (6, 48)) * np.linspace(3, 1, 48)
    linear = np.tile(np.arange(48, dtype=np.int32).reshape(num_ranks, -1), (len(load), 1, 1))
    policy = GroupKeepingPolicy(ResolvedSettings(num_ranks, 1, num_ranks, Costs(read=10), router_group_size=GROUP_SIZE))
    layout = policy.rearranged(LoadSummary(load, 32), linear)

    def busiest(physical_to_logical):
        return sum(layer_load[layer].sum(1).max() for layer_load, layer in zip(load, physical_to_logical, strict=True))

    assert (np.sort(layout.reshape(len(load), -1)) == np.arange(48)).all()
    assert not np.ptp(layout.reshape(-1, GROUP_SIZE) // GROUP_SIZE, axis=1).any()
    assert busiest(layout) < 0.9 * busiest(linear) if can_gain else (layout == linear).all()
    np.testing.assert_array_equal(policy.rearranged(LoadSummary(load, 32), layout), layout)
