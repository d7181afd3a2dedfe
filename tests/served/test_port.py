"""The routes without vLLM's API server, and the metrics where every rank has a port."""

import re
import socket
import subprocess
import sys

import httpx
import pytest

from testbed.answers import assert_same_answers
from testbed.server import environment, free_port
from testbed.serving import STRICT, assert_loopback_only, balanced, refusal, tiny

OFFLINE = """
import sys, httpx, vllm
model, port = sys.argv[1:]
llm = vllm.LLM(model, tensor_parallel_size=2, enable_expert_parallel=True, max_model_len=512, moe_balancer="ultraep",
    moe_balancer_config={"port": int(port), "min_tokens": 32, "copy_cost": 1, "overlap": 1})
try:
    llm.llm_engine.engine_core.save_sharded_state(f"{model}-saved")
except Exception as error:
    print("refused:", error)
llm.generate([{"prompt_token_ids": list(range(200))}], vllm.SamplingParams(max_tokens=2))
url, key = f"http://127.0.0.1:{port}/v1/ultraep/stats", {"Authorization": "Bearer secret"}
print("found:", httpx.get(url, timeout=60).status_code, httpx.get(url, headers=key, timeout=60).json()["batches"])
"""


def get(port, route, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.get(f"http://127.0.0.1:{port}{route}", headers=headers, timeout=60, trust_env=False)


@pytest.mark.slow
def test_the_rust_front_end_with_two_engines():
    model, port = tiny(), free_port()
    flags, rust = ("-dp", 2, "--api-key", "secret", "none"), {"VLLM_USE_RUST_FRONTEND": 1}
    with balanced(model.path, *flags, settings=STRICT | {"port": port}, env=rust) as server:
        assert_same_answers(server, model.references)
        assert any("vllm-rs" in each.exe() for each in server.processes())
        assert get(port, "/v1/ultraep/stats", "secret").json()["copies"] > 0
        assert {get(port, "/v1/ultraep/stats", key).status_code for key in (None, "other")} == {401}
        assert "<title>" in get(port, "/ultraep").text
        assert "vllm:ultraep_copies_total{" in get(port, "/metrics").text
        assert_loopback_only(server)
        assert server.stop() == []
    assert f"dashboard is at http://127.0.0.1:{port}/ultraep" in server.log
    assert "secret" not in server.log


@pytest.mark.slow
def test_a_program_that_uses_llm():
    env, port = environment({"VLLM_API_KEY": "secret"}), str(free_port())
    # The output ends only when every process that holds it has.
    done = subprocess.run([sys.executable, "-c", OFFLINE, tiny().path, port], env=env, capture_output=True, timeout=300)
    assert b"found: 401 1" in done.stdout, (done.stdout + done.stderr).decode()[-6000:]
    assert re.search(b"refused:.*save_sharded_state does not work", done.stdout)


def test_a_port_that_is_taken_stops_the_start_before_the_weights_load():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        log = refusal(balanced(tiny().path, "-tp", 2, settings={"port": taken.getsockname()[1]}))
    assert "give another 'port'" in log
    assert "Loading weights" not in log


def test_an_empty_key_counts_for_nothing_as_on_vllms_own_port():
    port = free_port()
    with balanced(tiny().path, "-tp", 2, "--api-key", "", "secret", settings=STRICT | {"port": port}) as server:
        for each in (port, server.port):
            assert [get(each, "/v1/ultraep/stats", key).status_code for key in ("secret", "None", None)] == [
                200,
                401,
                401,
            ]


def test_only_the_first_ranks_port_reports_the_groups_metrics():
    model = tiny()
    group = "-dp", 2, "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", free_port()
    first, second = (balanced(model.path, *group, "--data-parallel-rank", rank) for rank in (0, 1))
    with first.beside(second):
        assert_same_answers(second, model.references)
        batches = first.stats()["batches"]
        assert second.stats()["batches"] == batches > 0
        lines = [line for server in (first, second) for line in get(server.port, "/metrics").text.splitlines()]
    assert [float(line.split()[-1]) for line in lines if line.startswith("vllm:ultraep_batches_total")] == [batches]
