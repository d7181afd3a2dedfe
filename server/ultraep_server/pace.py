"""Long work on the API server's event loop, done in slices so that tokens stream between them.

A thread would not do: it holds Python's lock for 5 ms at a time, and the loop needs that lock after every write.
"""

import asyncio
import time
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Sliced = Generator[None, None, T]  # it yields wherever it can pause, and returns its result
_SLICE_SECONDS = 0.001


class Pace:
    """One job runs at a time, so a turn of the loop has one slice, and no job sees another's half-made changes."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def run(self, job: Sliced[T]) -> T:
        async with self._turn:
            while True:
                await asyncio.sleep(0)
                pause_at = time.perf_counter() + _SLICE_SECONDS
                try:
                    next(job)
                    while time.perf_counter() < pause_at:
                        next(job)
                except StopIteration as finished:
                    result: T = finished.value
                    return result
