"""The dashboard, the demo and the metrics, on a real server."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from testbed import faults
from testbed.answers import complete
from testbed.fake_engine import HOSTILE_NAME
from testbed.server import ROOT, environment, free_port
from testbed.serving import STRICT, balanced, tiny
from tests.server.harness import chromium, open_page, prometheus, wait_until
from ultraep_server.monitor import POLL_SECONDS


def demo(*args):
    command = [sys.executable, "-m", "ultraep_vllm.cli.main", "demo", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_an_operator_watches_through_a_restart():
    port, key = free_port(), "let-me-in"
    flags = "-tp", 2, "--api-key", key, "--served-model-name", HOSTILE_NAME, "--root-path", "/team/a"
    url = f"http://127.0.0.1:{port}/team/a"

    def send_and_compare(page, prompts):
        assert "before" in demo("--url", url, "--api-key", key, "--prompts", prompts).stdout
        stats = httpx.get(f"{url}/v1/ultraep/stats", headers={"Authorization": f"Bearer {key}"}, trust_env=False).json()
        expect(page.locator("#batches")).to_have_text(str(stats["batches"]))
        for stage in ("before", "after"):
            expect(page.locator(f"#imbalance-{stage}")).to_have_text(f"{stats[f'imbalance_{stage}']:.3f}")
        return stats["batches"]

    with chromium() as browser, balanced(tiny().path, *flags, port=port) as server, open_page(browser, url) as page:
        assert "wants its API key" in demo("--url", url).stderr
        for typed, shown in (("wrong", "#key-error"), (key, "#waiting")):
            page.fill("#key", typed)
            page.keyboard.press("Enter")
            expect(page.locator(shown)).to_be_visible()
        expect(page.locator("#demo-command")).to_contain_text(f"ultraep demo --url {url}")
        assert "before" in pasted(page.locator("#demo-command").text_content() + " --prompts 2", key)
        assert send_and_compare(page, 3) == 5
        assert page.locator("#model").text_content() == HOSTILE_NAME
        assert page.evaluate("window.pwned") is None
        page.select_option("#layer", "2")
        expect(page.locator("#layer-title")).to_contain_text("2")
        expect(page.locator("#plan tr").first).to_be_visible()

        assert server.stop() == []
        expect(page.locator("#connection")).to_have_text("Reconnecting")
        assert "no answer from" in demo("--url", url).stderr
        with balanced(tiny().path, *flags, port=port, settings=STRICT | {"route": "auto", "adapt": True}):
            assert send_and_compare(page, 1) == 1
            expect(page.locator("#verdict-title")).to_have_text("The gain is not known yet")
            gain = re.search(r"Measured step time: (.*?) \(", demo("--url", url, "--api-key", key).stdout)[1]
            expect(page.locator("#measured")).to_have_text(gain, ignore_case=True)
            expect(page.locator("#verdict-text")).to_contain_text("Measured over")


@pytest.mark.slow
def test_a_rearrangement_between_two_domains_on_the_engines_own_port():
    model = tiny("qwen3_moe", experts=16, top_k=4)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    settings = STRICT | {"domain_size": 2, "port": port}
    with (
        chromium() as browser,
        balanced(model.path, "-tp", 4, settings=settings) as server,
        open_page(browser, url) as page,
    ):
        expect(page.locator("#waiting-reason")).to_contain_text(f"--stats-url {url}")
        notice = page.locator("#rebalance")
        prompts = ([number, *model.references[2].prompt_ids] for number in range(256))
        complete(server, next(prompts), 1)
        expect(notice).to_contain_text("Rearrangement due.")
        expect(page.locator("#advice")).to_contain_text("imbalanced between domains")
        first_homes = [server.get(f"layers/{layer}").json()["expert_home"] for layer in range(3)]

        # An idle server stays in its stage, so the page cannot miss it.
        while server.stats()["rebalance"]["stage"] == "waiting":
            complete(server, next(prompts), 1)
        expect(notice).to_contain_text("Rearrangement running.")

        output = demo("--url", server.url, "--stats-url", url).stdout
        stats = server.stats()
        assert f"A rearrangement has finished. Experts moved: {stats['moved']}." in output
        expect(notice).to_contain_text("Rearrangement finished.")
        homes = [server.get(f"layers/{layer}").json()["expert_home"] for layer in range(3)]
        moves = [
            (layer, expert, old, new)
            for layer in range(3)
            for expert, (old, new) in enumerate(zip(first_homes[layer], homes[layer], strict=True))
            if old != new
        ]
        assert any(old // 2 != new // 2 for _, _, old, new in moves)
        rows = page.locator("#moves tr")
        expect(rows).to_have_count(len(moves))
        shown = {tuple(row.split("\t")[1:]) for row in rows.all_inner_texts()}
        assert shown == {(str(layer), str(expert), f"rank {old} → {new}") for layer, expert, old, new in moves}

        expect(page.locator("#imbalance-note")).to_contain_text(f"{stats['imbalance_between_domains']:.3f} between")


def pasted(command, typed):
    """In a terminal, on the PATH with which the server started. It types a line when it is asked for a key."""
    ours, theirs = os.openpty()
    options = {"stdout": subprocess.PIPE, "stderr": theirs, "env": environment({}), "start_new_session": True}
    with subprocess.Popen(command, shell=True, stdin=theirs, text=True, **options) as process:
        os.close(theirs)
        while b"key" not in os.read(ours, 1000):
            pass
        os.write(ours, f"{typed}\n".encode())
        return process.communicate(timeout=120)[0]


@pytest.fixture(scope="module")
def two_api_servers():
    flags = "-dp", 2, "--served-model-name", HOSTILE_NAME, *faults.EXTENSION
    with tempfile.TemporaryDirectory() as rpc_folder:
        with balanced(tiny().path, *flags, env=faults.LOGGED_REPORTS | {"VLLM_RPC_BASE_PATH": rpc_folder}) as server:
            yield server
        assert list(Path(rpc_folder).glob("ultraep-*")) == []


def test_prometheus_scrapes_a_real_server(two_api_servers, tmp_path):
    """Its two API servers and two data-parallel ranks must not count anything twice."""
    server = two_api_servers
    with prometheus(server.port, tmp_path) as query:
        wait_until(lambda: query("vllm:ultraep_batches_total") == [0], 60)
        assert demo("--url", server.url, "--prompts", 4, "--tokens", 300).returncode == 0
        wait_until(lambda: query("vllm:ultraep_batches_total") == [4])
        assert query('sum(vllm:ultraep_rank_load_pairs_total{stage="after"})') == [4 * 300 * 2 * 3]
        assert query(f"vllm:ultraep_config_info{{model_name={json.dumps(HOSTILE_NAME)}}}") == [1]
        wait_until(lambda: query('model:ultraep_imbalance:mean10m{stage="before"} > 1.1'))

        exported = httpx.get(f"{server.url}/metrics", timeout=60, trust_env=False).text
        alerts = (ROOT / "deploy/prometheus/alerts.yml").read_text()
        assert all(name in exported for name in re.findall(r"vllm:ultraep_\w+", alerts))

        schema = httpx.get(f"{server.url}/openapi.json", timeout=60, trust_env=False).json()
        assert "/v1/ultraep/layers/{layer}/plan" in schema["paths"]
        assert "imbalance_after" in schema["components"]["schemas"]["StatsReply"]["properties"]


def test_only_one_api_server_polls_and_both_see_every_batch(two_api_servers):
    server = two_api_servers
    expected = server.stats()["batches"] + 3
    assert demo("--url", server.url, "--prompts", 3, "--tokens", 300).returncode == 0

    # An event stream never asks the engine. So many connections at once reach both API servers.
    started_at, reports_before = time.monotonic(), server.log.count(faults.REPORT_LINE)
    with contextlib.ExitStack() as stack:
        url = f"{server.url}/v1/ultraep/events?window=recent"
        streams = [stack.enter_context(httpx.stream("GET", url, timeout=60, trust_env=False)) for _ in range(12)]
        for stream in streams:
            lines = itertools.islice(stream.iter_lines(), 100)
            stats = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith('data: {"model"'))
            assert any(event["batches"] == expected for event in stats)

    wait_until(lambda: server.log.count(faults.REPORT_LINE) >= reports_before + 6)
    num_reports = server.log.count(faults.REPORT_LINE) - reports_before
    assert num_reports <= (time.monotonic() - started_at) / POLL_SECONDS + 2
