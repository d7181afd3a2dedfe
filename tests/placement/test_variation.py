"""Layouts that suit each kind of request, and not only their average."""

from dataclasses import replace

import numpy as np
import pytest

from tests.placement.test_layout import initial_layout, settings_for
from ultraep_vllm.core.history import NUM_KEPT_BATCHES, LoadHistory
from ultraep_vllm.placement.layout_search import choose_layout
from ultraep_vllm.placement.rebalance_policy import RebalancePolicy
from ultraep_vllm.placement.variation import varied_loads

LAYERS, EXPERTS, MEAN_LOAD = 3, 64, 1000
SETTINGS = settings_for(8)


def mixed_batches(num_tasks, num_batches, seed):
    """Each task has its own hot experts, and each batch is mostly of one or two tasks."""
    tasks = np.random.default_rng(0).lognormal(0, 0.5, (num_tasks, LAYERS, EXPERTS))
    random = np.random.default_rng(seed)
    return random.poisson(np.tensordot(random.dirichlet([0.3] * num_tasks, num_batches), tasks, 1) * MEAN_LOAD)


def summary_of(batches):
    history = LoadHistory(LAYERS, EXPERTS)
    for batch in batches:
        history.add(batch)
    return history.summary


def mean_imbalance(layout, batches):
    rank_load = np.stack([batches[:, layer, held].sum(2) for layer, held in enumerate(layout)])
    return (rank_load.max(2) / rank_load.mean(2)).mean()


def test_kept_batches_are_single_and_spread_over_the_history_by_load():
    history = LoadHistory(1, 2)
    for step in range(1, 2001):
        history.add(np.array([[10**6, step]]))
        history.add(np.array([[10**3, 0]]), num_steps=2)
    steps = [load[0, 1] for load in history.summary.kept_batches]
    assert len(steps) == NUM_KEPT_BATCHES
    assert 1800 < steps[0] < 1900
    assert np.ptp(np.diff(steps)) <= 1


def test_chance_is_no_variation_and_a_tiny_batch_hides_none():
    random = np.random.default_rng(0)
    load = np.full(EXPERTS, 50.0)
    assert len(varied_loads(load, random.poisson(load, (16, EXPERTS)).astype(float))) == 0
    kept = random.poisson(load * random.lognormal(0, 0.2, (16, EXPERTS))).astype(float)
    kept[:2] = 0
    kept[0, 0] = 1
    varied = varied_loads(load, kept)
    assert (len(varied), len(varied_loads(0 * load, kept))) == (15, 0)
    assert (varied[1:] / load).std() == pytest.approx(0.2, rel=0.15)


@pytest.mark.parametrize("is_running", [False, True])
def test_the_layout_evens_out_later_batches_of_any_mix(is_running):
    summary = summary_of(mixed_batches(3, 400, seed=1))
    by_totals = choose_layout(replace(summary, kept_batches=()), SETTINGS)
    layout = (
        RebalancePolicy(SETTINGS).rearranged(summary, by_totals) if is_running else choose_layout(summary, SETTINGS)
    )
    later = mixed_batches(3, 100, seed=2)
    assert mean_imbalance(layout, later) - 1 < 0.5 * (mean_imbalance(by_totals, later) - 1)


def test_variation_that_never_recurs_moves_no_expert_twice():
    random = np.random.default_rng(0)
    popularity = random.lognormal(0, 0.5, (LAYERS, EXPERTS))
    batches = random.poisson(popularity * random.lognormal(0, 0.2, (1500, LAYERS, EXPERTS)) * MEAN_LOAD)
    summary = summary_of(batches[:500])
    layout = RebalancePolicy(SETTINGS).rearranged(summary, initial_layout(summary, SETTINGS))
    for end in range(750, 1501, 250):
        np.testing.assert_array_equal(RebalancePolicy(SETTINGS).rearranged(summary_of(batches[:end]), layout), layout)
