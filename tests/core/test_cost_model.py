from dataclasses import replace

import numpy as np
import pytest

from ultraep_vllm.common.costs import Costs
from ultraep_vllm.core.cost_model import copy_rounds, modelled_costs, reachable_min_tokens
from ultraep_vllm.core.hardware import GPUS, MODELS


@pytest.mark.parametrize(
    ("source", "relayed", "plain"),
    [
        ([[-1, -1], [-1, -1], [-1, -1], [-1, -1]], 0, 0),
        ([[-1, -1], [0, -1], [0, -1], [-1, -1]], 2, 2),  # too few to relay
        ([[-1, -1], [0, -1], [0, -1], [0, -1]], 1, 3),
        ([[-1, -1], [0, 1], [0, 1], [0, 1]], 2, 6),
        ([[2, -1], [0, -1], [0, -1], [0, -1]], 1 + 2 / 3, 3),  # rank 1 relays, and sends an expert of its own
        ([[2, 4], [-1, -1], [-1, -1], [-1, -1]], 2, 2),  # the receiver's link is the busiest
    ],
)
def test_rounds_count_the_busiest_link(source, relayed, plain):
    rounds = [copy_rounds(Costs(relay=relay), np.array(source, np.int32), num_static=2) for relay in (True, False)]
    assert rounds == [pytest.approx(relayed), plain]


def test_a_prefetch_costs_only_what_its_overlap_time_does_not_hide():
    assert Costs(copy=100, window=50, window_per_load=0.5).delay(np.array([1, 3]), 200).tolist() == [0, 150]


def test_the_shared_expert_hides_nothing_of_a_batch_that_vllm_overlaps_itself():
    costs = Costs(copy=100, plan=60, plan_fixed=20, shared_per_load=1, shared_min_load=100)
    assert costs.plan_delay(1, np.array([100, 110, 1000])).tolist() == [160, 50, 20]
    thresholds = [replace(costs, shared_min_load=load).break_even(1, 1, 1, 1) for load in (0, 100, 1000)]
    assert thresholds == [80, 100, 160]


def test_deepseek_v3_on_an_h100():
    """44 MB cross 370 GB/s, and by the fitted rates a pair of 88 MFLOP takes 170 ns."""
    costs = modelled_costs(MODELS["deepseek-v3"], GPUS["h100"])
    assert (costs.copy, round(costs.read), round(costs.plan), round(costs.window)) == (701, 108, 294, 589)
    assert costs.break_even(0.1, num_ranks=8, num_experts=256, top_k=8) == pytest.approx((701 + 294) * 10, abs=5)
    # Below this size, the experts still wait for their weights.
    assert costs.break_even(1, num_ranks=8, num_experts=256, top_k=8) == pytest.approx(108 * 256 / 8, abs=16)


def test_a_threshold_comes_into_reach_only_where_the_most_uneven_routing_would_gain():
    def least(largest, read=0, top_k=1):
        return reachable_min_tokens(
            Costs(700, read, window_per_load=0), num_ranks=8, num_experts=16, top_k=top_k, max_batch_tokens=largest
        )

    assert [least(8192), least(4096), least(1000), least(700)] == [5600, 2048, 800, 5600]
    assert [least(4096, read=300), least(600, top_k=8)] == [5600, 700]


def test_a_threshold_comes_down_to_where_a_hidden_copy_could_split_a_hot_expert():
    def least(largest, **overlap):
        return reachable_min_tokens(
            Costs(1600, 160, 700, **overlap), num_ranks=16, num_experts=256, top_k=8, max_batch_tokens=largest
        )

    hidden = {"window": 1600, "window_per_load": 0}
    assert [least(largest, **hidden) for largest in (65536, 8192, 2048, 1024)] == [5120, 4096, 1280, 5120]
    assert least(2048, window=800, window_per_load=1) == 1600  # where the overlap time has grown to a copy
    assert least(2048, **hidden, min_window_load=800) == 1600  # past the batches of full graphs
    assert least(2048, window=1599, window_per_load=0) == 5120
