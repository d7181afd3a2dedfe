"""Make docs/dashboard.png: serve Granite as `make serve` does, run `ultraep demo`, and photograph the dashboard.

    .venv/bin/python -m scripts.screenshot [--samples FOLDER] [more flags for vllm serve]

It needs Chromium, which `.ci/install-tools` installs, and takes a few minutes on a CPU.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from playwright.sync_api import ViewportSize, expect, sync_playwright

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PICTURE = Path(__file__).parents[1] / "docs/dashboard.png"

_PROGRAMS = Path(sys.executable).parent
# Like `make serve`, keep the ranks' own sockets on loopback.
_LOOPBACK_ONLY = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
_BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
_VIEWPORT = ViewportSize(width=1280, height=900)
# A first start downloads the model and compiles the planner.
_START_SECONDS = 1800
_STOP_SECONDS = 60
_PAGE_SECONDS = 120
# The page gives no signal when Plotly has finished drawing, or when the placement advice has arrived.
_SETTLE_SECONDS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=PICTURE, help="the picture (default: docs/dashboard.png)")
    parser.add_argument(
        "--samples", type=Path, metavar="FOLDER", help="keep the server's log, the demo's output, stats and the trace"
    )
    args, server_flags = parser.parse_known_args()
    browser_path = _find_browser()

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.samples or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        with _serving(server_flags, folder / "server.log") as url:
            with (folder / "demo.txt").open("w") as demo_output:
                subprocess.run([_PROGRAMS / "ultraep", "demo", "--url", url], stdout=demo_output, check=True)
            (folder / "trace.safetensors").write_bytes(_get(url, "trace").content)
            stats = _get(url, "stats")
            (folder / "stats.json").write_bytes(stats.content)
            _photograph(browser_path, url, stats.json()["batches"], args.output)
    print(f"Wrote {args.output}")


def _find_browser() -> str:
    for name in _BROWSER_NAMES:
        path = shutil.which(name)
        if path is not None:
            return path
    raise SystemExit("Chromium is not installed: run .ci/install-tools")


@contextlib.contextmanager
def _serving(server_flags: list[str], log_path: Path) -> Iterator[str]:
    """Run the server on a free loopback port for the length of the block, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [str(_PROGRAMS / "vllm"), "serve", MODEL, "-tp", "2", "--enable-expert-parallel"]
    command += ["--moe-balancer", "ultraep", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--moe-balancer-config.history", "false", *server_flags]  # The picture is of a first start.
    with log_path.open("w") as log:
        server = subprocess.Popen(
            command, env=os.environ | _LOOPBACK_ONLY, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        if not _wait_until_healthy(server, url):
            raise SystemExit(f"{log_path.read_text()}\nThe server did not start. Its log is above.")
        yield url
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        # The server leads a process group of its own, so this reaches only workers that it left behind.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def _wait_until_healthy(server: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return True
        time.sleep(1)
    return False


def _get(url: str, route: str) -> httpx.Response:
    return httpx.get(f"{url}/v1/ultraep/{route}", timeout=_PAGE_SECONDS, trust_env=False).raise_for_status()


def _photograph(browser_path: str, url: str, num_batches: int, picture: Path) -> None:
    """Save the whole page, once it shows all of the demo's batches."""
    expect.set_options(timeout=_PAGE_SECONDS * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=browser_path, args=_BROWSER_FLAGS) as browser,
    ):
        page = browser.new_page(viewport=_VIEWPORT, color_scheme="light")
        page.set_default_timeout(_PAGE_SECONDS * 1000)
        page.goto(f"{url}/ultraep")
        expect(page.locator("#batches")).to_have_text(str(num_batches))
        expect(page.locator("#by-expert svg").first).to_be_visible()
        page.wait_for_timeout(_SETTLE_SECONDS * 1000)
        expect(page.locator("#connection")).to_have_text("Live")
        page.screenshot(path=picture, full_page=True)


if __name__ == "__main__":
    main()
