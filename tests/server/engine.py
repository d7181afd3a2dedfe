"""A made-up engine. It keeps its totals in plain loops, so that they check the server's array code."""

import copy

import numpy as np

from ultraep_vllm.report import Batches, Report, Setup, Totals, joined

HOSTILE_NAME = '<img src=x onerror="window.pwned=1"> "q" \'a\' \\ {}\n\nevent: x\n</script>'
LARGE = {"ranks": 64, "experts": 256, "slots": 4, "layers": tuple(range(3, 63)), "top_k": 8}
PER_LAYER_COUNTS = ("batches", "busiest_before", "busiest_planned", "left_alone", "copies", "prefetches")


class Engine:
    """Batches go in through `add` or `step`, and come out through `fetch`."""

    def __init__(self, *, ranks=2, experts=8, slots=2, layers=(1, 3, 5), keep=16, **settings):
        defaults = {"model": "tiny-moe", "mode": "ultraep", "device": "cpu", "top_k": 2, "expert_bytes": 3 << 20}
        defaults |= {"copy_cost": 4, "load_seconds": 1e-5, "min_tokens": 64, "prefetch": True, "overridden": ("slots",)}
        self.setup = Setup(ranks=ranks, experts=experts, slots=slots, layers=layers, **defaults | settings)
        self.home, count = np.arange(experts) * ranks // max(experts, 1), len(layers)
        by_rank, by_expert = ("rank_before", "rank_planned", "borrowed"), ("expert_load", "shed")
        self.totals = Totals(
            **{name: np.zeros(count, np.int64) for name in PER_LAYER_COUNTS},
            **{
                name: np.zeros(count)
                for name in ("imbalance_before", "imbalance_planned", "imbalance_between", "rounds")
            },
            **{name: np.zeros((count, experts), np.int64) for name in by_expert},
            **{name: np.zeros((count, ranks), np.int64) for name in by_rank},
        )
        self.skipped, self.described = 0, []
        self.random = np.random.default_rng(0)
        self.popularity = self.random.normal(size=(count, experts)) * self.random.uniform(0.3, 0.9, (count, 1))
        self.keep = keep
        self.kept = []
        self.count = 0
        self.fetches = 0
        self.error = None

    @classmethod
    def off(cls):
        return cls(mode="none", ranks=1, experts=0, slots=0, layers=(), top_k=0, min_tokens=0, overridden=())

    def skip(self, batches=1):
        self.skipped += batches

    def step(self, batches=1, tokens=2048):
        """Adds batches with skewed routing and greedy plans. The last batch's replicas are the prefetched ones."""
        for _ in range(batches):
            weights = np.exp(self.popularity + self.random.normal(0, 0.3, self.popularity.shape))
            load = [self.random.multinomial(tokens * self.setup.top_k, row / row.sum()) for row in weights]
            slot_expert, slot_quota = zip(*map(self._plan, load), strict=True)
            self.add(load, slot_expert, slot_quota, self.kept[-1][1] if self.kept else None)

    def add(self, load, slot_expert=None, slot_quota=None, resident=None):
        empty = np.full((len(self.setup.layers), self.setup.ranks, self.setup.slots), -1)
        given = zip((load, slot_expert, slot_quota, resident), (None, empty, empty * 0, empty), strict=True)
        tables = [np.array(default if table is None else table, np.int32) for table, default in given]
        self.totals = copy.deepcopy(self.totals)
        layers = [self._count(index, *(table[index].tolist() for table in tables)) for index in range(len(tables[0]))]
        batch = Batches(*(np.array([column]) for column in zip(*layers, strict=True)))
        self.described = [*self.described, batch][-self.keep :]
        self.kept = [*self.kept, tables][-self.keep :]
        self.count += 1

    def report(self, since=0):
        setup, first = self.setup, max(since, self.count - len(self.kept))
        none = Batches.none(len(setup.layers), setup.ranks, setup.experts // setup.ranks + setup.slots, setup.slots)
        batches = joined([none, *self.described[len(self.kept) - (self.count - first) :]])
        return Report(setup, np.tile(self.home, (len(setup.layers), 1)), self.totals, self.skipped, first, batches)

    async def fetch(self, since):
        self.fetches += 1
        if self.error:
            raise self.error
        return self.report(since)

    def _plan(self, load):
        ranks, slots, home = self.setup.ranks, self.setup.slots, self.home
        slot_expert, slot_quota = np.full((ranks, slots), -1), np.zeros((ranks, slots), int)
        left, rank_load = load.copy(), np.bincount(home, load).astype(int)
        mean = -(-load.sum() // ranks)
        for rank in np.argsort(rank_load):
            for slot in range(slots):
                donor = rank_load.argmax()
                expert = (left * (home == donor)).argmax()
                quota = min(left[expert], mean - rank_load[rank], rank_load[donor] - mean)
                if quota > self.setup.copy_cost and expert not in slot_expert[rank]:
                    slot_expert[rank, slot], slot_quota[rank, slot] = expert, quota
                    left[expert] -= quota
                    rank_load[donor] -= quota
                    rank_load[rank] += quota
        return slot_expert, slot_quota

    def _count(self, index, load, slot_expert, slot_quota, resident):
        ranks, home, totals = self.setup.ranks, self.home, self.totals
        before, sent, received = [0] * ranks, [0] * ranks, [0] * ranks
        for expert, pairs in enumerate(load):
            before[home[expert]] += pairs
        planned, kept = list(before), list(load)
        for rank in range(ranks):
            for expert, quota, prefetched in zip(slot_expert[rank], slot_quota[rank], resident[rank], strict=True):
                totals.prefetches[index] += prefetched >= 0
                if expert >= 0:
                    planned[rank] += quota
                    planned[home[expert]] -= quota
                    kept[expert] -= quota
                    totals.shed[index, expert] += quota
                    totals.borrowed[index, rank] += quota
                    sent[home[expert]] += expert != prefetched
                    received[rank] += expert != prefetched
        totals.batches[index] += 1
        totals.imbalance_before[index] += max(before) / (sum(load) / ranks)
        totals.imbalance_planned[index] += max(planned) / (sum(load) / ranks)
        totals.busiest_before[index] += max(before)
        totals.busiest_planned[index] += max(planned)
        totals.left_alone[index] += not any(map(any, slot_quota))
        totals.copies[index] += sum(received)
        totals.rounds[index] += max(*sent, *received)
        totals.expert_load[index] += load
        totals.rank_before[index] += before
        totals.rank_planned[index] += planned
        domains = self.setup.domains
        totals.imbalance_between[index] += max(map(sum, np.split(np.array(before), domains))) / (sum(load) / domains)
        expert, pairs = (np.reshape(each, (ranks, -1)) for each in (range(len(load)), kept))
        return np.hstack([expert, slot_expert]), np.hstack([pairs, slot_quota]), resident, before, max(*sent, *received)
