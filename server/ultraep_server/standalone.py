"""The routes, the metrics and the dashboard in a server of their own, where vLLM's is not there to carry them."""

import asyncio
import secrets
import socket
from collections.abc import Sequence

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from ultraep_server.advisor import Advise
from ultraep_server.metrics import Metrics
from ultraep_server.monitor import Fetch, Monitor
from ultraep_server.routes import attach


class Standalone:
    """As in vLLM, any one of `keys` opens what is under /v1, and the page's files and /metrics need none."""

    def __init__(self, fetch: Fetch, advise: Advise | None = None, keys: Sequence[str] = ()) -> None:
        self._keys, self._monitor, registry = keys, Monitor(fetch), CollectorRegistry()
        self._monitor.subscribe(Metrics(registry).update_in_slices)
        app = FastAPI(dependencies=[Depends(self._check_key)], openapi_url=None)
        attach(app, self._monitor, advise)

        @app.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

        self._server = app.state.server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))

    async def serve(self, listener: socket.socket) -> None:
        polling = asyncio.create_task(self._monitor.run())
        await self._server.serve([listener])
        polling.cancel()

    def stop(self) -> None:
        self._server.should_exit = True

    async def _check_key(self, request: Request) -> None:
        if not self._keys or not request.scope["route"].path.startswith("/v1"):
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not any(
            secrets.compare_digest(given.encode(), k.encode()) for k in self._keys
        ):
            raise HTTPException(401, "Unauthorized")
