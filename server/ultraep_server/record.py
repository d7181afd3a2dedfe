"""What one API server has learnt from the reports so far."""

import time
from collections import deque
from dataclasses import replace

from ultraep_server.figures import figures
from ultraep_server.schemas import Point, Window
from ultraep_server.window import RecentWindow
from ultraep_vllm.report import Report, Totals

MAX_POINTS = 300


class Record:
    """The totals are the engine's own, so that every API server gives the same ones whichever batches it missed."""

    def __init__(self, report: Report) -> None:
        self.start = self.report = replace(report, totals=report.totals - report.totals, skipped_small=0)
        self.setup, self.recent = report.setup, RecentWindow(report.setup, self.start.totals)
        self.points: deque[Point] = deque(maxlen=MAX_POINTS)
        self.revision = 0  # grows whenever a prefill batch arrives

    def update(self, report: Report) -> None:
        added, self.report = report.totals - self.report.totals, report
        if added.batches.any():
            new = figures(self.setup, added).model_dump(include=set(Point.model_fields))
            self.points.append(Point(time=time.time(), **new))
        if self.recent.extend(report) or added.batches.any():
            self.revision += 1

    def totals_in(self, window: Window) -> Totals:
        return {"total": self.report.totals, "recent": self.recent.totals, "latest": self.recent.latest_totals}[window]
