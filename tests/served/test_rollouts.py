"""Sleep, wake and new weights, while experts move: the answers are always those of the latest weights."""

import json

import pytest

from testbed import faults
from testbed.answers import assert_same_answers, complete
from testbed.serving import STRICT, TWO_ENGINES, assert_balanced_answers, balanced, eplb_config, homes, tiny
from ultraep_vllm.placement.file import Placement

QWEN = {"family": "qwen3_moe", "experts": 16, "top_k": 4}
DEVELOPER = {"VLLM_SERVER_DEV_MODE": 1}  # vLLM has these routes only then
LARGE = QWEN | {"moe_intermediate_size": 2048, "layers": 2}  # 50 MB of experts


def call(server, route, body=None, **query):
    reply = server.post(route, body, **query)
    assert reply.is_success, reply.text + server.log[-6000:]


def reload(server, model):
    call(server, "collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": model.path}})


def transfer(server, model, *chunks):
    call(server, "start_weight_update", {})
    for prefixes in chunks:
        call(server, "update_weights", {"update_info": {"path": model.path, "prefixes": prefixes}})
    call(server, "finish_weight_update", {})


def restless(model, backend, *flags, **eplb):
    """Its experts are dealt out anew every few steps."""
    flags += ("--enable-sleep-mode", "--weight-transfer-config", json.dumps({"backend": backend}))
    flags += ("--worker-extension-cls", "testbed.transfer.Extension", *eplb_config(step_interval=3, **eplb))
    return balanced(model.path, *flags, "--no-enable-prefix-caching", env=faults.RESTLESS | DEVELOPER)


def assert_answers_in_a_moved_layout(server, model, loaded):
    assert_same_answers(server, model.references)
    assert homes(server) != loaded


@pytest.mark.slow
def test_new_weights_under_data_parallelism_with_redundant_experts():
    first, second = tiny(**QWEN), tiny(**QWEN, seed=1)
    assert first.references[0].tokens != second.references[0].tokens
    with restless(first, "whole", "-dp", 2, "--enable-eplb", num_redundant_experts=4) as server:
        loaded = homes(server)
        assert_answers_in_a_moved_layout(server, first, loaded)
        assert not server.post("collective_rpc", {"method": "reload_weights"}).is_success
        assert "POST /pause, or sleep, first" in server.log

        call(server, "pause")
        reload(server, second)
        call(server, "resume")
        assert_answers_in_a_moved_layout(server, second, loaded)

        call(server, "sleep", level=1)
        call(server, "wake_up")
        assert_answers_in_a_moved_layout(server, second, loaded)

        call(server, "sleep", level=2)
        call(server, "wake_up", tags="weights")
        transfer(
            server, first, ["model.layers.1."], ["model.layers.2.", "model.layers.0."], ["model.n", "model.e", "lm"]
        )
        call(server, "wake_up", tags="kv_cache")
        assert_answers_in_a_moved_layout(server, first, loaded)

        call(server, "pause")
        transfer(server, first, ["model.layers.1."])  # the other layers keep what they have
        call(server, "resume")
        assert_balanced_answers(server, first.references)
        assert server.stop() == []


def test_writes_into_the_live_tensors_find_each_expert():
    first, second = tiny(**QWEN), tiny(**QWEN, seed=1)
    with restless(first, "sparse", "-tp", 2, "--enable-eplb", num_redundant_experts=2) as server:
        loaded = homes(server)
        assert_answers_in_a_moved_layout(server, first, loaded)
        transfer(server, second, [""])
        assert_answers_in_a_moved_layout(server, second, loaded)
        call(server, "collective_rpc", {"method": "load_in_place", "args": [first.path]})
        assert_answers_in_a_moved_layout(server, first, loaded)

        call(server, "sleep", level=1)
        assert not server.post("collective_rpc", {"method": "reload_weights"}).is_success
        assert "the experts are asleep: call wake_up" in server.log
        call(server, "wake_up")
        assert_balanced_answers(server, first.references)


def test_llama4s_fused_tensors_load_into_the_live_model_but_only_in_a_pause():
    first, second = (tiny("llama4", seed=seed) for seed in (0, 1))
    load = {"method": "load_in_place", "args": [second.path]}
    with restless(first, "whole", *TWO_ENGINES) as server:
        loaded = homes(server)
        assert_answers_in_a_moved_layout(server, first, loaded)
        assert not server.post("collective_rpc", load).is_success
        assert "POST /pause, or sleep, first" in server.log
        assert_same_answers(server, first.references)

        call(server, "pause")
        call(server, "collective_rpc", load)
        call(server, "resume")
        assert_answers_in_a_moved_layout(server, second, loaded)


def test_a_refused_call_loses_nothing_and_does_not_fail_the_next_call(tmp_path):
    model = tiny("gpt_oss")
    refused = {
        "restart with the new weights": {"method": "reload_weights"},
        "send a checkpoint's": {"method": "reload_weights", "args": [None, None, False]},
        "save_tensorized_model does not work": {"method": "save_tensorized_model", "args": [str(tmp_path)]},
    }
    extension = "--worker-extension-cls", "testbed.transfer.Extension", "--no-enable-prefix-caching"
    with balanced(model.path, "-tp", 2, *extension, env=DEVELOPER) as server:
        for advice, request in refused.items():
            assert not server.post("collective_rpc", request).is_success
            assert advice in server.log
            call(server, "collective_rpc", {"method": "check_health"})
        assert_balanced_answers(server, model.references)
        # vLLM's reload loses this model's experts, but a write into the live model works.
        call(server, "collective_rpc", {"method": "load_in_place", "args": [tiny("gpt_oss", seed=1).path]})
        assert_same_answers(server, tiny("gpt_oss", seed=1).references)


def test_a_reload_keeps_a_placement_of_experts_that_do_not_divide(tmp_path):
    first, second = (tiny(experts=7, seed=seed) for seed in (0, 1))
    home = [[1, 0, 1, 0, 1, 0, 0], [0, 0, 1, 1, 1, 0, 0], [1, 1, 1, 0, 0, 0, 0]]
    Placement(model=None, ranks=2, home=home).save(tmp_path / "homes.json")
    settings = STRICT | {"placement": str(tmp_path / "homes.json")}
    with balanced(first.path, "-tp", 2, settings=settings, env=DEVELOPER) as server:
        reload(server, second)
        assert_balanced_answers(server, second.references)
        assert [list(layer) for layer in homes(server)] == home


@pytest.mark.slow
def test_sleep_frees_the_experts_and_twenty_rounds_keep_memory_flat():
    models, experts = (tiny(**LARGE), tiny(**LARGE, seed=1)), 2 * 16 * 3 * 2048 * 64 * 4
    with balanced(models[0].path, "-tp", 2, "--enable-sleep-mode", env=DEVELOPER) as server:
        awake, handles = [], []
        for number in range(1, 21):
            before = server.workers_memory()
            call(server, "sleep", level=2 - number % 2)
            if number % 2 == 0:
                assert before - server.workers_memory() > 0.95 * experts
            call(server, "wake_up")
            reload(server, model := models[number % 2])
            expected = model.references[4]
            assert complete(server, expected.prompt_ids, 2)[0].token_ids == expected.tokens[:2]
            awake.append(server.workers_memory())
            handles.append(sum(process.num_fds() for process in server.processes()))
        assert_balanced_answers(server, model.references)
    assert min(awake[-6:]) == pytest.approx(min(awake[2:8]), abs=experts / 4), awake
    assert min(handles[-6:]) <= max(handles[2:8])
