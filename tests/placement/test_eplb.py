import numpy as np
import pytest
import torch

from benchmarks.eplb import original
from ultraep_vllm import rebalance_experts

# From the README of deepseek-ai/EPLB.
EXAMPLE = [[90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86], [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27]]
PUBLISHED = [[5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1], [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1]]


def busiest(weight, logical, gpus):
    copies = torch.zeros_like(weight).scatter_add(1, logical, torch.ones(logical.shape, dtype=weight.dtype))
    return (weight.double() / copies).gather(1, logical).view(len(weight), gpus, -1).sum(2).amax(1)


def is_legal(logical, gpus):
    return (logical.view(len(logical), gpus, -1).sort().values.diff() > 0).flatten(1).all(1)


def test_the_published_example():
    weight = torch.tensor(EXAMPLE)
    logical, _, _ = rebalance_experts(weight, 16, 4, 2, 8)
    assert (busiest(weight, logical, 8) <= busiest(weight, torch.tensor(PUBLISHED), 8)).all()


@pytest.mark.parametrize(
    ("experts", "replicas", "groups", "nodes", "gpus"),
    [(12, 16, 4, 2, 8), (64, 80, 8, 2, 8), (64, 96, 1, 4, 32), (256, 288, 8, 4, 32), (8, 16, 1, 1, 4), (8, 8, 2, 2, 8)],
)
def test_legal_and_never_worse_than_vllms_copy(experts, replicas, groups, nodes, gpus):
    random = np.random.default_rng(replicas)
    weight = torch.tensor(random.random((40, experts)) ** random.choice([1, 4, 30], (40, 1)) * 1000).long()
    weight[0] = 0
    logical, physical, count = rebalance_experts(weight, replicas, groups, nodes, gpus)

    assert is_legal(logical, gpus).all()
    assert count.min() >= 1
    assert torch.equal((physical >= 0).sum(2), count)
    assert (count.sum(1) == replicas).all()
    named = logical.gather(1, physical.clamp(min=0).flatten(1)).view_as(physical)
    assert ((named == torch.arange(experts)[:, None]) | (physical < 0)).all()
    if groups % nodes == 0:
        assert all(
            len(node.unique()) == groups // nodes for node in (logical // (experts // groups)).view(40 * nodes, -1)
        )
    theirs = original(weight, replicas, groups, nodes, gpus)
    assert (busiest(weight, logical, gpus) <= busiest(weight, theirs, gpus) + 1e-6)[is_legal(theirs, gpus)].all()


@pytest.mark.parametrize(
    ("sizes", "message"), [((15, 4, 2, 8), "a multiple of the 8 GPUs"), ((64, 4, 2, 8), "would hold one twice")]
)
def test_impossible_sizes_are_refused(sizes, message):
    with pytest.raises(ValueError, match=message) as raised:
        rebalance_experts(torch.tensor(EXAMPLE), *sizes)
    assert isinstance(raised.value, AssertionError)  # as vLLM's tests of the original expect
