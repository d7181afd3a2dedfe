"""Choosing one copy of each active expert for a small batch."""

from itertools import product

import numpy as np
import pytest
import torch

from testbed import gpu
from tests.kernels.batches import Batch, on_each_backend
from ultraep_kernels.remap.choose import MAX_CHOSEN_PAIRS, ChoiceInputs, bind_choose
from ultraep_kernels.remap.copy_search import READ_TIME, search_on_cpu
from ultraep_kernels.remap.lookup import bind_lookup, pack_tables
from ultraep_kernels.remap.mark import bind_mark
from ultraep_vllm.core.layout import Layout

RANK, SLOTS, BANKS = 1, 1, 2


def ring(num_ranks, num_experts):
    """[ranks, static]. Each of the first experts is on two neighbouring ranks."""
    shared = np.arange(num_ranks)
    return np.column_stack([shared, np.roll(shared, 1), np.arange(num_ranks, num_experts).reshape(num_ranks, -1)])


def any_layout(random, num_ranks, num_static, num_experts):
    """It may have unused rows, and two copies on one rank."""
    extra = random.integers(-1, num_experts // 2, num_ranks * num_static - num_experts)
    return random.permutation([*range(num_experts), *extra]).reshape(num_ranks, num_static)


class Chooser:
    """The layer, the table and the counts are each the second of two."""

    def __init__(self, held, backend, device, read_times=None):
        num_ranks, num_static = held.shape
        layout = Layout.from_physical_to_logical(np.stack([held[::-1], held]))
        rows = layout.with_replicas(np.full((2, num_ranks, SLOTS), -1)).reshape(2, -1)
        tables = pack_tables(rows, (rows >= 0) * 1.0, layout.num_experts)
        flags_and_tables = torch.tensor(np.hstack([[[0], [1]], tables]), dtype=torch.int32, device=device)
        read_times = [READ_TIME] * num_ranks if read_times is None else read_times
        self.inputs = ChoiceInputs(
            *(
                torch.tensor(array, dtype=torch.int32, device=device)
                for array in (layout.logical_to_home, layout.redundant_to_home, read_times)
            ),
            tables=flags_and_tables[:, 1:],
            is_worthwhile=flags_and_tables[:, 0],
        )
        self.loads = flags_and_tables.new_zeros(2, num_ranks, num_static + SLOTS)
        self.logical = np.hstack([held, np.full((num_ranks, BANKS * SLOTS), -1)])
        sizes = {"num_static": num_static, "rank": RANK, "backend": backend}
        self.choose = bind_choose(self.inputs, self.loads, num_local_experts=self.logical.shape[1], **sizes)
        self.mark = bind_mark(layout.num_experts, self.loads.device, backend)
        self.look_up = bind_lookup(
            self.inputs.tables, self.loads, num_experts=layout.num_experts, bank=(0, BANKS), **sizes
        )

    def run(self, batch, by_lookup=False, peer=None):
        """The physical ids and the counts. With the batch of a `peer`, the batch is distributed."""
        ids, _, is_padding = batch.tensors(self.loads.device)
        out = torch.full_like(ids, -7)
        self.loads.zero_()
        if by_lookup:
            self.look_up(ids, is_padding, out, 1, 1, peer is not None)
        elif peer is not None:
            self.choose(ids, is_padding, out, 1, 1, True, self.mark(ids) + self.mark(peer.tensors(ids.device)[0]))
        else:
            self.choose(ids, is_padding, out, 1, 1)
        assert not self.loads[0].any()
        return out.cpu().numpy(), self.loads[1].cpu().numpy().copy()


def batch_of(ids, num_experts):
    return Batch(np.array(ids, np.int32), np.arange(num_experts, dtype=np.int32), None, num_experts)


def reads_after_search(held, is_active, read_times):
    layout = Layout.from_physical_to_logical(held[None])
    holders = np.full(held.size, -1, np.int32)
    active_homes = layout.logical_to_home[0, is_active]
    holders[active_homes] = active_homes
    search_on_cpu(holders, layout.redundant_to_home[0], np.array(read_times, np.int32))
    assert held.ravel()[holders[active_homes]].tolist() == np.flatnonzero(is_active).tolist()
    return np.bincount(holders[active_homes] // held.shape[1], minlength=len(held))


@pytest.mark.parametrize(("shape", "dtype"), [((3, 5, 9), np.int64), ((8, 11, 64), np.int32)])
def test_the_kernel_and_its_twin_send_each_expert_to_the_same_one_of_its_copies(device, shape, dtype):
    random = np.random.default_rng(0)
    num_ranks, _, num_experts = shape
    for read_times in (None, random.integers(READ_TIME, 3 * READ_TIME, num_ranks)):
        held = any_layout(random, *shape)
        twin, kernel = (Chooser(held, *place, read_times) for place in on_each_backend(device))
        for num_tokens in (0, 1, 200, *random.integers(2, 30, 12)):
            batch = Batch.random(random, num_tokens, 3, np.arange(num_experts), num_experts, dtype=dtype)
            physical, counted = on_cpu = twin.run(batch)
            np.testing.assert_equal(kernel.run(batch), on_cpu)
            np.testing.assert_array_equal(np.where(physical >= 0, twin.logical.ravel()[physical], -1), batch.home)
            assert len(np.unique(physical)) == len(np.unique(batch.home))
            load = np.bincount(physical[batch.is_load], minlength=twin.logical.size).reshape(num_ranks, -1)
            np.testing.assert_array_equal(counted, load[:, :-SLOTS] * (np.arange(num_ranks) == RANK)[:, None])


@pytest.mark.parametrize(("shape", "dtype"), [((3, 5, 9), np.int64), ((2, 260, 514), np.int32)])
def test_ranks_that_sum_their_marks_choose_as_if_each_had_all_ids(device, shape, dtype):
    random = np.random.default_rng(4)
    num_ranks, _, num_experts = shape
    held = any_layout(random, *shape)
    for place in on_each_backend(device):
        chooser = Chooser(held, *place)
        for sizes in [(0, 3), (2, 0), (1, 2), (200, 7), (5, 40)]:
            own, peer = (Batch.random(random, n, 3, np.arange(num_experts), num_experts, dtype=dtype) for n in sizes)
            physical, counted = chooser.run(own, peer=peer)
            of_both, _ = chooser.run(batch_of(np.vstack([own.home, peer.home]), num_experts))
            np.testing.assert_array_equal(physical, of_both[: len(physical)])
            load = np.bincount(physical[own.is_load], minlength=chooser.logical.size).reshape(num_ranks, -1)
            np.testing.assert_array_equal(counted, load[:, :-SLOTS])


def test_an_expert_that_the_marks_lack_stays_at_home(device):
    for place in on_each_backend(device):
        chooser = Chooser(ring(2, 8), *place)
        ids, _, is_padding = batch_of([range(8)], 8).tensors(chooser.loads.device)
        out = torch.empty_like(ids)
        chooser.choose(ids, is_padding, out, 1, 1, False, torch.tensor([0, torch.nan] * 4, device=ids.device))
        assert chooser.logical.ravel()[out.cpu().numpy()].tolist() == [list(range(8))]
        assert out.min() >= 0


def test_the_marks_suit_vllms_custom_all_reduce(device):
    for backend, place in on_each_backend(device):
        marks = bind_mark(6, torch.device(place), backend)(torch.tensor([[4, -1], [6, 1], [4, 7]], device=place))
        assert (marks.dtype, marks.tolist()) == (torch.float32, [0, 1, 0, 0, 1, 0, 0, 0])


@pytest.mark.parametrize("is_distributed", [False, True])
def test_with_its_flag_off_it_is_the_lookup(device, is_distributed):
    random = np.random.default_rng(1)
    held = any_layout(random, 8, 11, 64)
    batch = Batch.random(random, 100, 3, np.arange(64), 64)
    peer = batch if is_distributed else None
    for place in on_each_backend(device):
        chooser = Chooser(held, *place)
        chosen, _ = chooser.run(batch, peer=peer)
        chooser.inputs.is_worthwhile.zero_()
        looked_up, counted = chooser.run(batch, by_lookup=True, peer=peer)
        np.testing.assert_equal(chooser.run(batch, peer=peer), (looked_up, counted))
        assert (chosen != looked_up).any()


def test_the_search_nearly_always_finds_the_optimum_on_a_ring():
    random = np.random.default_rng(2)
    held = ring(6, 30)
    num_gains = num_missed = 0
    for _ in range(100):
        is_active = random.random(30) < [*[0.95] * 6, *[0.5] * 24]
        fixed = is_active[held[:, 2:]].sum(1)
        options = product(*[(expert, (expert + 1) % 6) for expert in np.flatnonzero(is_active[:6])])
        best = min((fixed + np.bincount(ranks, minlength=6)).max() for ranks in options)
        num_missed += reads_after_search(held, is_active, [READ_TIME] * 6).max() - best
        num_gains += best < (fixed + is_active[:6]).max()
    assert num_gains > 50
    assert num_missed <= 3


def test_a_slow_rank_gets_fewer_reads():
    on_both = np.tile(np.arange(12), (2, 1))
    assert reads_after_search(on_both, np.ones(12, bool), [READ_TIME, 2 * READ_TIME]).tolist() == [8, 4]


def test_a_batch_past_the_limit_is_refused(device):
    for place in on_each_backend(device):
        with pytest.raises(ValueError, match="use the lookup"):
            Chooser(ring(2, 8), *place).run(batch_of(np.zeros((MAX_CHOSEN_PAIRS + 1, 1)), 8))


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts instructions on the stand-in")
def test_a_choice_for_32_tokens_on_8_ranks_is_short(device):
    """The assumed times in `choice_gain.py` rest on these counts."""
    chooser = Chooser(ring(8, 256), "triton", device)
    random = np.random.default_rng(3)
    lengths = []
    for _ in range(10):
        chooser.run(Batch.random(random, 32, 8, np.arange(256), 256, messy=False))
        lengths.append(gpu.installed().stats["choose_kernel"].longest_warp)
    assert np.mean(lengths) < 650
