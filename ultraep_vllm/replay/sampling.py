"""Which steps of a long trace are simulated.

The sample is made of short runs, evenly spread, because a forecast follows from the batches just before it.
"""

import enum
from dataclasses import dataclass
from typing import Self

# A simulation's time follows the steps, times the layers, times the ranks. This much takes some tens of seconds.
_MAX_WORK = 500_000
_MIN_RANKS_OF_WORK = 16  # On fewer ranks, a layer's fixed work takes most of the time.
_MIN_RUNS = 8
_JUDGED_STEPS = 6
WARM_UP_STEPS = 2  # A forecast takes effect two batches after the one that it was made from.
_RUN_STEPS = WARM_UP_STEPS + _JUDGED_STEPS


class Use(enum.Enum):
    HISTORY = enum.auto()  # The step only adds to the policies' load histories.
    WARM_UP = enum.auto()  # It is simulated, but does not count.
    JUDGED = enum.auto()


@dataclass(frozen=True)
class Sample:
    period: int | None = None  # The steps from one run to the next. If it is None, every step is judged.

    @classmethod
    def of(cls, num_steps: int, num_layers: int, num_ranks: int) -> Self:
        run_work = _RUN_STEPS * num_layers * max(num_ranks, _MIN_RANKS_OF_WORK)
        period = num_steps // max(_MAX_WORK // run_work, _MIN_RUNS)
        return cls(period) if period >= 2 * _RUN_STEPS else cls()

    def use_of(self, step: int) -> Use:
        if self.period is None:
            return Use.JUDGED
        # A run is in the middle of its period, so that the trace's unbalanced start has no more weight than is due.
        step_in_run = step % self.period - (self.period - _RUN_STEPS) // 2
        if not 0 <= step_in_run < _RUN_STEPS:
            return Use.HISTORY
        return Use.WARM_UP if step_in_run < WARM_UP_STEPS else Use.JUDGED
