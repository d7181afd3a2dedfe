"""A server's steps on made-up clocks: its trials, its measured gain, its slow ranks and its costs."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from testbed.ranks import run_ranks
from tests.balancer.model import TOP_K, Model
from ultraep_kernels import stopwatch
from ultraep_vllm.balancer import steps
from ultraep_vllm.balancer.calibration import apply_settings
from ultraep_vllm.balancer.routes import Activity
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.placement.rebalance_policy import RebalancePolicy

LAYERS, EXPERTS, TOKENS = 2, 8, 480
PAIR_SECONDS = 1e-4
DENSE_SECONDS = 0.02  # In each layer.
EVEN = np.ones(EXPERTS)
SKEWED = np.repeat([3, 1], 4)  # The first rank has 1.5 times the mean load.


class Server:
    """Each rank's clock moves by its own experts' time, and then on to the slowest rank's."""

    def __init__(self, model, mode="ultraep", **costs):
        self.model, self.group, self.balancer = model, model.group, model.balancer
        self.recorder = self.balancer.remapper.recorder
        costs = Costs(**{"copy": 4, "plan": 2, "window": 100, "pair_seconds": PAIR_SECONDS} | costs)
        apply_settings(model.banks, replace(self.recorder.settings, costs=costs))
        self.expert_overhead = costs.expert_overhead_seconds / PAIR_SECONDS
        self.steps = steps.Steps(model.banks, mode)
        self.now = 0.0
        stopwatch.time = SimpleNamespace(perf_counter_ns=lambda: round(self.now * 1e9))
        self.shared_random, self.own_random = np.random.default_rng(0), np.random.default_rng(1 + self.group.rank)
        self.activities, self.step_seconds, self.rank_loads = [], [], []

    def run(self, count, popularity, *, tokens=TOKENS, speeds=(1, 1), noise=0.0, overhead=0.0, read=0):
        x = self.model.inputs(0, tokens)
        for _ in range(count):
            activity, started = self.balancer.remapper.forecasts.activity, self.now
            self.steps.begin()
            for layer in range(LAYERS):
                ids = torch.tensor(self.shared_random.choice(EXPERTS, (tokens, TOP_K), p=popularity / popularity.sum()))
                physical = self.balancer.remap(layer, ids)
                rows = physical.flatten().bincount(minlength=2 * self.model.capacity.num_local_experts).view(2, -1)
                work = float(((rows.clamp(min=read) + self.expert_overhead) * (rows > 0))[self.group.rank].sum())
                seconds = work * PAIR_SECONDS / speeds[self.group.rank] * math.exp(noise * self.own_random.normal())
                self.balancer.start_experts(layer)
                self.now += seconds
                self.balancer.stop_experts(layer)
                self.model.assert_same_answer(self.model.compute(layer, x, physical)[0], layer, x, ids)
                self.now += max(self.group.gather(seconds)) - seconds
                self.now += DENSE_SECONDS + overhead * (activity is Activity.BALANCE)
            self.steps.end()
            self.activities.append(activity)
            self.step_seconds.append(self.now - started)
            self.rank_loads.append(rows.sum(1).tolist())
        return self

    def timings(self, window="total"):
        return self.recorder.report(None).timings[window]

    def saved_share(self):
        timings = self.timings()
        return [timings.share_of_step(seconds) for seconds in timings.saved_seconds]


def stories(group):
    """One pair of processes serves all the tests, because it takes long to start."""
    model = Model(group, layers=LAYERS, route="auto", min_tokens=64, poison_slots=True).start()
    first_settings = model.balancer.remapper.recorder.settings
    first_layout = model.layout_state.layout.physical_to_logical

    def server(mode="ultraep", settings=(), **costs):
        model.move(first_layout)
        apply_settings(model.banks, replace(first_settings, **dict(settings)))
        return Server(model, mode, **costs)

    told = {}
    for story in STORIES:
        told[story.__name__] = story(server)
    return told


def skew(server):
    served = server().run(5, SKEWED)
    before_any_trial = served.timings().saved_seconds
    served.run(45, SKEWED, noise=0.03)
    return before_any_trial, served.activities, served.saved_share()


def noise(server):
    served = server(copy_seconds=4 * PAIR_SECONDS).run(90, EVEN, noise=0.15)
    settings = served.recorder.settings
    return served.saved_share(), settings.rank_speed, settings.costs.pair_seconds


def layout(server):
    def mean_step(served, tokens):
        return np.mean(served.run(64, SKEWED, tokens=tokens).step_seconds).round(6)

    results = []
    for tokens, overhead in ((TOKENS, 0), (40, 0), (TOKENS, 80 * PAIR_SECONDS)):
        unbalanced = mean_step(server("observe", expert_overhead_seconds=overhead), tokens)
        served = server("observe", expert_overhead_seconds=overhead)
        served.model.move(np.tile([[0, 1, 4, 5], [2, 3, 6, 7]], (LAYERS, 1, 1)))
        results.append((1 - mean_step(served, tokens) / unbalanced, served.saved_share()))
    return results


def slow_rank(server):
    results = {}
    for route in ("plan", "table"):
        served = server(settings={"route": route}).run(10, EVEN, speeds=(1, 0.5), noise=0.03)
        early = served.recorder.settings.rank_speed
        served.run(20, EVEN, speeds=(1, 0.5), noise=0.03)
        slow = served.recorder.settings, served.timings("latest").time_imbalance, served.timings().rank_speed
        results[route] = early, *slow, served.rank_loads[-1], served.run(12, EVEN).recorder.settings.rank_speed
    return results


def loss(server):
    steps.STOPPED_BATCHES = 30
    served = server().run(60, EVEN, noise=0.03, overhead=0.01)
    is_stopped, share = served.steps.is_stopped, served.saved_share()
    return is_stopped, share, served.run(25, EVEN).activities


def poor_calibration(server):
    wrong_unit = server(pair_seconds=PAIR_SECONDS / 4, copy=40, copy_seconds=10 * PAIR_SECONDS).run(20, SKEWED)
    mended_unit = wrong_unit.recorder.settings.costs
    wrong_read = server(read=40, copy_seconds=4 * PAIR_SECONDS)
    for _ in range(52):
        wrong_read.run(1, wrong_read.shared_random.lognormal(0, 2, EXPERTS), read=160)
    mended_read = wrong_read.recorder.settings.costs
    fixed = server(settings={"adapts": False}, pair_seconds=1e-5).run(20, SKEWED, speeds=(1, 0.2))
    return mended_unit, mended_read, fixed.recorder.settings, set(fixed.activities)


def switch(server):
    served = server("observe").run(4, SKEWED)
    observed = served.recorder.report(None).totals
    served.steps.switch_mode("ultraep")
    served.run(4, SKEWED)
    served.steps.switch_mode("observe")
    return observed, served.run(2, SKEWED).recorder.report(None).totals, served.rank_loads


STORIES = (skew, noise, layout, slow_rank, loss, poor_calibration, switch)


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(2, stories)


@pytest.fixture
def told(ranks):
    return ranks[0]


def test_all_ranks_measure_and_decide_alike(ranks):
    assert repr(ranks[0]) == repr(ranks[1])


def test_trials_find_the_share_of_the_step_that_balancing_saves(told):
    before_any_trial, activities, (share, low, high) = told["skew"]
    assert before_any_trial is None
    assert activities.index(Activity.REST) == 9
    balanced_share = activities.count(Activity.BALANCE) / len(activities)
    assert 0.8 < balanced_share < 0.9
    mean_seconds = TOKENS * TOP_K / 2 * PAIR_SECONDS
    true_share = balanced_share * 0.5 * mean_seconds / (1.5 * mean_seconds + DENSE_SECONDS)
    assert 0.1 < low < true_share < high < 0.3
    assert share == pytest.approx(true_share, abs=0.03)


def test_noise_shows_no_gain_and_moves_nothing(told):
    (_, low, high), rank_speed, pair_seconds = told["noise"]
    assert low < 0 < high
    assert (rank_speed, pair_seconds) == ((), PAIR_SECONDS)


def test_the_layouts_derived_saving_is_that_of_the_clock_in_prefill_and_in_decoding(told):
    for true_share, (share, _, _) in told["layout"]:
        assert true_share > 0.05
        assert share == pytest.approx(true_share, rel=0.15)


@pytest.mark.parametrize("route", ["plan", "table"])
def test_a_slow_rank_gets_less_load_until_it_recovers(told, route):
    early, settings, time_imbalance, measured_speed, (fast_load, slow_load), recovered = told["slow_rank"][route]
    assert early == recovered == ()
    assert settings.rank_speed == pytest.approx((1, 0.5), rel=0.08)
    assert measured_speed == pytest.approx([1, 0.5], rel=0.05)
    assert fast_load / slow_load == pytest.approx(2, rel=0.15)
    assert time_imbalance < 1.1


def test_the_layout_gives_a_slow_rank_the_cold_experts(told):
    settings = replace(told["slow_rank"]["plan"][1], min_tokens=10**6, rank_speed=(1, 1 / 3))
    summary = LoadSummary(np.tile(1000.0 * np.array([3, 1]), (1, 4)), batches=100)
    even = np.arange(EXPERTS, dtype=np.int32).reshape(1, 2, 4)
    assert RebalancePolicy(settings).rearranged(summary, even)[0, 1].tolist() in ([1, 5, 3, 7], [3, 5, 1, 7])
    assert (RebalancePolicy(replace(settings, rank_speed=())).rearranged(summary, even) == even).all()


def test_a_loss_stops_per_batch_work_which_is_tried_again_later(told):
    is_stopped, (_, _, high), activities = told["loss"]
    assert is_stopped
    assert high < 0
    assert set(activities[50:70]) == {Activity.REST}
    assert activities[-4:] == [Activity.BALANCE] * 4


def test_a_poor_calibration_mends_itself_unless_the_user_says_not_to_adapt(told):
    mended_unit, mended_read, fixed, activities = told["poor_calibration"]
    assert mended_unit.pair_seconds == pytest.approx(PAIR_SECONDS, rel=0.02)
    assert mended_unit.copy in (10, 11)
    assert mended_read.read == 160
    assert (fixed.costs.pair_seconds, fixed.rank_speed, activities) == (1e-5, (), {Activity.BALANCE})


def test_an_observed_batch_copies_nothing_and_reports_what_a_plan_would_have_done(told):
    observed, totals, rank_loads = told["switch"]
    assert not observed.copies_after.any()
    assert (observed.rank_after == observed.rank_before).all()
    assert (observed.imbalance_planned / observed.batches < 1.05).all()
    assert [max(load) / np.mean(load) > 1.3 for load in rank_loads] == [True] * 4 + [False] * 4 + [True] * 2
    assert totals.rank_after[-1].tolist() == np.sum(rank_loads, 0).tolist()
