"""Small batches that choose their copies, in a real server."""

import pytest

from testbed import faults
from testbed.answers import assert_same_answers
from testbed.serving import TWO_ENGINES, balanced, eplb_config, tiny

QWEN = "qwen3_moe", 16, 4
SERVERS = {
    "all-gather": (QWEN, TWO_ENGINES),
    "tensor-parallel": (QWEN, ("-tp", 2)),
    "all-to-all": (QWEN, (*TWO_ENGINES, "--all2all-backend", "deepep_high_throughput")),
    # Mixtral has no sequence parallelism, so each tensor-parallel rank gathers ids of its own.
    "both": pytest.param(("mixtral", 16, 4), (*TWO_ENGINES, "-tp", 2), marks=pytest.mark.slow),
}


@pytest.mark.parametrize(("shape", "parallelism"), SERVERS.values(), ids=SERVERS)
def test_small_batches_choose_their_copies_and_keep_the_answers(shape, parallelism):
    family, experts, top_k = shape
    model = tiny(family, experts=experts, top_k=top_k)
    flags = *parallelism, "--enable-eplb", *eplb_config(num_redundant_experts=8), *faults.EXTENSION
    # With a GPU's cost of a copy, a small batch's time is its weight reads.
    with balanced(model.path, *flags, settings={"copy_cost": 1600}, env=faults.LOGGED_CHOICES) as server:
        for _ in range(2):
            assert_same_answers(server, model.references)
        assert server.log.count(faults.CHOICE_LINE) > 10
    assert ("which pays in batches of about" in server.log) == (parallelism != TWO_ENGINES)
