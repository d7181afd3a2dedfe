"""Small batches with redundant experts, through the server's own forecasts and choice of a layout."""

from dataclasses import replace

import numpy as np
import pytest

from ultraep_vllm.balancer.agreement import with_agreement
from ultraep_vllm.balancer.hedging import hedge_shares
from ultraep_vllm.balancer.prediction import CautiousPredictor
from ultraep_vllm.balancer.time_samples import work_saved_in_small_batches
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.placement.estimate import copy_waits
from ultraep_vllm.placement.layout_search import choose_layout
from ultraep_vllm.placement.rebalance_policy import RebalancePolicy
from ultraep_vllm.replay.simulation import Simulation

READ, EXPERTS = 200, 128
COSTS = Costs(copy=1600, read=READ, plan=700, window=1400, pair_seconds=0.07e-6)
SETTINGS = ResolvedSettings(8, 2, 8, COSTS, num_redundant=8, top_k=8, min_tokens=5000, route="auto")
POPULARITY = np.random.default_rng(0).dirichlet([3] * EXPERTS, 4)


def served(num_pairs, settings=SETTINGS, layout=None, popularity=POPULARITY):
    """The simulation, and its outcome for 32 batches after a warm-up."""
    summary = LoadSummary(popularity * num_pairs, 300)
    loads = np.random.default_rng(0).multinomial(num_pairs, popularity, (40, len(popularity))).astype(np.int32)
    simulation = Simulation(settings, choose_layout(summary, settings) if layout is None else layout, summary)
    simulation.run(loads[:8])
    return simulation, simulation.run(loads[8:])


def test_copies_are_chosen_and_charged_only_where_that_repays_the_kernel():
    _, chosen = served(128)
    _, too_dear = served(128, replace(SETTINGS, costs=replace(COSTS, pair_seconds=1e-9)))
    _, all_active = served(4096)
    assert (chosen.delay.min() > 0, too_dear.delay.max(), all_active.delay.max()) == (True, 0, 0)
    assert chosen.time < 0.96 * too_dear.time


def test_ranks_agree_only_at_sizes_where_that_repays_the_all_reduce():
    by_table = replace(SETTINGS, has_gathered_ids=False)
    quick, slow = (with_agreement(by_table, cost, EXPERTS) for cost in (40, 2 * READ))
    _, agreed = served(128, quick)
    assert agreed.delay.min() > 40
    assert served(128)[1].time < agreed.time < served(128, by_table)[1].time
    assert (served(1024, quick)[1].delay.max(), slow.agreeing_buckets) == (0, ())
    assert with_agreement(SETTINGS, 40, EXPERTS) == SETTINGS
    assert with_agreement(replace(by_table, min_tokens=17), 10, EXPERTS).agreeing_buckets[-1] == 7


def test_the_reported_saving_does_not_count_a_read_for_each_copy_that_took_turns():
    logical = np.array([[[0, 1], [0, 2]]], np.int32)
    pairs = np.array([[[160, 320], [160, 320]]], np.int32)
    load, unbalanced_rank = np.full((1, 3), 320), np.array([[0, 0, 1]])
    saved = work_saved_in_small_batches(pairs, logical, load, unbalanced_rank, 10, float(READ), np.ones(2))
    assert saved == pytest.approx(10 * READ / 2, rel=0.05)


def test_a_decoding_server_moves_its_redundant_experts_onto_all_ranks_and_then_rests():
    vllms_layout = np.tile(np.arange(EXPERTS + 8, dtype=np.int32) % EXPERTS, (4, 1)).reshape(4, 8, -1)
    summary = LoadSummary(POPULARITY * 128, 300)
    layout = RebalancePolicy(SETTINGS).rearranged(summary, vllms_layout)
    for held in layout:
        assert (np.bincount(held.ravel())[held] > 1).any(1).all()
    assert served(128, layout=layout)[1].time < 0.95 * served(128, layout=vllms_layout)[1].time
    assert np.array_equal(RebalancePolicy(SETTINGS).rearranged(summary, layout), layout)


def test_no_rank_reads_more_than_without_redundant_experts():
    _, outcome = served(4800, replace(SETTINGS, num_ranks=32, num_redundant=32))
    assert outcome.busiest_time.max() == EXPERTS / 32 * READ


def test_a_cold_expert_does_not_tempt_the_table_into_a_read_too_many():
    popularity = POPULARITY * np.where(np.arange(EXPERTS) % 4, 1, 0.1)
    popularity /= popularity.sum(1, keepdims=True)
    _, outcome = served(1024, replace(SETTINGS, num_ranks=32, num_redundant=32), popularity=popularity)
    assert outcome.busiest_time.max() == EXPERTS / 32 * READ


def test_the_last_small_batch_of_an_interval_is_kept_as_it_ran():
    simulation = Simulation(replace(SETTINGS, num_redundant=0), np.arange(EXPERTS, dtype=np.int32).reshape(1, 8, -1))
    loads = np.random.default_rng(0).multinomial(128, POPULARITY[:1], (96, 1)).astype(np.int32)
    simulation.run(loads)
    np.testing.assert_array_equal(simulation.recorder.load_summary().kept_batches[-3:], loads[31::32])


def test_a_replica_that_only_the_forecast_wants_gets_no_load():
    logical = np.array([[0, 1, -1], [2, 3, 0]], np.int32)
    for usual_load, replica_load in [(900, 400), (100, 0)]:
        row_load = np.array([[500.0, 100, 0], [100, 100, 400]])
        loads = np.array([[900.0, 100, 100, 100], *[[usual_load, 100, 100, 100]] * 5])
        hedge_shares(logical, row_load, loads, float(READ), np.ones(2))
        assert row_load[1, 2] == pytest.approx(replica_load, abs=60)


@pytest.mark.parametrize(("scatter", "trust"), [(0, 1), (0.3, 0)])
def test_a_young_trend_counts_only_if_its_batches_are_alike(scatter, trust):
    random = np.random.default_rng(0)
    usual, shifted = POPULARITY[:1], POPULARITY[1:2]
    predictor = CautiousPredictor(1, EXPERTS, lag=1)
    predictor.start_from(LoadSummary(usual * 10**5, 1000))
    for _ in range(4):
        predictor.add([random.poisson(shifted * 10**5 * random.lognormal(0, scatter, EXPERTS))], 1)
    trend = (shifted - usual)[0]
    assert (predictor.shares - usual)[0] @ trend / (trend @ trend) == pytest.approx(trust, abs=0.1)


def test_the_table_alone_copies_nothing_on_demand():
    by_table, num_pairs = replace(SETTINGS, route="table"), np.array([10.0**5])
    assert copy_waits(by_table, num_pairs).tolist() == [[200, 1800]]
    assert np.isinf(copy_waits(replace(by_table, prefetch=False), num_pairs)).all()
    assert np.isfinite(copy_waits(replace(SETTINGS, prefetch=False), num_pairs)).all()
