"""Routes, metrics and the dashboard. Reads the workers' reports; needs neither torch nor vLLM.

monitor = Monitor(fetch)
attach(app, monitor, advise)
monitor.subscribe(Metrics().update_in_slices)  # in one API server only
task = asyncio.create_task(monitor.run())
"""

from ultraep_server.metrics import Metrics
from ultraep_server.monitor import Monitor
from ultraep_server.routes import attach

__all__ = ["Metrics", "Monitor", "attach"]
