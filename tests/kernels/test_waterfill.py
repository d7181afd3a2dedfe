"""Choosing the rank of each token's shared expert."""

import numpy as np
import pytest
import torch

from tests.kernels.batches import on_each_backend
from ultraep_kernels.remap.waterfill import SHARE_BITS, bind_waterfill

NUM_LOCAL = 5


def waterfill(ids, speeds, rank, num_shared, backend="twin", device="cpu"):
    shares = torch.tensor(np.array(speeds) / sum(speeds) * 2**SHARE_BITS, device=device).int()
    sizes = {"top_k": ids.shape[1], "num_local": NUM_LOCAL, "num_shared": num_shared}
    corrections = (torch.arange(len(shares), device=device).int() - 1) * 5000
    choose_ranks = bind_waterfill(shares - corrections, rank=rank, backend=backend, **sizes)
    return choose_ranks(torch.tensor(ids, device=device), corrections).cpu().numpy()


@pytest.mark.parametrize(("num_ranks", "num_shared", "dtype"), [(3, 2, np.int32), (8, 1, np.int64)])
def test_a_token_keeps_its_experts_and_gets_the_shared_one_where_it_goes_anyway(device, num_ranks, num_shared, dtype):
    random = np.random.default_rng(num_ranks)
    for num_tokens in (0, 1, 301):
        ids = random.integers(-3, num_ranks * NUM_LOCAL, (num_tokens, 3)).clip(-1).astype(dtype)
        ids[5::7] = -1
        on_cpu, by_kernel = (waterfill(ids, [1] * num_ranks, 1, num_shared, *each) for each in on_each_backend(device))
        np.testing.assert_array_equal(by_kernel, on_cpu)
        holders, rows = np.divmod(on_cpu, num_shared + NUM_LOCAL)
        routed = np.where(on_cpu < 0, -1, holders * NUM_LOCAL + rows - num_shared)[:, :3]
        np.testing.assert_array_equal(routed, ids)
        is_token = (ids >= 0).any(1)
        assert (on_cpu[~is_token] == -1).all()
        assert (rows[is_token, 3:] == np.arange(num_shared)).all()
        assert ((holders[:, :3] == holders[:, -1:]).any(1) | (holders[:, -1] == 1))[is_token].all()


@pytest.mark.parametrize(
    ("routed_shares", "speeds"), [([0.31, 0.25, 0.24, 0.2], [1] * 4), ([0.25] * 4, [0.8, 1, 1, 1])]
)
def test_the_ranks_get_even_without_a_collective(routed_shares, speeds):
    random = np.random.default_rng(0)
    routed = np.zeros(4)
    total = np.zeros(4)
    for rank in range(4):
        ids = random.choice(4, (4000, 4), p=routed_shares) * NUM_LOCAL
        routed += np.bincount(ids.ravel() // NUM_LOCAL)
        total += np.bincount(waterfill(ids, speeds, rank, 1).ravel() // (1 + NUM_LOCAL))
    at_home = routed + 4000
    assert (total / speeds).max() < 1.04 * total.sum() / sum(speeds) < (at_home / speeds).max() / 1.1
