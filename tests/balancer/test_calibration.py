"""The costs that are measured at start, on clocks that the tests set."""

import time
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

from testbed.ranks import run_ranks
from tests.balancer.model import TOP_K, Model, skewed_ids
from ultraep_vllm.balancer import calibration, tuning
from ultraep_vllm.core.cost_model import WINDOW_SECONDS
from ultraep_vllm.distributed.side_stream import InlineSideStream, ThreadSideStream

PAIR = 1e-6


def started(group, **settings):
    model = Model(group, **{"copy_cost": None, "overlap": None, "min_tokens": None, "banks": 2} | settings)
    model.shape = replace(model.shape, pair_seconds=PAIR)
    return model.start()


def tuning_of(model):
    found = model.balancer.remapper.recorder.settings
    assert [[bank.route_for(0, found.min_tokens - less).is_large for less in (0, 1)] for bank in model.banks] == [
        [True, False]
    ] * 2
    return found


def with_sleeps_for_work(group):
    """A sleep needs no core, so whether two overlap depends on the side stream alone."""
    found = []
    for side_stream, settings in (
        (ThreadSideStream(0, 60), {}),
        (InlineSideStream(), {}),
        (ThreadSideStream(0, 60), {"prefetch": False}),
        (InlineSideStream(), {"copy_cost": 1}),
    ):
        with (
            patch.object(tuning, "_product", return_value=partial(time.sleep, 0.04)),
            patch.object(tuning, "_copy_seconds", return_value=PAIR),
            patch.object(tuning, "_on_demand_copy", return_value=lambda *_: time.sleep(0.045)),
            patch.object(tuning, "bind_host_prefetch", return_value=lambda *_: time.sleep(0.045)),
            patch.object(
                tuning, "make_side_stream", return_value=side_stream if group.rank else ThreadSideStream(0, 60)
            ),
        ):
            found.append(tuning_of(started(group, **settings)))
    return found


def calibrated(group):
    """Rank 0 waits for rank 1 in the plan's collective, and each rank waits for the other in some gaps."""
    found = []
    for settings in ({}, {"min_tokens": 5}):
        with (
            patch.object(tuning, "_copy_seconds", return_value=99.5 * PAIR),
            patch.object(tuning, "_read_seconds", return_value=PAIR),
            patch.object(tuning, "_overlap", return_value=0.5),
        ):
            model = started(group, **settings)
        with patch.object(calibration, "time_repeatedly", lambda _, work: work() or [900.5, 399.5][group.rank] * PAIR):
            plan = partial(model.balancer.remap_by_plan, 0)
            calibration.calibrate_plan(model.banks, group, plan, 64, is_captured=True)
        waits, stall = np.array([[0, 1, 0], [1, 0, 0]][group.rank]), np.array([0, 0, 1])
        passes = [
            (tokens, list((60 + 3 * tokens * TOP_K / 2) * PAIR + waits + stall + compiling))
            for compiling in (1, 0)
            for tokens in (400, 100)
        ]
        calibration.calibrate_overlap_time(model.banks, group, passes)
        found.append(tuning_of(model))
        assert model.report().totals.batches.sum() == 0
    return found


def with_a_given_copy_cost(group):
    found = []
    for slowness in (1, 50):
        with patch.object(tuning, "time_once", return_value=1e-3 * slowness * (1 + group.rank)):
            found.append(tuning_of(Model(group, copy_cost=811, min_tokens=None, banks=2).start()))
    return found


def in_full_graphs(group):
    """A copy takes 100 pairs. Each case is a gap without the kernel's prefetch, and with it on the quicker rank."""
    model, found = started(group, copy_cost=100, overlap=1), {}
    settings = tuning_of(model)
    for gaps in [(400, 420), (400, 460), (80, 100)]:
        calibration.apply_settings(model.banks, settings)
        plain, with_prefetch = ([(64, [(gap + 900 * group.rank) * PAIR] * 2)] for gap in gaps)
        pays = calibration.calibrate_kernel_prefetch(model.banks, group, plain, with_prefetch)
        found[gaps] = pays, tuning_of(model).costs
    return found


def without_overlap(group):
    with patch.object(tuning, "_overlap", return_value=0):
        model = started(group, copy_cost=1, min_tokens=16)
    for _ in range(4):
        for layer in range(3):
            model.run(layer, model.inputs(0, 400), skewed_ids(layer, 400, 8).to(group.device))
        totals = model.report().totals
    return int(totals.prefetches.sum()), int(totals.copies.sum())


def all_cases(group):
    cases = with_sleeps_for_work, calibrated, with_a_given_copy_cost, in_full_graphs, without_overlap
    return {case: case(group) for case in cases}


@pytest.fixture(scope="module")
def found():
    first, second = run_ranks(2, all_cases)
    assert first == second
    return first


def test_overlap_time_counts_only_where_every_ranks_copy_runs_beside_its_arithmetic(found):
    beside, *without = found[with_sleeps_for_work]
    assert 0.5 <= beside.costs.overlap <= 1
    assert beside.costs.window == pytest.approx(WINDOW_SECONDS / PAIR * beside.costs.overlap)
    for settings in without:
        assert (settings.costs.overlap, settings.costs.window, settings.costs.window_per_load) == (0, 0, 0)


def test_with_no_measured_overlap_a_given_copy_cost_prefetches_nothing(found):
    prefetches, copies = found[without_overlap]
    assert prefetches == 0 < copies


def test_full_graphs_get_a_window_only_where_the_kernel_hides_a_copy_for_less_than_it_saves(found):
    (pays, costs), *slowed_or_short = found[in_full_graphs].values()
    assert (pays, costs.overlap, costs.min_window_load) == (True, pytest.approx(0.8), 0)
    for pays, costs in slowed_or_short:
        assert (pays, costs.overlap) == (False, 1)
        assert costs.window_at(64) == 0 < costs.window_at(65)


def test_a_plans_time_raises_the_threshold_unless_that_is_given(found):
    chosen, given = found[calibrated]
    assert chosen.costs.plan == given.costs.plan == pytest.approx(399.5)
    assert (chosen.min_tokens, given.min_tokens) == (500, 5)


def test_the_overlap_time_leaves_out_waits_stalls_and_compiling(found):
    costs = found[calibrated][0].costs
    assert (costs.window, costs.window_per_load) == pytest.approx((30, 1.5))


def test_with_a_given_copy_cost_and_overlap_no_choice_depends_on_a_clock(found):
    quick, slow = found[with_a_given_copy_cost]
    assert slow.costs.pair_seconds == pytest.approx(50 * quick.costs.pair_seconds)
    assert replace(slow, costs=replace(slow.costs, pair_seconds=quick.costs.pair_seconds)) == quick
    assert (round(quick.costs.read), round(quick.costs.window), quick.min_tokens) == (124, 681, 811)


@pytest.mark.parametrize(
    ("points", "line"),
    [
        ({10: 25, 40: 85}, (5, 2)),
        ({10: 10, 40: 100}, (0, 1)),  # attention grows faster than a line
        ({10: 30, 40: 20}, (20, 0)),  # noise
        ({10: 30}, (30, 0)),
    ],
)
def test_the_line_never_promises_more_than_was_measured(points, line):
    assert calibration.line_under(points) == pytest.approx(line)
