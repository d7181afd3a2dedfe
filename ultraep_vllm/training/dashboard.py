"""The live dashboard and the trace, for a training run."""

import asyncio
import socket
import threading
from dataclasses import replace
from pathlib import Path
from typing import Self

import uvicorn
from fastapi import FastAPI

from ultraep_server import Monitor, attach
from ultraep_server.trace import encode_trace
from ultraep_vllm.report import Report
from ultraep_vllm.training.layer import BalancedExperts


class Dashboard:
    """Serves /ultraep on loopback during a `with` block. All ranks hold the same counters, so one needs it."""

    def __init__(self, experts: BalancedExperts, name: str, port: int = 8000) -> None:
        self._recorder, layers = experts.recorder, range(len(experts.layers))
        setup = self._recorder.setup(name, "ultraep", experts.shape, layers, experts.config.overridden)
        self._setup = replace(setup, min_tokens=1)
        self.update()
        self._listener = socket.create_server(("127.0.0.1", port))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/ultraep"
        app, self._monitor = FastAPI(), Monitor(self._fetch)
        attach(app, self._monitor)
        self._server = app.state.server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join(10)

    def update(self) -> None:
        """Call this between steps."""
        self._report = self._recorder.report(self._setup)

    def save_trace(self, path: Path | str) -> None:
        """The latest microbatches' loads, for `ultraep replay`."""
        report = self._recorder.report(self._setup)
        Path(path).write_bytes(
            encode_trace(report, [report.batches], range(report.first, report.first + len(report.batches)))
        )

    async def _fetch(self, since: int) -> Report:
        return self._report

    async def _serve(self) -> None:
        polling = asyncio.create_task(self._monitor.run())
        await self._server.serve([self._listener])
        polling.cancel()
