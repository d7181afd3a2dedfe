"""When small batches choose their copies: in graphs, by default, and never on ranks whose ids can differ."""

from dataclasses import replace

import numpy as np
import torch

from testbed.ranks import run_ranks
from tests.balancer.model import TOP_K, Model
from ultraep_vllm.balancer.calibration import apply_settings

EXPERTS, REDUNDANT, TOKENS = 16, 8, 4


class Decoder:
    """Rank 0 replays a graph that was captured before the choice was on, and rank 1 runs eagerly."""

    def __init__(self, group, has_gathered_ids):
        # Only the cost of a copy is given, so that no clock decides. Experts 0 to 7 are on both ranks.
        settings = {"copy_cost": 1600, "min_tokens": None, "route": "auto"}
        self.model = Model(group, experts=EXPERTS, layers=1, redundant=REDUNDANT, **settings).start()
        self.group, self.balancer = group, self.model.balancer
        resolved = self.balancer.remapper.recorder.settings
        apply_settings([self.balancer], replace(resolved, has_gathered_ids=has_gathered_ids))
        self.ids = torch.zeros(TOKENS, TOP_K, dtype=torch.int32, device=group.device)
        self.random = np.random.default_rng(0)
        self.physical = self.balancer.remap(0, self.ids)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.balancer.remap(0, self.ids)
        self.balancer.remapper.reset()

    def step(self, first_id_differs=False):
        """Returns the difference between the ranks' reads. All other tokens must meet each of their experts once."""
        ids = self.random.integers(EXPERTS, size=(TOKENS, TOP_K))
        ids[0, 0] = (ids[0, 0] + 5 * self.group.rank * first_id_differs) % EXPERTS
        self.ids.copy_(torch.tensor(ids))
        self.graph.replay() if self.group.rank == 0 else self.balancer.remap(0, self.ids)
        rank, row = np.divmod(self.physical.cpu().numpy(), self.model.capacity.num_local_experts)
        self.balancer.end_batch()
        np.testing.assert_array_equal(self.model.layout_state.layout.physical_to_logical[0, rank, row], ids)
        first, second = self.group.gather(rank[1:].tolist())
        assert first == second
        return abs(len(set(row[rank == 0])) - len(set(row[rank == 1])))


def decode(group):
    tensor_parallel = Decoder(group, has_gathered_ids=False)
    by_table = [tensor_parallel.step(first_id_differs=step > 24) for step in range(48)]
    gathered = Decoder(group, has_gathered_ids=True)
    by_choice = [gathered.step() for _ in range(48)]
    return np.mean(by_choice[8:]) / np.mean(by_table[8:])


def test_the_choice_evens_the_reads_but_ids_that_can_differ_take_the_table():
    assert max(run_ranks(2, decode, triton="compiled")) < 0.6
