"""Served answers equal transformers', whatever the model and however it is spread over ranks."""

import pytest

from testbed import faults, hidden_plans
from testbed.answers import assert_same_answers
from testbed.serving import (
    STRICT,
    TWO_ENGINES,
    assert_balanced_answers,
    assert_loopback_only,
    assert_same_answers_while_moving,
    balanced,
    eplb_config,
    tiny,
)

DEEPEP = ("--all2all-backend", "deepep_high_throughput")


@pytest.mark.parametrize(
    ("family", "sizes", "ranks", "redundant", "layers"),
    [
        pytest.param("qwen3_moe", {"experts": 16, "top_k": 4}, 4, 0, [0, 1, 2], marks=pytest.mark.slow),
        ("qwen2_moe", {"experts": 10, "top_k": 4}, 4, 0, [0, 1, 2]),
        pytest.param("deepseek_v3", {}, 2, 0, [1, 2], marks=pytest.mark.slow),
        ("mixtral", {}, 2, 0, [0, 1, 2]),
        # vLLM's own EPLB passes over the next three.
        ("gpt_oss", {}, 2, 2, [0, 1, 2]),
        ("minimax_m2", {}, 2, 0, [0, 1, 2]),
        pytest.param("granitemoe", {}, 2, 2, [0, 1, 2], marks=pytest.mark.slow),
        ("llama4", {}, 2, 0, [0, 1, 2]),
    ],
)
def test_model_families_while_their_experts_move(family, sizes, ranks, redundant, layers):
    model = tiny(family, **sizes)
    flags = [*eplb_config(step_interval=3, num_redundant_experts=redundant), *["--enable-eplb"] * bool(redundant)]
    with balanced(model.path, "-tp", ranks, *flags, *faults.EXTENSION, env=faults.RESTLESS) as server:
        stats = assert_balanced_answers(server, model.references)
        assert_same_answers_while_moving(server, model.references, rounds=2)
    assert [layer["layer"] for layer in stats["layers"]] == layers
    assert (stats["mover"], stats["redundant"]) == ("ultraep", redundant)
    assert stats["load"] >= sum(len(sent.prompt_ids) for sent in model.references[2:]) * stats["top_k"] * len(layers)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("deepseek_v3", {}), ("qwen2_moe", {"shared_expert_intermediate_size": 64})],
    ids=["scaled", "gated, and of two rows"],
)
def test_waterfill_while_experts_move(family, sizes):
    model = tiny(family, **sizes)
    flags = *TWO_ENGINES, *DEEPEP, *eplb_config(step_interval=3), *faults.EXTENSION
    with balanced(model.path, *flags, settings=STRICT | {"waterfill": True}, env=faults.RESTLESS) as server:
        assert assert_balanced_answers(server, model.references)["waterfill"]
        assert_same_answers_while_moving(server, model.references, rounds=1)


@pytest.mark.parametrize("flags", [TWO_ENGINES, pytest.param(("-tp", 2), marks=pytest.mark.slow)], ids=str)
def test_glm_with_its_plans_beside_the_shared_expert(flags, tmp_path):
    model = tiny("glm4_moe")
    with balanced(model.path, *flags, *hidden_plans.FLAGS, env={hidden_plans.FOLDER_VARIABLE: tmp_path}) as server:
        stats = assert_balanced_answers(server, model.references)
    assert [layer["layer"] for layer in stats["layers"]] == [1, 2]
    assert [count >= stats["by_plan"] > 0 for count in hidden_plans.counts(tmp_path)] == [True, True]
    assert stats["shared_per_load"] > 0
    engines = 2 if "-dp" in flags else 1  # each has its share of the batch's tokens
    assert f"The shared expert hides {1000 / engines:,.1f} us" in server.log
    assert "at its home, because" not in server.log


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        pytest.param(("-dp", 2), 2, marks=pytest.mark.slow),
        pytest.param(("-dp", 2, *DEEPEP), 2, marks=pytest.mark.slow),
        pytest.param(("-dp", 2, "-tp", 2), 4, marks=pytest.mark.slow),
        ((*TWO_ENGINES, "-tp", 2, *DEEPEP), 4),
        (("-pp", 2, "-tp", 2), 2),
    ],
    ids=str,
)
def test_parallelism(flags, ranks):
    model = tiny("qwen3_moe", experts=16, top_k=4)
    with balanced(model.path, *flags) as server:
        # One request alone leaves the other data-parallel rank idle.
        assert_same_answers(server, model.references[3:4])
        readings = [server.stats() for _ in range(6)]  # new connections reach either API server
        assert {(stats["ranks"], *(layer["batches"] for layer in stats["layers"])) for stats in readings} == {
            (ranks, 1, 1, 1)
        }
        assert {layer["load"] for stats in readings for layer in stats["layers"]} == {301 * 4}
        assert_balanced_answers(server, model.references)
        assert_loopback_only(server)


@pytest.mark.parametrize("flags", [("-tp", 2), pytest.param(("-dp", 2, *DEEPEP), marks=pytest.mark.slow)], ids=str)
def test_without_balancing(flags):
    model = tiny("qwen3_moe", experts=16, top_k=4)
    with balanced(model.path, *flags, mode="none") as server:
        assert_same_answers(server, model.references)
        stats = server.stats()
    assert (stats["mode"], stats["ranks"], stats["layers"]) == ("none", 2, [])


def test_observing_moves_nothing():
    with balanced(tiny().path, "-tp", 2, mode="observe") as server:
        assert_same_answers(server, tiny().references)
        stats = server.stats()
    assert (stats["copies"], stats["imbalance_after"]) == (0, stats["imbalance_before"])
    assert stats["imbalance_planned"] < 1.01 < stats["imbalance_before"]


@pytest.mark.slow
def test_the_triton_kernels_serve_under_the_interpreter():
    settings = STRICT | {"kernels": "triton"}
    with balanced(tiny().path, "-tp", 2, settings=settings, env={"TRITON_INTERPRET": "1"}) as server:
        assert_balanced_answers(server, tiny().references[1:4])
