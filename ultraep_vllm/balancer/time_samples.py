"""Compare a batch's measured times with its modelled ones. The recorder's thread runs this, so all is compiled.

A *sample* is one large batch or some small ones, as a row of floats. Rows can be added up. *Work* is modelled time at
full speed, in token-expert pairs.
"""

import numpy as np

from ultraep_kernels.stopwatch import TICK_SECONDS
from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.balancer.batch_load import split_evenly
from ultraep_vllm.common.arrays import FloatArray, Int32Array, Int64Array
from ultraep_vllm.common.report import BatchRecords
from ultraep_vllm.placement.estimate import expected_time

# These columns are as in `Timings`.
NUM_STEPS = 0
STEP_SECONDS = 1
BALANCED_SECONDS = 2
LAYOUT_SAVED_SECONDS = 3
LAYOUT_ERROR_SECONDS = 4
SLOWEST_SECONDS = 5
# These are for a regression of time on work, over all ranks in the timed layers. A slow rank's time is scaled to full
# speed, and the experts' overhead is left out. A *deviation* is from the layer's mean.
TOTAL_SECONDS = 6
TOTAL_WORK = 7
SQUARED_WORK = 8
SQUARED_TIME_DEVIATIONS = 9
# The next two have a column for each of these multiples of the read cost.
READ_FACTORS = (1.0, 0.5, 2.0)
SQUARED_WORK_DEVIATIONS = 10
DEVIATION_PRODUCTS = SQUARED_WORK_DEVIATIONS + len(READ_FACTORS)
NUM_SCALARS = DEVIATION_PRODUCTS + len(READ_FACTORS)
# The rows of `by_rank`.
EXPERT_SECONDS = 0
EXPERT_WORK = 1
SLOWNESS = 2  # A rank's time for a unit of work, over the median rank's.
LATENESS = 3  # The same, but at most its whole time over the median rank's. An idle rank's work takes longer.
_NUM_RANK_ROWS = 4

_MAX_OVERHEAD_SHARE = 0.75  # A larger one can only come from a poor timing at start.
_Z_95 = 1.96
_ROUNDING_ERROR = 1e-3  # In pairs. A layout that is still the first one must save exactly nothing.
_TWO_PI = 2 * np.pi


@cached_njit(inline="always")
def sample_width(num_ranks: int) -> int:
    return NUM_SCALARS + _NUM_RANK_ROWS * num_ranks


def by_rank(samples: FloatArray) -> FloatArray:
    """[..., 4, ranks]: the part of the samples that follows their scalars."""
    return samples[..., NUM_SCALARS:].reshape(*samples.shape[:-1], _NUM_RANK_ROWS, -1)


@cached_njit(nogil=True)
def write_expert_times(
    sample: FloatArray,
    record: BatchRecords,
    load: Int64Array,
    physical_to_logical: Int32Array,
    layers: Int64Array,
    ticks: Int32Array,
    num_steps: int,
    read_cost: float,
    overhead_seconds: float,
    speeds: FloatArray,
) -> float:
    """Returns the work's error relative to the times, as a root mean square.

    record: a `Record`.
    ticks: [ranks, timed layers], for `layers`.
    overhead_seconds: the time of each expert with any load that does not follow its work.
    """
    num_ranks = len(speeds)
    rank_rows = sample[NUM_SCALARS:].reshape(_NUM_RANK_ROWS, num_ranks)
    squared_error = 0.0
    num_compared = 0
    for index, layer in enumerate(layers):
        pairs = record.pairs[layer].astype(np.float64)
        if record.is_observed[layer]:
            pairs = split_evenly(physical_to_logical[layer], load[layer])
        seconds = ticks[:, index] * TICK_SECONDS
        # A time of over nine minutes, as in a stall, wraps round and may come out negative.
        if seconds.min() < 0 or not seconds.any() or not pairs.any():
            continue
        expert_load = _load_of_each_rows_expert(record.expert[layer], load[layer])
        full_speed_seconds = seconds * speeds
        for rank in range(num_ranks):
            overhead = overhead_seconds * np.count_nonzero(pairs[rank])
            full_speed_seconds[rank] -= min(overhead, _MAX_OVERHEAD_SHARE * full_speed_seconds[rank])
        time_deviations = full_speed_seconds - full_speed_seconds.mean()
        for column, factor in enumerate(READ_FACTORS):
            work = _rank_work(pairs, expert_load, num_steps, read_cost * factor)
            work_deviations = work - work.mean()
            sample[SQUARED_WORK_DEVIATIONS + column] += (work_deviations * work_deviations).sum()
            sample[DEVIATION_PRODUCTS + column] += (work_deviations * time_deviations).sum()

        work = _rank_work(pairs, expert_load, num_steps, read_cost)
        sample[SLOWEST_SECONDS] += seconds.max()
        sample[TOTAL_SECONDS] += full_speed_seconds.sum()
        sample[TOTAL_WORK] += work.sum()
        sample[SQUARED_WORK] += (work * work).sum()
        sample[SQUARED_TIME_DEVIATIONS] += (time_deviations * time_deviations).sum()
        for rank in range(num_ranks):
            rank_rows[EXPERT_SECONDS, rank] += seconds[rank]
            rank_rows[EXPERT_WORK, rank] += work[rank]
            error = full_speed_seconds[rank] / full_speed_seconds.mean() - work[rank] / work.mean()
            squared_error += error * error
        num_compared += num_ranks

    if rank_rows[EXPERT_SECONDS].all() and rank_rows[EXPERT_WORK].all():
        seconds_per_work = rank_rows[EXPERT_SECONDS] / rank_rows[EXPERT_WORK]
        usual_seconds_per_work = median_of_timed(seconds_per_work)
        usual_seconds = median_of_timed(rank_rows[EXPERT_SECONDS])
        for rank in range(num_ranks):
            rank_rows[SLOWNESS, rank] = seconds_per_work[rank] / usual_seconds_per_work
            rank_rows[LATENESS, rank] = min(rank_rows[SLOWNESS, rank], rank_rows[EXPERT_SECONDS, rank] / usual_seconds)
    return float(np.sqrt(squared_error / max(num_compared, 1)))


@cached_njit(nogil=True)
def write_layout_saving(
    sample: FloatArray, saved_work: float, relative_error: float, marginal_share: float, pair_seconds: float
) -> None:
    """Call this after `write_expert_times`. Only `marginal_share` of the experts' time follows their work."""
    if abs(saved_work) < _ROUNDING_ERROR:
        return
    if sample[TOTAL_WORK]:
        sample[LAYOUT_SAVED_SECONDS] = saved_work * marginal_share * sample[TOTAL_SECONDS] / sample[TOTAL_WORK]
        sample[LAYOUT_ERROR_SECONDS] = abs(sample[LAYOUT_SAVED_SECONDS]) * _Z_95 * relative_error
    else:
        # A kernel that includes the all-to-all cannot be timed by rank, so only the start's figure is known.
        sample[LAYOUT_SAVED_SECONDS] = saved_work * pair_seconds
        sample[LAYOUT_ERROR_SECONDS] = abs(sample[LAYOUT_SAVED_SECONDS])


@cached_njit(nogil=True)
def work_saved_in_small_batches(
    pairs: Int32Array,
    logical: Int32Array,
    load: Int64Array,
    unbalanced_rank: Int64Array,
    num_steps: int,
    read_cost: float,
    speeds: FloatArray,
) -> float:
    """What the layout took off the slowest ranks. Only the sum of the batches is known, so each is taken as random."""
    saved_work = 0.0
    for layer in range(len(pairs)):
        expert_load = _load_of_each_rows_expert(logical[layer], load[layer])
        unbalanced = np.zeros((2, len(speeds)))
        for expert, rank in enumerate(unbalanced_rank[layer]):
            _add_expert(
                unbalanced, rank, expected_time(load[layer, expert] / num_steps, read_cost), read_cost, speeds[rank]
            )
        served = np.zeros((2, len(speeds)))
        for rank, row in np.ndindex(pairs[layer].shape):
            time = _copy_time(pairs[layer, rank, row] / num_steps, expert_load[rank, row] / num_steps, read_cost)
            if _takes_turns(pairs[layer, rank, row] / num_steps, expert_load[rank, row] / num_steps, read_cost):
                # Its turns make up for the others' chance, so they add no variance. What they take off is not known.
                served[0, rank] += time / speeds[rank]
            else:
                _add_expert(served, rank, time, read_cost, speeds[rank])
        saved_work += num_steps * (_expected_maximum(unbalanced) - _expected_maximum(served))
    return saved_work


@cached_njit(nogil=True)
def _add_expert(moments: FloatArray, rank: int, time: float, read_cost: float, speed: float) -> None:
    """`moments` is the mean and the variance of each rank's time in one step."""
    moments[0, rank] += time / speed
    # A cold expert either reads its weights or does not. A hot one's load follows Poisson's law.
    moments[1, rank] += (time * (read_cost - time) if time < read_cost else time) / (speed * speed)


@cached_njit(nogil=True)
def _expected_maximum(moments: FloatArray) -> float:
    """The ranks join one at a time, by a formula that is exact for two normal times of equal or of distant means."""
    slowest = moments[0, 0]
    variance = moments[1].mean()
    for mean in moments[0, 1:]:
        half_gap = (slowest - mean) / 2
        slowest = mean + half_gap + np.sqrt(half_gap * half_gap + 2 * variance / _TWO_PI)
    return float(slowest)


@cached_njit(nogil=True)
def _rank_work(pairs: FloatArray, expert_load: FloatArray, num_steps: int, read_cost: float) -> FloatArray:
    """[ranks], from each physical expert's load [ranks, rows] over `num_steps` steps."""
    work = np.zeros(len(pairs))
    for rank, row in np.ndindex(pairs.shape):
        if num_steps > 1:
            work[rank] += num_steps * _copy_time(
                pairs[rank, row] / num_steps, expert_load[rank, row] / num_steps, read_cost
            )
        elif pairs[rank, row]:
            work[rank] += max(float(pairs[rank, row]), read_cost)
    return work


@cached_njit(nogil=True)
def _load_of_each_rows_expert(logical: Int32Array, load: Int64Array) -> FloatArray:
    """[ranks, rows]: the load of each physical expert's logical expert."""
    expert_load = np.zeros(logical.shape)
    for rank, row in np.ndindex(logical.shape):
        expert_load[rank, row] = load[logical[rank, row]]
    return expert_load


@cached_njit(nogil=True)
def _copy_time(copy_load: float, expert_load: float, read_cost: float) -> float:
    """A physical expert's mean time, from its own mean load and that of its logical expert."""
    if _takes_turns(copy_load, expert_load, read_cost):
        return float(expected_time(expert_load, read_cost)) * copy_load / expert_load
    return float(expected_time(copy_load, read_cost))


@cached_njit(inline="always")
def _takes_turns(copy_load: float, expert_load: float, read_cost: float) -> bool:
    """A forecast splits no load so far under a read. If several copies had some of it, each batch chose one."""
    return 0 < copy_load < expert_load < read_cost / 2


@cached_njit(nogil=True)
def median_of_timed(values: FloatArray) -> float:
    """The lower median of those above 0, or 0 if there is none. numba's own sort would take seconds to compile."""
    num_timed = np.count_nonzero(values)
    median = 0.0
    for value in values:
        if value > median and 2 * (values >= value).sum() > num_timed:
            median = value
    return median
