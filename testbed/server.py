"""A real `vllm serve` on loopback, for the length of a `with` block."""

import contextlib
import errno
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import httpx
import psutil

from testbed import preloaded

ROOT = Path(__file__).parents[1]
_SOURCES = os.pathsep.join(str(ROOT / folder) for folder in ("", "kernels", "server"))
_START_SECONDS = 600
# Below Linux's ephemeral ports, which another test's sockets could take before the server binds, and below vLLM's own.
_PORTS = range(20_000, 29_000)
_INHERITED = dict(os.environ)  # before the libraries that tests import add to it
_CACHES = tempfile.TemporaryDirectory()


def _cache_without_load_history():
    """vLLM's usual cache, in which no server finds what an earlier one saved of its load."""
    usual_cache = Path(_INHERITED.get("VLLM_CACHE_ROOT", Path.home() / ".cache" / "vllm"))
    cache = Path(tempfile.mkdtemp(dir=_CACHES.name))
    for name in ("modelinfos", "torch_compile_cache"):
        (usual_cache / name).mkdir(parents=True, exist_ok=True)
        (cache / name).symlink_to(usual_cache / name)
    return cache


def environment(changes):
    """The environment for a process that runs this checkout. A value of None in `changes` removes a variable."""
    # Without bytecode, every start compiles vLLM and torch again.
    usual = {"TRITON_INTERPRET": None, "PYTHONDONTWRITEBYTECODE": None, "PYTHONPATH": _SOURCES}
    usual["VLLM_CACHE_ROOT"] = _cache_without_load_history()
    merged = _INHERITED | usual | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


_PRELOADER = preloaded.Preloader(environment({}))


class ServerDied(RuntimeError):
    """The server did not come up. `log` is all that it wrote."""

    def __init__(self, reason, log):
        cause = log[max(log.find("Traceback"), 0) :][:12_000]
        super().__init__(f"{reason}. Its first error, or its log:\n{cause}")
        self.log = log


class Server:
    """`env` is added to ours, where None removes a variable. `executable` is the `vllm` command to run.

    The server is forked from a process that has vLLM imported, unless `fresh`, `executable` or `env` rules that out.
    """

    def __init__(self, model, *args, env=None, port=None, executable=None, cwd=None, fresh=False):
        self.model = str(model)
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._env = environment(env or {})
        self._forked = not (fresh or executable) and preloaded.fits(self._env, _PRELOADER.env)
        executable = executable or Path(sys.executable).with_name("vllm")
        words = [executable, "serve", model, "--host", "127.0.0.1", "--port", self.port, *args]
        self._command = [str(word) for word in words]
        self._cwd = cwd
        self._output = None
        self._final_log = ""

    def __enter__(self):
        self.process = self._launch()
        try:
            self._wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        if self.processes():
            self.stop(signal.SIGKILL, group=True)
        self._final_log = self.log
        self._output.close()

    @contextlib.contextmanager
    def beside(self, other):
        """In place of `with`, for two servers that each wait for the other to start."""
        other.process = other._launch()
        try:
            with self:
                other._wait_until_healthy()
                yield
        finally:
            other.__exit__()

    @cached_property
    def client(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def get(self, route, port=None, **query):
        """The reply of one of the balancer's routes."""
        url = f"http://127.0.0.1:{port or self.port}/v1/ultraep/{route}"
        deadline = time.monotonic() + 60
        while True:  # on a busy machine the engine can be late
            reply = httpx.get(url, params=query, timeout=60, trust_env=False).raise_for_status()
            if "UltraEP-Stale-Seconds" not in reply.headers or time.monotonic() > deadline:
                return reply

    def post(self, route, body=None, **query):
        """To one of vLLM's own routes."""
        return httpx.post(f"{self.url}/{route}", json=body, params=query, timeout=120, trust_env=False)

    def stats(self):
        return self.get("stats").json()

    @property
    def log(self):
        if self._output.closed:
            return self._final_log
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def processes(self):
        """The living processes that the server started, orphans included, and its own."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def workers_memory(self):
        """The workers' private and shared memory, in bytes. Shared memory counts once.

        Mapped files are left out: a process's share of a library changes whenever another test's process loads it.
        """
        workers = [process for process in self.processes() if "Worker" in " ".join(process.cmdline())]
        assert workers
        usage = "".join(Path(f"/proc/{worker.pid}/smaps_rollup").read_text() for worker in workers)
        kibibytes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", usage)
        assert kibibytes
        return 1024 * sum(map(int, kibibytes))

    def listening(self):
        """The (address, port) of every listening TCP socket of those processes."""
        connections = [connection for process in self.processes() for connection in process.net_connections("tcp")]
        return sorted({tuple(found.laddr) for found in connections if found.status == psutil.CONN_LISTEN})

    def stop(self, signal=signal.SIGTERM, *, group=False, timeout=60):
        """Signal the main process (or all, as Ctrl-C does). Returns the processes still alive after `timeout`."""
        with contextlib.suppress(ProcessLookupError):
            if group:
                os.killpg(self.process.pid, signal)
            else:
                self.process.send_signal(signal)
        deadline = time.monotonic() + timeout
        while (self.process.poll() is None or self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return self.processes()

    def _launch(self):
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        if self._forked:
            return preloaded.Fork(_PRELOADER, self._command, self._env, self._cwd, self._output)
        return subprocess.Popen(
            self._command,
            env=self._env,
            cwd=self._cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def _wait_until_healthy(self):
        deadline = time.monotonic() + _START_SECONDS
        with httpx.Client(trust_env=False, timeout=5) as client:
            while time.monotonic() < deadline:
                if self.process.poll() is not None:
                    raise ServerDied(f"The server exited with status {self.process.returncode}", self.log)
                with contextlib.suppress(httpx.TransportError):
                    if client.get(f"{self.url}/health").is_success:
                        return
                time.sleep(0.1)
        raise ServerDied(f"The server was not healthy after {_START_SECONDS} s", self.log)


def free_port():
    """A loopback port that is free now, and that the kernel gives to no socket unasked."""
    while True:
        port = random.SystemRandom().choice(_PORTS)  # tests may seed the global generator
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return port
