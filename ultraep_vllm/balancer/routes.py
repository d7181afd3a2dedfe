"""The routes by which a layer remaps a batch, and the buckets of batch sizes that each have their own."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.addresses import address_of

# A cost is affordable, with no knowledge of the traffic, if it is at most this share of the mean rank's load.
_AFFORDABLE_SHARE = 0.04

# These stand for a layer's route in compiled code.
NOT_LARGE = 0
BY_TABLE = 1
BY_PLAN = 2
SWITCHED = 3


class Activity(IntEnum):
    """What the balancer does with a step's large batches."""

    BALANCE = 0
    REST = 1  # They run by the layout alone.
    OBSERVE = 2  # The same, and they get plans that are only reported.


class Route(NamedTuple):
    """How one batch is remapped in one layer."""

    bucket: int  # The batch-size bucket. Each spans a factor of two in token-expert pairs.
    is_large: bool  # The batch has `min_tokens` or more, so it may use the replica slots.
    is_planned: bool  # The layer launches a plan's kernels and collectives. Otherwise it uses the lookup table.
    # It launches the lookup as well, and a flag in device memory says which of the two takes effect.
    is_switched: bool = False
    # It uses no replica, though it is large. Any plan is only reported.
    is_by_layout: bool = False


@dataclass(frozen=True)
class BatchRoutes:
    """The routes of one batch. Its layers are nearly always in one bucket, but some models cut a batch short."""

    by_layer: dict[int, Route]
    small_buckets: set[int]
    large_buckets: set[int]
    codes: NDArray[np.int8]  # [layers]

    @classmethod
    def of(cls, by_layer: dict[int, Route], num_layers: int) -> Self:
        route_to_code = {route: _code_of(route) for route in set(by_layer.values())}
        codes = bytearray(num_layers)
        for layer, route in by_layer.items():
            codes[layer] = route_to_code[route]
        return cls(
            by_layer,
            small_buckets={route.bucket for route in route_to_code if not route.is_large},
            large_buckets={route.bucket for route in route_to_code if route.is_large},
            codes=np.frombuffer(codes, np.int8),
        )

    @cached_property
    def large_bucket(self) -> int:
        """The bucket that a large batch counts for."""
        return max(self.large_buckets)

    @cached_property
    def codes_address(self) -> int:
        return address_of(self.codes)


def size_class(num_pairs: int) -> int:
    """Full batches are usually a power of two in size, so the classes have those in their middles."""
    return (num_pairs * 3 // 2).bit_length()


def small_batch_pairs(bucket: int) -> int:
    """The pairs of a typical batch in a bucket of small batches, whose number is its size class."""
    return (1 << bucket) // 2


def mean_load_in(bucket: int, num_ranks: int) -> float:
    """A rank's mean load in a typical batch of a bucket of large batches, whose number is its size class plus one."""
    return float(2 ** (bucket - 2) / num_ranks)


def plans_without_history(bucket: int, settings: ResolvedSettings) -> bool:
    if settings.route != "auto":
        return settings.route == "plan"
    mean_load = mean_load_in(bucket, settings.num_ranks)
    return bool(settings.costs.plan_delay(0, mean_load) <= _AFFORDABLE_SHARE * mean_load)


def captured_route(bucket: int, settings: ResolvedSettings) -> Route:
    """The route of a bucket of large batches once a CUDA graph holds it. It depends on no batch of the warm-up.

    A graph cannot leave out a collective, so a switched layer pays `plan_fixed` even while it uses the table.
    """
    if settings.route != "auto":
        is_planned = settings.route == "plan"
        return Route(bucket, is_large=True, is_planned=is_planned, is_switched=is_planned and settings.has_control)
    can_switch = mean_load_in(bucket, settings.num_ranks) >= min_switched_load(settings.costs)
    return Route(bucket, is_large=True, is_planned=can_switch, is_switched=can_switch)


def min_switched_load(costs: Costs) -> float:
    """The mean load from which a captured bucket can afford a plan's collectives in every batch."""
    return costs.plan_fixed / _AFFORDABLE_SHARE


def _code_of(route: Route) -> int:
    if not route.is_large:
        return NOT_LARGE
    if route.is_switched:
        return SWITCHED
    return BY_PLAN if route.is_planned else BY_TABLE
