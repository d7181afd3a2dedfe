"""When small batches choose their copies: in graphs, by default, and never on ranks whose ids differ."""

from unittest.mock import patch

import numpy as np
import torch

from testbed.ranks import run_ranks
from tests.balancer.model import TOP_K, Model
from ultraep_vllm.balancer import id_agreement

EXPERTS, REDUNDANT, TOKENS = 16, 8, 4
STEPS_TO_TRUST = 48  # The checksums of the first 32 steps are compared half an interval later.


class Decoder:
    """Rank 0 replays a graph that was captured before the choice was on, and rank 1 runs eagerly."""

    def __init__(self, group):
        # Only the cost of a copy is given, so that no clock decides. Experts 0 to 7 are on both ranks.
        settings = {"copy_cost": 1600, "min_tokens": None, "route": "auto"}
        self.model = Model(group, experts=EXPERTS, layers=1, redundant=REDUNDANT, **settings).start()
        self.group, self.balancer = group, self.model.balancer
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

    @property
    def is_allowed(self):
        return bool(self.balancer.remapper.choice_inputs.is_allowed)


def decode(group):
    decoder = Decoder(group)
    by_table = [decoder.step() for _ in range(STEPS_TO_TRUST)]
    by_choice = [decoder.step() for _ in range(STEPS_TO_TRUST)]
    assert np.mean(by_choice) < 0.6 * np.mean(by_table[16:])

    with patch.object(id_agreement.logger, "warning") as warning:
        # One rank's checksum stands for a differing id, which could harm this very batch.
        decoder.balancer.remapper.counters.own_checksum.add_(group.rank)
        for _ in range(STEPS_TO_TRUST):
            assert decoder.is_allowed
            decoder.step()
        assert not decoder.is_allowed

        # After a new start, ids that differ now and then never get the choice, however long they then agree.
        decoder.balancer.remapper.reset()
        for step in range(2 * STEPS_TO_TRUST):
            decoder.step(first_id_differs=step in range(3, 30, 2))
            assert not decoder.is_allowed
    return warning.call_count


def test_the_choice_evens_the_reads_while_the_ranks_ids_agree():
    assert run_ranks(2, decode, triton="compiled") == [2, 0]
