"""The layout with which a server starts: from the load history that it saved, or from a file."""

import pytest
from vllm.config import EPLBConfig

from testbed.answers import assert_same_answers, complete
from testbed.serving import STRICT, balanced, eplb_config, homes, needs, tiny
from ultraep_vllm.cli.main import main
from ultraep_vllm.placement.file import Placement
from ultraep_vllm.placement.rebalance_policy import FIRST_CHECK_STEP


def model():
    return tiny("qwen3_moe", experts=16, top_k=4)


def first_batch(server):
    assert_same_answers(server, model().references[3:4])
    return server.stats()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The cache folder and the trace that a server with the default history leaves."""
    folder = tmp_path_factory.mktemp("first")
    with balanced(model().path, "-tp", 2, env={"VLLM_CACHE_ROOT": folder}) as server:
        stats = first_batch(server)
        assert (stats["first_layout"], stats["imbalance_layout"]) == ("linear", stats["imbalance_before"])
        assert_same_answers(server, model().references)
        (folder / "trace.safetensors").write_bytes(server.get("trace").content)
        assert server.stop() == []
    return folder


def test_a_restart_on_more_ranks_balances_its_first_batch_and_goes_on_saving(first_run):
    (file,) = (first_run / "ultraep" / "history").glob("*.json")
    saved = file.read_bytes()
    with balanced(model().path, "-tp", 4, env={"VLLM_CACHE_ROOT": first_run}) as server:
        stats = first_batch(server)
        assert server.stop() == []
    assert (stats["first_layout"], stats["mover"], stats["rearranged"]) == ("history", "ultraep", 0)
    assert stats["imbalance_layout"] < 1.2 < 1.5 < stats["imbalance_before"]
    assert file.read_bytes() != saved


def test_a_placement_starts_a_moving_layout_beside_a_history_that_is_of_no_use(first_run, tmp_path):
    uneven = ((1,) * 8 + (0,) * 8,) * 3
    Placement(uneven, ranks=2).save(tmp_path / "placement.json")
    (saved,) = (first_run / "ultraep" / "history").glob("*.json")
    (tmp_path / saved.name).mkdir()  # It can be neither read nor replaced.
    settings = STRICT | {"placement": str(tmp_path / "placement.json"), "rehome": True, "history": str(tmp_path)}
    with balanced(model().path, "-tp", 2, settings=settings) as server:
        assert homes(server) == uneven
        for number in range(2 * FIRST_CHECK_STEP):
            complete(server, [number, *model().references[2].prompt_ids], 1)
        assert homes(server) != uneven
        assert_same_answers(server, model().references)
    assert server.log.count("ignores the saved load history") == server.log.count("cannot save its load history") == 1


@needs(EPLBConfig, "initial_placement")
def test_vllms_initial_placement_from_ultraep_place(first_run, tmp_path):
    plan = str(tmp_path / "plan.npz")
    assert main(["place", str(first_run / "trace.safetensors"), "--format", "vllm", "-o", plan]) == 0
    with balanced(model().path, "-tp", 2, "--enable-eplb", *eplb_config(initial_placement=plan)) as server:
        stats = first_batch(server)
    assert (stats["first_layout"], stats["mover"]) == ("placement", "ultraep")
    assert stats["imbalance_layout"] < 1.1 < stats["imbalance_before"]
