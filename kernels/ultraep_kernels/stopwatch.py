"""A stopwatch that runs in stream order, and adds its times to device memory.

The host waits for nothing, and a CUDA graph can hold it. Events would not do: each replay records them again, and the
host would have to read them before it could tell the other ranks.
"""

import time

import torch

from ultraep_kernels.support.backend import Backend, compiled_for, uses_triton
from ultraep_kernels.support.launch import KernelLauncher
from ultraep_kernels.support.triton_import import globaltimer, tl, triton

_TICK_BITS = tl.constexpr(8)  # With ticks of 2**8 ns, an int32 holds nine minutes.
_NANOSECONDS_PER_TICK: int = 2**_TICK_BITS.value
TICK_SECONDS = _NANOSECONDS_PER_TICK / 1e9
_MAX_TICKS = 2**31 - 1


class CpuStopwatch:
    def __init__(self) -> None:
        self._started_ns = 0

    def start(self) -> None:
        self._started_ns = time.perf_counter_ns()

    def stop(self, total: torch.Tensor) -> None:
        ticks = (time.perf_counter_ns() - self._started_ns) // _NANOSECONDS_PER_TICK
        total.fill_(min(int(total) + ticks, _MAX_TICKS))


class GpuStopwatch:
    def __init__(self, device: torch.device) -> None:
        self._started, self._unused_total = torch.zeros(2, dtype=torch.int32, device=device)
        self._launch = KernelLauncher(stopwatch_kernel, num_warps=1, started=self._started)
        self.start()  # The kernel must be loaded before any graph is captured.

    def start(self) -> None:
        self._launch((1, 1, 1), None, self._unused_total)

    def stop(self, total: torch.Tensor) -> None:
        """Add the ticks since `start` to `total`, which is an int32 scalar."""
        self._launch((1, 1, 1), None, total)


Stopwatch = CpuStopwatch | GpuStopwatch


def make_stopwatch(device: torch.device, backend: Backend | None = None) -> Stopwatch:
    # Triton's interpreter has no clock.
    return GpuStopwatch(device) if uses_triton(device, backend) and compiled_for() == "cuda" else CpuStopwatch()


@triton.jit(do_not_specialize=["total", "started"])
def stopwatch_kernel(total: tl.tensor, started: tl.tensor) -> None:
    """Add the ticks since the last launch to `total`. The difference is right even where the int32 wraps round."""
    now = (globaltimer() >> _TICK_BITS).to(tl.int32)
    tl.store(total, tl.load(total) + now - tl.load(started))
    tl.store(started, now)
