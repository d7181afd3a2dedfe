"""Small batches that choose their copies, in a real server."""

from testbed import faults
from testbed.answers import assert_same_answers
from testbed.serving import TWO_ENGINES, balanced, eplb_config, tiny


def test_gathered_batches_choose_their_copies_and_keep_the_answers():
    model = tiny("qwen3_moe", experts=16, top_k=4)
    flags = *TWO_ENGINES, "--enable-eplb", *eplb_config(num_redundant_experts=8), *faults.EXTENSION
    # With a GPU's cost of a copy, a small batch's time is its weight reads.
    with balanced(model.path, *flags, settings={"copy_cost": 1600}, env=faults.LOGGED_CHOICES) as server:
        for _ in range(2):
            assert_same_answers(server, model.references)
        assert server.log.count(faults.CHOICE_LINE) > 10
