"""The balancer on its side stream and in captured graphs: on a GPU if there is one, else on the stand-in."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from testbed import gpu
from testbed.gpu.streams import SCHEDULES
from testbed.ranks import run_ranks
from tests.balancer.model import TOP_K, Model, skewed_ids
from ultraep_vllm.balancer.calibration import apply_settings
from ultraep_vllm.balancer.routes import Activity, captured_route
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.settings import ResolvedSettings

LAYERS, EXPERTS, SMALL, LARGE = 3, 8, 4, 96
WAYS_TO_REPLAY = ("replay", "replay piece")


class Passes:
    """Runs layers eagerly, or in graphs that are captured when first needed and then only replayed."""

    def __init__(self, group, **settings):
        self.model, self._graphs, self._seeds = Model(group, **settings).start(), {}, itertools.count()
        self._inputs = {size: self.model.inputs(0, size) for size in (SMALL, LARGE)}
        self._ids = {
            (layer, size): skewed_ids(0, size, EXPERTS).to(group.device)
            for layer in range(LAYERS)
            for size in self._inputs
        }
        self.run([("eager", [step]) for step in self._ids])  # as vLLM does, so that nothing compiles in a capture
        self.model.balancer.remapper.reset()

    def run(self, pieces, hot=None):
        """One forward pass. A piece is how to run it, and its steps, each a layer and its number of tokens.

        A way that ends in "piece" is captured as one of vLLM's piecewise graphs.
        `hot` seeds each layer's hot experts; by default they are new.
        """
        steps, seed = [step for _, piece in pieces for step in piece], next(self._seeds)
        for layer, size in steps:
            self._ids[layer, size].copy_(skewed_ids(10 * (seed if hot is None else hot) + layer, size, EXPERTS))
        outputs = [output for how, piece in pieces for output in self._piece(how, tuple(piece))]
        self.model.balancer.end_batch()
        for (layer, size), output in zip(steps, outputs, strict=True):
            self.model.assert_same_answer(output, layer, self._inputs[size], self._ids[layer, size])
        return steps

    def assert_same_record(self):
        """The relay needs all ranks to agree on what the slots hold, and on the epoch."""
        self.model.balancer.wait_for_slots()
        bank = self.model.store.banks[0]
        first, *others = self.model.group.gather((bank.held.tolist(), bank.progress.tolist()))
        assert others == [first] * len(others)

    def forward(self, steps):
        return [self.model.run(layer, self._inputs[size], self._ids[layer, size])[0] for layer, size in steps]

    def _piece(self, how, steps):
        if how == "eager":
            return self.forward(steps)
        is_piecewise = how.endswith("piece")
        if how.startswith("capture") or (steps, is_piecewise) not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            self.model.balancer.slots.is_piecewise = lambda: is_piecewise
            with torch.cuda.graph(graph):
                self._graphs[steps, is_piecewise] = graph, self.forward(steps)
        graph, outputs = self._graphs[steps, is_piecewise]
        graph.replay()
        return outputs


def in_pieces(steps):
    return [("replay piece", [step]) for step in steps]


def use_schedule(schedule):
    if stand_in := gpu.installed():
        stand_in.queue.schedule = schedule


def every_order_of_whole_passes(group):
    passes, whole = Passes(group, poison_slots=True), [(layer, LARGE) for layer in range(LAYERS)]
    for number, order in enumerate(itertools.product(("eager", "capture", "replay"), repeat=3)):
        use_schedule(SCHEDULES[number % 2])
        for how in order:
            passes.run([(how, whole)], hot=number)
    return passes.model.report()


def test_eager_steps_captures_and_replays_in_every_order():
    report = run_ranks(2, every_order_of_whole_passes, triton="compiled")[0]
    assert report.totals.batches.tolist() == [81] * LAYERS
    assert report.totals.copies.min() > 0
    assert report.totals.prefetches[1:].min() > 0


def any_layers_in_any_pieces(group, settings):
    """The ranks agree on the layers and sizes. Each decides for itself where to cut a pass, and what to replay."""
    passes, shared, own = Passes(group, **settings), random.Random(0), random.Random(1 + group.rank)
    planned = [0] * LAYERS
    for number in range(50):
        use_schedule(own.choice(SCHEDULES))
        pieces = []
        for layer in range(LAYERS):
            if shared.random() < 0.85:
                if not pieces or own.random() < 0.7:
                    pieces.append((own.choice(["eager", "eager", *WAYS_TO_REPLAY, "capture", "capture piece"]), []))
                pieces[-1][1].append((layer, shared.choice([SMALL, LARGE, LARGE, LARGE])))
        for layer, size in passes.run(pieces, hot=number // 5):
            planned[layer] += size == LARGE
        if number % 5 == 4:
            passes.assert_same_record()
    return planned, passes.model.report()


@pytest.mark.parametrize(("ranks", "settings"), [(2, {"poison_slots": True}), (4, {"relay": True})])
def test_any_subset_of_layers_at_any_sizes_eager_and_captured(ranks, settings):
    for planned, report in run_ranks(ranks, any_layers_in_any_pieces, settings, triton="compiled"):
        assert report.totals.batches.tolist() == planned == report.batches.load(EXPERTS).any(2).sum(0).tolist()
        assert report.totals.prefetches.sum() > 0


def graphs_while_tables_and_layouts_change(group, settings):
    """All ranks capture at the start, as in vLLM. Then each decides for itself whether to replay."""
    passes = Passes(group, redundant=2, copy_cost=20, poison_slots=True, **settings)
    shared, own = np.random.default_rng(0), random.Random(group.rank)
    whole = {size: [(layer, size) for layer in range(LAYERS)] for size in (SMALL, LARGE)}
    for steps in whole.values():
        passes.run([("capture", steps)])
    for number in range(30):
        use_schedule(own.choice(SCHEDULES))
        how, steps = own.choice(["eager", *WAYS_TO_REPLAY]), whole[LARGE if number % 3 else SMALL]
        passes.run(in_pieces(steps) if how == "replay piece" else [(how, steps)], hot=number // 8)
        if number % 10 == 9:
            layout = [np.resize(shared.permutation(EXPERTS), (group.size, 5)) for _ in range(LAYERS)]
            passes.model.move(layout)
    return passes.model.report()


@pytest.mark.parametrize(("route", "by_table"), [("table", 21), ("plan", 0)])
def test_a_graph_follows_new_shares_and_layouts(route, by_table):
    for report in run_ranks(2, graphs_while_tables_and_layouts_change, {"route": route}, triton="compiled"):
        totals = report.totals
        assert totals.by_table.tolist() == [by_table] * LAYERS
        assert totals.expert_load.sum(1).tolist() == [21 * LARGE * TOP_K] * LAYERS
        assert report.small.rank_served.sum(1).tolist() == [11 * SMALL * TOP_K] * LAYERS
        assert totals.borrowed.sum() > 0


def steady_shifting_steady(group, plan_fixed):
    """One capture, after which the second rank runs every other batch eagerly."""
    passes = Passes(group, route="auto", poison_slots=True, relay=False)
    balancer, whole = passes.model.balancer, [(layer, LARGE) for layer in range(LAYERS)]
    costs = Costs(copy=2, plan=12, plan_fixed=plan_fixed, window=100, relay=False)
    apply_settings([balancer], replace(balancer.remapper.recorder.settings, costs=costs))
    passes.run([("capture", whole)], hot=0)
    for number, hot in enumerate([0] * 22 + list(range(1, 13)) + [12] * 30):
        use_schedule(SCHEDULES[number % 3])
        passes.run([("eager" if group.rank and number % 2 else "replay", whole)], hot=hot)
    return passes.model.report().batches[1:]


def test_the_route_follows_the_traffic_inside_a_graph():
    batches, on_other_rank = run_ranks(2, steady_shifting_steady, 2, triton="compiled")
    np.testing.assert_equal(vars(batches), vars(on_other_rank))
    assert (batches.pairs.sum((2, 3)) == LARGE * TOP_K).all()
    planned = batches.is_planned.sum(1)
    assert (planned[21], planned[33], planned[-1]) == (0, LAYERS, 0)
    by_table = ~batches.is_planned
    assert batches.in_slots(batches.pairs)[by_table].any()
    np.testing.assert_allclose((batches.times[..., 2] - batches.pairs.sum(3).max(2))[-5:], 2)


def test_a_graph_keeps_the_table_where_a_switched_off_plan_would_cost_too_much():
    settings = ResolvedSettings(8, 2, 8, Costs(plan=700, plan_fixed=300), route="auto")
    # A rank's mean loads in these buckets are 4,096 and 8,192.
    routes = [captured_route(bucket, settings) for bucket in (17, 18)]
    assert [(route.is_planned, route.is_switched) for route in routes] == [(False, False), (True, True)]


def graphs_after_a_sleep(group):
    passes, whole = Passes(group, relay=True), [(layer, LARGE) for layer in range(LAYERS)]
    store, copies = passes.model.store, []
    for number in range(3):
        for pieces in ([("replay", whole)], in_pieces(whole)) * 2:
            passes.run(pieces, hot=0)
        copies.append(int(passes.model.report().totals.borrowed.sum()))
        use_schedule(SCHEDULES[number % 2])
        store.sleep()  # the next batch's first prefetch is still under way
        assert not gpu.installed() or not gpu.installed().memory.mapped
        store.wake()
        store.reconnect(60)
    return copies


def test_a_sleep_frees_all_memory_and_the_same_graphs_then_give_the_same_answers():
    for borrowed in run_ranks(2, graphs_after_a_sleep, triton="compiled"):
        assert 0 < borrowed[0] < borrowed[1] < borrowed[2]


def replicas_missing_in_a_replay(group, how, cuts):
    """For each layer but the first: the replicas of its plan, and those that its on-demand copy found missing."""
    passes = Passes(group)
    balancer, held = passes.model.balancer, torch.zeros(LAYERS, 2, 2, dtype=torch.int32, device=group.device)
    slots, copy_on_demand = balancer.slots, balancer.slots.copy_on_demand
    nothing = torch.full_like(held[0], -1)

    def look_and_copy(layer, sources):
        copy_on_demand(layer, nothing)  # This waits for the prefetch as a real one would.
        slots.wait()
        held[layer].copy_(slots.store.banks[0].held)
        copy_on_demand(layer, sources)

    slots.copy_on_demand = look_and_copy
    for _ in range(4):
        passes.run([(how, [(layer, LARGE) for layer in piece]) for piece in cuts], hot=0)
    wanted, first_keys = balancer.remapper.source, torch.arange(LAYERS, device=group.device) * EXPERTS
    missing = (wanted >= 0) & (wanted + first_keys[:, None, None] != held)
    return (wanted >= 0).sum((1, 2)).tolist()[1:], missing.sum((1, 2)).tolist()[1:]


@pytest.mark.parametrize(
    ("how", "cuts"), [("replay", [[0, 1, 2]]), ("replay piece", [[0], [1], [2]])], ids=["whole", "piecewise"]
)
def test_a_replay_prefetches_and_copies_nothing_on_demand_on_steady_load(how, cuts):
    for replicas, missing in run_ranks(2, replicas_missing_in_a_replay, how, cuts, triton="compiled"):
        assert min(replicas) > 0
        assert missing == [0, 0]


def resting_in_graphs(group, route):
    """One rank replays, and the other runs eagerly. Both must enter the same collectives, and use the same replicas."""
    passes, whole = Passes(group, route=route, control=True, poison_slots=True), [(n, LARGE) for n in range(LAYERS)]
    forecasts = passes.model.balancer.remapper.forecasts
    passes.run([("capture", whole)], hot=0)
    has_replicas = []
    for number, activity in enumerate([Activity.BALANCE, Activity.REST, Activity.OBSERVE, Activity.BALANCE] * 2):
        forecasts.set_activity(activity)
        if number == 5:
            passes.model.move(passes.model.layout_state.layout.physical_to_logical[:, ::-1])
        for _ in range(3):
            passes.run([("eager" if group.rank else "replay", whole)], hot=0)
        latest = passes.model.report().batches[-1:]
        has_replicas.append(bool(latest.in_slots(latest.pairs).any()))
        assert latest.pairs.sum() == LAYERS * LARGE * TOP_K
    return has_replicas


@pytest.mark.parametrize("route", ["auto", "plan"])
def test_a_captured_graph_can_rest_and_balance_again(route):
    assert run_ranks(2, resting_in_graphs, route, triton="compiled") == [[True, False, False, True] * 2] * 2
