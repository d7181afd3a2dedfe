"""Tell the user, on standard error, what a slow command is doing."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from numba.core import event
from tqdm import tqdm

_INTERVAL_SECONDS = 2


def step_bar(num_steps: int) -> "tqdm[NoReturn]":
    return tqdm(total=num_steps, unit="step", delay=_INTERVAL_SECONDS, mininterval=_INTERVAL_SECONDS, leave=False)


@contextmanager
def showing_compilation() -> Iterator[None]:
    """numba compiles our CPU code in the first run after an install, which takes far longer than the run itself."""
    with event.install_listener("numba:compile", _CompileListener()):
        yield


class _CompileListener(event.Listener):  # type: ignore[misc]
    def __init__(self) -> None:
        self._num_functions = 0
        self._next_line_time: float | None = None

    def on_start(self, _: object) -> None:
        self._num_functions += 1
        if self._next_line_time is None:
            tqdm.write("Compiling for this machine. It takes a minute or two, in the first run only.", sys.stderr)
        elif time.monotonic() >= self._next_line_time:
            tqdm.write(f"Still compiling: {self._num_functions} functions so far.", sys.stderr)
        else:
            return
        self._next_line_time = time.monotonic() + 5 * _INTERVAL_SECONDS

    def on_end(self, _: object) -> None:
        pass
