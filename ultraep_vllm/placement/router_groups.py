"""Choose layouts for an expert kernel that routes by itself, and by groups of experts.

Such a kernel takes each run of `group_size` static ids for one of the router's groups. So two moves are allowed: two
experts of one group change places, or two whole groups do. There are no redundant experts.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from ultraep_vllm.common.arrays import FloatArray, Int32Array
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.handicaps import handicap_shares
from ultraep_vllm.core.history import LoadSummary

# A rearrangement must take this share off a layer's time. It moves whole groups, so it must gain more than others.
_MIN_GAIN = 0.03
_MIN_MOVED_SHARE = 1e-3  # A move must shift about this share of the mean rank's time.


@dataclass(frozen=True)
class GroupKeepingPolicy:
    """Takes the place of `RebalancePolicy` where the settings have a `router_group_size`."""

    settings: ResolvedSettings

    def rearranged(self, summary: LoadSummary, current: Int32Array) -> Int32Array:
        """current: [layers, ranks, static], which must keep the groups. The result is of the same form."""
        layout = current.copy()
        # An expert reads its weights in the batches in which it has any load.
        expert_times = np.maximum(summary.load, -self.settings.costs.read * np.expm1(-summary.load))
        for layer, expert_time in enumerate(expert_times):
            before = current[layer].ravel()
            after = before
            while (better := self._after_best_move(after, expert_time)) is not None:
                after = better
            if (
                self._rank_times(after, expert_time).max()
                < (1 - _MIN_GAIN) * self._rank_times(before, expert_time).max()
            ):
                layout[layer] = after.reshape(current.shape[1:])
        return layout

    def _rank_times(self, static_to_logical: Int32Array, expert_time: FloatArray) -> FloatArray:
        num_ranks = self.settings.num_ranks
        handicaps = handicap_shares(self.settings.speeds, num_ranks) * expert_time.sum()
        return np.asarray(expert_time[static_to_logical].reshape(num_ranks, -1).sum(1) + handicaps)

    def _after_best_move(self, static_to_logical: Int32Array, expert_time: FloatArray) -> Int32Array | None:
        """The move that most lowers the sum of the ranks' squared times, if any does."""
        groups = static_to_logical.reshape(-1, self.settings.router_group_size or len(static_to_logical))
        rank_times = self._rank_times(static_to_logical, expert_time)
        candidates = [_with_best_swap_in_a_group(groups, expert_time, rank_times)]
        for first, second in itertools.combinations(range(len(groups)), 2):
            swapped = groups.copy()
            swapped[[first, second]] = groups[[second, first]]
            candidates.append(swapped.ravel())
        squared_times = [np.square(self._rank_times(candidate, expert_time)).sum() for candidate in candidates]
        gain = np.square(rank_times).sum() - min(squared_times)
        return candidates[np.argmin(squared_times)] if gain > (_MIN_MOVED_SHARE * rank_times.mean()) ** 2 else None


def _with_best_swap_in_a_group(groups: Int32Array, expert_time: FloatArray, rank_times: FloatArray) -> Int32Array:
    """`groups` is [groups, group size], and the result is flat."""
    own_time = expert_time[groups]
    own_rank_time = rank_times.repeat(groups.size // len(rank_times)).reshape(groups.shape)
    moved = own_time[:, :, None] - own_time[:, None, :]
    gap = own_rank_time[:, :, None] - own_rank_time[:, None, :]
    group, first, second = np.unravel_index((moved * (gap - moved)).argmax(), moved.shape)
    swapped = groups.copy()
    swapped[group, [first, second]] = groups[group, [second, first]]
    return swapped.ravel()
