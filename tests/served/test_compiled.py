"""`vllm serve` in spawned processes, on the compiled kernels, with relay and prefetch on."""

from pydoc_data.topics import topics

import pytest

from testbed import on_stand_in
from testbed.answers import assert_same_answers
from testbed.checkpoints import reference
from testbed.serving import balanced, granite, tiny

KERNELS = {"count_kernel", "plan_kernel", "weight_copy_kernel", "reroute_kernel", "lookup_kernel"}
KERNELS.add("stopwatch_kernel")


def served(model, references, folder, settings):
    """The stats and each rank's report, after every prompt has been answered twice as transformers answers it."""
    settings, env = on_stand_in.SETTINGS | {"route": "plan", "overlap": 1} | settings, on_stand_in.environment(folder)
    with balanced(model, "-tp", 4, *on_stand_in.FLAGS, settings=settings, env=env) as server:
        for expected in references * 2:
            assert_same_answers(server, [expected])
        stats = server.stats()
    reports = on_stand_in.reports(folder)
    assert [set(report["launches"]) for report in reports] == [KERNELS] * 4
    assert min(stats["prefetched_copies"], stats["exposed_copies"], stats["skipped_small"]) > 0
    assert stats["imbalance_after"] < stats["imbalance_before"]
    return stats, *(sum(report[name] for report in reports) for name in ("asked", "missed"))


@pytest.mark.slow
def test_a_hot_expert_is_relayed(tmp_path):
    """With one choice a token, a prompt of one repeated token needs a replica of its expert on every other rank."""
    model = tiny(top_k=1)
    references = [*reference(model.path, [[65] * 300]), model.references[3]]
    _, asked, missed = served(model.path, references, tmp_path, {"copy_cost": 1, "min_tokens": 32})
    assert missed < asked


@pytest.mark.slow
def test_granite(tmp_path):
    """No expert of this model needs three replicas on four ranks, so only the self-check relays its weights."""
    model = granite()
    references = reference(model, [topics[name][:1400] for name in ("compound", "specialnames")])
    stats, _, _ = served(model, references, tmp_path, {"copy_cost": 4, "min_tokens": 64})
    print(
        f"Imbalance {stats['imbalance_before']:.3f} to {stats['imbalance_after']:.3f}; {stats['prefetched_copies']} "
        f"copies ahead and {stats['exposed_copies']} exposed"
    )
