"""Small batches choose their copies by default, in graphs too, and ranks whose ids differ agree first."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from testbed.gpu.torch_cuda import enqueue
from testbed.ranks import run_ranks
from tests.balancer.model import TOP_K, Model
from ultraep_vllm.balancer.agreement import with_agreement
from ultraep_vllm.balancer.balancer import DistributedBatch
from ultraep_vllm.balancer.calibration import apply_settings

EXPERTS, REDUNDANT, TOKENS, STEPS = 16, 8, 4, 40
CHEAP, DEAR = 10, 1000  # An agreement's cost, where a read costs a few hundred.


class Decoder:
    """Rank 0 replays a graph that was captured before the choice was on, and rank 1 runs eagerly."""

    def __init__(self, group, agreement_cost=None, is_distributed=False):
        # Only the cost of a copy is given, so that no clock decides. Experts 0 to 7 are on both ranks.
        settings = {"copy_cost": 1600, "min_tokens": None, "route": "auto"}
        self.model = Model(group, experts=EXPERTS, layers=1, redundant=REDUNDANT, **settings).start()
        self.group, self.balancer = group, self.model.balancer
        self.is_gathered = agreement_cost is None
        resolved = replace(self.balancer.remapper.recorder.settings, has_gathered_ids=self.is_gathered)
        apply_settings([self.balancer], with_agreement(resolved, agreement_cost, EXPERTS))
        self.balancer.remapper.sum_marks = self.sum_marks
        self.num_sums = 0
        self.batch = DistributedBatch(TOKENS, group.all_reduce) if is_distributed else None
        self.ids = torch.zeros(TOKENS // (1 + is_distributed), TOP_K, dtype=torch.int32, device=group.device)
        self.random = np.random.default_rng(0)
        self.physical = self.remap()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.remap()
        self.balancer.remapper.reset()

    def remap(self):
        return self.balancer.remap(0, self.ids, batch=self.batch)

    def sum_marks(self, marks):
        self.num_sums += 1
        summed = torch.empty_like(marks)
        enqueue(lambda: self.group.all_reduce(marks, summed))
        return summed

    def step(self):
        """Returns the difference between the ranks' reads. Under tensor parallelism, the first token has a near tie."""
        ids = self.random.integers(EXPERTS, size=(TOKENS, TOP_K))
        if self.batch:
            ids = np.split(ids, 2)[self.group.rank]
        elif not self.is_gathered:
            ids[0, 0] = (ids[0, 0] + 5 * self.group.rank) % EXPERTS
        self.ids.copy_(torch.tensor(ids))
        self.graph.replay() if self.group.rank == 0 else self.remap()
        physical = self.physical.cpu().numpy().copy()
        rank, row = np.divmod(physical, self.model.capacity.num_local_experts)
        self.balancer.end_batch()
        np.testing.assert_array_equal(self.model.layout_state.layout.physical_to_logical[0, rank, row], ids)
        first, second = self.group.gather(physical)
        if not self.batch:
            np.testing.assert_array_equal(first[1:], second[1:])
        reads = np.bincount(np.union1d(first, second) // self.model.capacity.num_local_experts, minlength=2)
        return abs(reads[0] - reads[1])


def decode(group):
    """For each kind of server: the mean difference between the reads, and whether it summed any marks."""
    results = []
    for arguments in [(DEAR,), (), (CHEAP,), (CHEAP, True)]:
        decoder = Decoder(group, *arguments)
        results.append((np.mean([decoder.step() for _ in range(STEPS)][8:]), decoder.num_sums > 0))
    return results


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the stand-in can capture a collective of gloo")
def test_the_choice_evens_the_reads_and_takes_a_collective_only_where_ids_can_differ_and_it_pays():
    for results in run_ranks(2, decode, triton="compiled"):
        (by_table, *by_choice), has_summed = zip(*results, strict=True)
        assert has_summed == (False, False, True, True)
        assert max(by_choice) < 0.6 * by_table
