"""Find the ranks that are persistently slower than the others. Noise must not count."""

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.balancer.time_samples import median_of_timed
from ultraep_vllm.common.arrays import FloatArray

# A rank is slow if, of its last so many samples, so many were late by this factor. A small factor takes longer.
_EVIDENCE = ((12, 11, 1.25), (64, 60, 1.08))
_NUM_FOLLOWED_SAMPLES = 12  # A slow rank's speed follows the median of so many samples.
_MIN_CHANGE = 1.05  # A smaller factor changes no speed, and a rank within it of the others has recovered.
_MIN_SPEED = 1 / 8  # A slow rank keeps some load, or its recovery would not show.


@cached_njit(nogil=True)
def updated_speeds(speeds: FloatArray, slowness: FloatArray, lateness: FloatArray) -> FloatArray:
    """[ranks]. The other two are [samples, ranks], oldest first, from `time_samples`. An untimed sample is 0."""
    new_speeds = speeds.copy()
    for rank, speed in enumerate(speeds):
        is_slow = speed < 1
        for num_samples, min_late, factor in _EVIDENCE:
            is_slow |= (lateness[-num_samples:, rank] > factor).sum() >= min_late
        if not is_slow:
            continue
        usual_slowness = median_of_timed(slowness[-_NUM_FOLLOWED_SAMPLES:, rank])
        if 0 < usual_slowness < _MIN_CHANGE:
            new_speeds[rank] = 1
        elif usual_slowness and not 1 / _MIN_CHANGE < usual_slowness * speed < _MIN_CHANGE:
            new_speeds[rank] = max(1 / usual_slowness, _MIN_SPEED)
    return new_speeds
