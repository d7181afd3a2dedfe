"""Two hosts of two ranks each, and the programs that run under torchrun, whose store listens on every interface."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from testbed import faults
from testbed.hosts import output_of, two_hosts
from testbed.server import ROOT
from testbed.serving import (
    SMALL,
    STRICT,
    assert_balanced_answers,
    assert_same_answers_while_moving,
    balanced,
    eplb_config,
    tiny,
)
from ultraep_vllm.cli.main import main
from ultraep_vllm.traces import read_trace

PROGRAMS = Path(sys.executable).parent
MODEL = {"family": "qwen3_moe", "experts": 16, "top_k": 4}
MOVING = ("--enable-eplb", *eplb_config(step_interval=3, num_redundant_experts=4), *faults.EXTENSION)


def cluster_flags(leader):
    return "-tp", 4, "--nnodes", 2, "--master-addr", leader


def replicas_stay_on_their_host(leader):
    model = tiny(**MODEL)
    with balanced(model.path, *cluster_flags(leader), fresh=True) as server:
        stats = assert_balanced_answers(server, model.references)
        replicas = [each for layer in range(3) for each in server.get(f"layers/{layer}").json()["hot_experts"]]
    assert {(each["home"], copy["rank"]) for each in replicas for copy in each["replicas"]} <= {
        (0, 1),
        (1, 0),
        (2, 3),
        (3, 2),
    }
    assert stats["domains"] == 2
    assert stats["imbalance_within_after"] < 1.02 < 1.2 < stats["imbalance_between_domains"]


def experts_move_between_hosts(leader):
    model = tiny(**MODEL)
    with balanced(model.path, *cluster_flags(leader), *MOVING, env=faults.RESTLESS, fresh=True) as server:
        hosts = np.array(assert_same_answers_while_moving(server, model.references)) // 2
        stats = server.stats()
    assert (hosts[1:] != hosts[:-1]).any()
    assert (stats["domains"], stats["copies"] > 0) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(("leads", "extra"), [(replicas_stay_on_their_host, ()), (experts_move_between_hosts, MOVING)])
def test_serving(leads, extra):
    """`leads` runs on the first host."""
    flags = *SMALL, "--enable-expert-parallel", "--moe-balancer", "ultraep", "--moe-balancer-config", json.dumps(STRICT)
    fault = "env", f"{faults.VARIABLE}=restless"  # only a server with the extension reads it
    with two_hosts() as (first, second):
        follower = *cluster_flags(first.address), "--node-rank", 1, "--headless"
        second.start(*fault, PROGRAMS / "vllm", "serve", tiny(**MODEL).path, *flags, *follower, *extra)
        output_of(first.start(sys.executable, __file__, leads.__name__, first.address))


def torchrun(host, *command, leader=None, node=0, **options):
    sizes = "--nnodes", 2 if leader else 1, "--nproc-per-node", 2, "--node-rank", node
    return host.start(PROGRAMS / "torchrun", *sizes, "--master-addr", (leader or host).address, *command, **options)


@pytest.mark.slow
def test_the_doctor_finds_the_domains():
    with two_hosts() as hosts:
        command = "--no-python", PROGRAMS / "ultraep", "doctor"
        report, _ = map(output_of, [torchrun(host, *command, leader=hosts[0], node=n) for n, host in enumerate(hosts)])
    for finding in (
        f"vllm {version('vllm')}",
        "  x x . .\n  . . x x",
        "Domains: 2 of 2 ranks",
        "Self-check: passed",
        "GB/s",
        "Break-even",
        "only within each domain of 2 ranks",
    ):
        assert finding in report


@pytest.mark.parametrize(
    ("fault", "findings"),
    [
        ((), ["  x x x x", "Domains: 1 of 4 ranks, across hosts, over their NVLink fabric"]),
        pytest.param(["--no-imex-channel"], ["WARNING", "IMEX channel", "Domains: 2 of 2"], marks=pytest.mark.slow),
    ],
)
def test_the_doctor_finds_a_rack_on_the_stand_in_driver(fault, findings):
    with two_hosts() as hosts:
        command = "-m", "testbed.gpu.rack", *fault, "doctor"
        report, _ = map(output_of, [torchrun(host, *command, leader=hosts[0], node=n) for n, host in enumerate(hosts)])
    for finding in (*findings, "Self-check: passed"):
        assert finding in report


@pytest.mark.slow
def test_the_doctor_starts_its_own_ranks_and_gives_replay_its_costs(tmp_path, capsys):
    costs, command = tmp_path / "costs.json", [PROGRAMS / "ultraep", "doctor", "--ranks", "3", "--json"]
    done = subprocess.run(command, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Domains: 1 of 3 ranks" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Verdict: balancing works here.")
    costs.write_text(done.stdout)
    assert main(["replay", str(ROOT / "tests/released/0.1/trace.safetensors"), "--costs", str(costs), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["copy_cost"] == json.loads(done.stdout)["copy"] > 0


@pytest.mark.slow
def test_the_layer_benchmark_measures_real_links(tmp_path):
    """At the given link speed a copy would take half a minute, so only a measured one can take under a second."""
    sizes = "--models", "tiny", "--tokens", 1024, "--ranks", 2
    command = "-m", "benchmarks.layer", *sizes, "--link-speed", 1e-6, "--json"
    with two_hosts() as (host, _):
        output_of(torchrun(host, *command, tmp_path / "measured"))
        output_of(host.start(sys.executable, *command, tmp_path / "modelled"))
    measured, modelled = (json.loads((tmp_path / name).read_text())["results"][0] for name in ("measured", "modelled"))
    assert 0 < measured["copy_microseconds"] < 1e6 < modelled["copy_microseconds"]
    assert measured["microseconds"]["UltraEP"] < 1e6 < modelled["microseconds"]["UltraEP"]


@pytest.mark.slow
def test_the_training_example_serves_the_dashboard_and_writes_a_trace(tmp_path):
    poll = (
        "import httpx; from tests.server.harness import wait_until; "
        "url = 'http://127.0.0.1:8000/v1/ultraep/stats'; "
        "print(wait_until(lambda: httpx.get(url, trust_env=False).json()['copies']))"
    )
    with two_hosts() as (host, _):
        training = torchrun(host, ROOT / "examples/finetune.py", "--model", tiny().path, "--steps", 150, cwd=tmp_path)
        assert any("Watch the dashboard" in line for line in training.stdout)
        assert int(output_of(host.start(sys.executable, "-c", poll))) > 0
        assert "150/150" in output_of(training)
    loads = np.concatenate(list(read_trace(tmp_path / "trace.safetensors").chunks()))
    assert loads.sum(2).tolist() == [[2 * 256 * 2] * 3] * 150


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
