"""The report that the workers send to the API server. It holds counts only, never a prompt or a token id."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.common.arrays import BoolArray, FloatArray, Int32Array, Int64Array, sum_into
from ultraep_vllm.common.settings import Mode, ResolvedSettings
from ultraep_vllm.common.timings import Timings


@dataclass(frozen=True)
class KernelTiming:
    """The slowest rank's time for one evenly loaded layer, its routing included."""

    tokens: int
    vllm_seconds: float
    balancer_seconds: float


@dataclass(frozen=True)
class KernelChoice:
    """The expert kernels of some layers, by the names of vLLM's classes."""

    vllm: str  # Stock vLLM's choice.
    without_replicas: str  # For the batches that use no replica.
    with_replicas: str | None  # It is None if only the layout balances.
    reason: str = ""
    timings: tuple[KernelTiming, ...] = ()


@dataclass(frozen=True)
class ServerInfo:
    """What a server runs with. Only `mode` and `settings` ever change. In mode `none` there are no layers."""

    model: str
    mode: Mode
    device: str
    settings: ResolvedSettings
    num_experts: int = 0
    layers: Sequence[int] = ()  # Each MoE layer's number in the model, in the order of every `layers` axis below.
    expert_bytes: int = 0
    overridden: Sequence[str] = ()  # The settings that the user gave. The others were measured or chosen.
    given: str = "{}"  # The values of `overridden`, as JSON.
    mover: Literal["none", "vllm", "ultraep"] = "none"  # Whose policy rearranges the experts, if any does.
    timeout: int = 0  # In seconds.
    memory_bytes: int = 0  # The memory that the balancer adds on each rank.
    expert_kernels: Sequence[KernelChoice] = ()  # Layers of different quantizations may have different ones.
    first_layout: Literal["linear", "placement", "history"] = "linear"  # Where the layout at start came from.
    waterfill: bool = False


@dataclass(frozen=True)
class BatchRecords:
    """What happened to some consecutive large batches. Every array starts with the axes [batches, layers].

    Load is counted in token-expert pairs. A layer that saw fewer than `min_tokens` tokens has no load here.
    """

    expert: Int32Array  # [..., ranks, static + slots]: the logical expert in each row, or -1.
    pairs: Int32Array  # [..., ranks, static + slots]: each row's load.
    prefetched: Int32Array  # [..., ranks, slots]: the logical experts that were copied ahead of the router, or -1.
    before: Int64Array  # [..., ranks]: each rank's load with no balancing.
    by_layout: Int64Array  # [..., ranks]: the same with the layout alone, and an even split over redundant experts.
    rounds: FloatArray  # The on-demand copies that the layer waited for, in series on the busiest link.
    is_planned: BoolArray  # The layer got a plan. Otherwise it used the lookup table.
    is_observed: BoolArray  # The layer ran by its layout alone, and the arrays show what its plan would have done.
    times: FloatArray  # [..., 3]: the experts' modelled time with no balancing, with the layout alone, and as run.

    @classmethod
    def none(cls, num_layers: int, num_ranks: int, num_rows: int, num_slots: int) -> Self:
        """No batches, in arrays of the right shapes."""
        by_rank = (0, num_layers, num_ranks)
        return cls(
            expert=np.zeros((*by_rank, num_rows), np.int32),
            pairs=np.zeros((*by_rank, num_rows), np.int32),
            prefetched=np.zeros((*by_rank, num_slots), np.int32),
            before=np.zeros(by_rank, np.int64),
            by_layout=np.zeros(by_rank, np.int64),
            rounds=np.zeros((0, num_layers)),
            is_planned=np.zeros((0, num_layers), bool),
            is_observed=np.zeros((0, num_layers), bool),
            times=np.zeros((0, num_layers, 3)),
        )

    @property
    def packed_dtype(self) -> np.dtype[np.void]:
        """A structured type that holds all of one batch, with every field aligned."""
        return np.dtype([(name, array.dtype, array.shape[1:]) for name, array in vars(self).items()], align=True)

    def pack(self) -> NDArray[np.uint8]:
        """[batches, bytes]."""
        packed = np.zeros(len(self), self.packed_dtype)
        for name, array in vars(self).items():
            packed[name] = array
        return packed.view(np.uint8).reshape(len(self), packed.itemsize)

    def unpack(self, packed: NDArray[np.uint8]) -> Self:
        """Other batches of the same shapes as these, from their bytes."""
        batches = packed.view(self.packed_dtype) if packed.size else np.empty(0, self.packed_dtype)
        return type(self)(*(batches[name].copy() for name in vars(self)))

    def __len__(self) -> int:
        return len(self.rounds)

    def __getitem__(self, batches: slice) -> Self:
        """Returns a copy, because a view would keep all the other batches in memory."""
        return type(self)(*(array[batches].copy() for array in vars(self).values()))

    def in_slots(self, array: Int32Array) -> Int32Array:
        """The part of `expert` or `pairs` that belongs to the replica slots."""
        num_static = array.shape[-1] - self.prefetched.shape[-1]
        return array[..., num_static:]

    @property
    def is_on_demand(self) -> BoolArray:
        """[..., ranks, slots]: the replicas that were copied on demand, after the router."""
        replicas = self.in_slots(self.expert)
        return np.asarray((replicas >= 0) & (replicas != self.prefetched))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    def load(self, num_experts: int) -> Int64Array:
        """[batches, layers, experts]: each logical expert's load."""
        return _load_by_expert(num_experts, self.expert, self.pairs)


@dataclass(frozen=True)
class Totals:
    """Exact sums over large batches. Every array starts with the axis [layers].

    Many sums come in four stages: `before` is with no balancing, `layout` is with the layout alone, and `planned` is
    by a plan or by the lookup table. `after` is what ran: `layout` in an observed batch, and `planned` in any other.
    Divide a sum of imbalances by `batches` to get their mean.
    """

    batches: Int64Array  # The batches in which the layer had load.
    by_table: Int64Array  # Those of them that used the lookup table.
    imbalance_before: FloatArray  # The busiest rank's load over the mean.
    imbalance_layout: FloatArray
    imbalance_planned: FloatArray
    imbalance_after: FloatArray
    between_before: FloatArray  # The busiest domain's load over the mean.
    between_layout: FloatArray
    between_planned: FloatArray
    between_after: FloatArray
    times: FloatArray  # [layers, 3], as in `BatchRecords`.
    time_after: FloatArray
    left_alone: Int64Array  # The batches whose plan moved no load, because no copy would have paid.
    copies: Int64Array  # The replicas that were copied on demand, which the layer may wait for.
    prefetches: Int64Array  # The replicas that were copied ahead, during attention.
    copies_after: Int64Array
    prefetches_after: Int64Array
    rounds: FloatArray  # Each round takes `Costs.copy`.
    expert_load: Int64Array  # [layers, experts]
    shed: Int64Array  # [layers, experts]: the part of `expert_load` that went to replicas.
    rank_before: Int64Array  # [layers, ranks]
    rank_layout: Int64Array  # [layers, ranks]
    rank_planned: Int64Array  # [layers, ranks]
    rank_after: Int64Array  # [layers, ranks]
    borrowed: Int64Array  # [layers, ranks]: the part of `rank_planned` that was in replica slots.

    @classmethod
    def of(cls, batches: BatchRecords, num_experts: int, num_domains: int) -> Self:
        replica_load = batches.in_slots(batches.pairs)
        rank_planned = batches.pairs.sum(3)
        is_observed = batches.is_observed
        rank_after = np.where(is_observed[..., None], batches.by_layout, rank_planned)
        borrowed = replica_load.sum(3)
        copies = batches.is_on_demand.sum((2, 3))
        prefetches = (batches.prefetched >= 0).sum((2, 3))
        num_ranks = rank_planned.shape[2]
        has_load = rank_planned.any(2)
        total_load = np.maximum(rank_planned.sum(2), 1)

        def between_ranks(rank_load: Int64Array) -> Any:
            return rank_load.max(2) * num_ranks / total_load

        def between_domains(rank_load: Int64Array) -> Any:
            domain_load = rank_load.reshape(*total_load.shape, num_domains, num_ranks // num_domains).sum(3)
            return domain_load.max(2) * num_domains / total_load

        by_batch = cls(
            batches=has_load,
            by_table=has_load & ~batches.is_planned,
            imbalance_before=between_ranks(batches.before),
            imbalance_layout=between_ranks(batches.by_layout),
            imbalance_planned=between_ranks(rank_planned),
            imbalance_after=between_ranks(rank_after),
            between_before=between_domains(batches.before),
            between_layout=between_domains(batches.by_layout),
            between_planned=between_domains(rank_planned),
            between_after=between_domains(rank_after),
            times=batches.times,
            time_after=np.where(is_observed, batches.times[..., 1], batches.times[..., 2]),
            left_alone=has_load & batches.is_planned & ~borrowed.any(2),
            copies=copies,
            prefetches=prefetches,
            copies_after=copies * ~is_observed,
            prefetches_after=prefetches * ~is_observed,
            rounds=batches.rounds,
            expert_load=batches.load(num_experts),
            shed=_load_by_expert(num_experts, batches.in_slots(batches.expert), replica_load),
            rank_before=batches.before,
            rank_layout=batches.by_layout,
            rank_planned=rank_planned,
            rank_after=rank_after,
            borrowed=borrowed,
        )
        return _map_fields(lambda array: array.sum(0), by_batch)

    def __add__(self, other: Self) -> Self:
        return _map_fields(np.add, self, other)

    def __sub__(self, other: Self) -> Self:
        return _map_fields(np.subtract, self, other)


@dataclass(frozen=True)
class Rearrangement:
    """A change of the layout. vLLM's asynchronous EPLB moves one layer a step, so the latest may still grow."""

    number: int  # Counted from 1, within a pipeline stage.
    time: float  # The Unix time of its first change.
    batch: int  # The number of the first batch after that change.
    layers: int  # How many layers changed.
    moved: int  # How many static experts came to a rank that did not hold them before.
    imbalance_before: float  # Of the history's load under the old layout, as a mean over the changed layers.
    imbalance_after: float  # The same under the new layout.


@dataclass(frozen=True)
class RebalanceStatus:
    """Where the server is between one rearrangement and the next."""

    # In turn it waits for a check, searches for a better layout, and moves the experts if it has found one.
    stage: Literal["off", "waiting", "checking", "moving"] = "off"
    steps_until_check: int = 0  # While it is waiting.
    num_checks: int = 0  # Those that have ended, whether or not they moved anything.


@dataclass(frozen=True)
class SmallBatchTotals:
    """Sums over the batches under `min_tokens`, such as decode steps. They are updated every few dozen steps."""

    rank_before: Int64Array  # [layers, ranks]: the load with no balancing.
    rank_served: Int64Array  # [layers, ranks]: the load as it ran.


@dataclass(frozen=True)
class Report:
    """The balancer's state at one time. Sums and counts run from the server's start."""

    info: ServerInfo
    home: Int64Array  # [layers, experts]: each expert's home rank now.
    totals: Totals
    skipped_small: int  # The number of batches under `min_tokens`.
    first: int  # The number of the first of `batches`. A server's first batch is 0.
    batches: BatchRecords  # The latest large batches. The workers keep few, so a slow reader can miss some.
    layout: Int32Array  # [layers, ranks, static]: the current `physical_to_logical`.
    small: SmallBatchTotals
    first_home: Int64Array  # [layers, experts]: each expert's rank with no balancing.
    rearrangements: Sequence[Rearrangement] = ()  # The latest ones, oldest first.
    rearranged: int = 0  # The number of rearrangements. Each pipeline stage counts its own.
    moved: int = 0  # The sum of their `moved`.
    rebalance: RebalanceStatus = RebalanceStatus()
    timings: Mapping[str, Timings] = field(default_factory=dict)  # Of the steps in "total", "recent" and "latest".
    is_per_batch_stopped: bool = False  # Per-batch balancing was measured to lose time, so it rests for a while.

    @classmethod
    def without_layers(cls, info: ServerInfo) -> Self:
        """The report of a server that runs without the balancer."""
        num_ranks = info.settings.num_ranks
        no_batches = BatchRecords.none(0, num_ranks, 0, 0)
        no_homes = np.zeros((0, 0), np.int64)
        no_load = np.zeros((0, num_ranks), np.int64)
        return cls(
            info=info,
            home=no_homes,
            totals=Totals.of(no_batches, num_experts=0, num_domains=1),
            skipped_small=0,
            first=0,
            batches=no_batches,
            layout=np.zeros((0, num_ranks, 0), np.int32),
            small=SmallBatchTotals(no_load, no_load),
            first_home=no_homes,
        )

    @classmethod
    def of_stages(cls, stages: Sequence[Self]) -> Self:
        """Merge the reports of a pipeline's stages. A batch is included once every stage has recorded it."""
        if len(stages) == 1:
            return stages[0]
        first = max(stage.first for stage in stages)
        end = min(stage.first + len(stage.batches) for stage in stages)
        num_common = max(end - first, 0)
        common_batches = [stage.batches[first - stage.first :][:num_common] for stage in stages]
        rearrangements = [rearrangement for stage in stages for rearrangement in stage.rearrangements]
        layers = [layer for stage in stages for layer in stage.info.layers]
        # The stage with the slowest rank gives the settings, so that a slow rank in any stage is shown.
        settings = min((stage.info.settings for stage in stages), key=lambda settings: settings.speeds.min())
        return cls(
            info=replace(stages[0].info, layers=layers, settings=settings),
            home=np.concatenate([stage.home for stage in stages]),
            totals=concatenate([stage.totals for stage in stages]),
            skipped_small=stages[0].skipped_small,
            first=first,
            batches=concatenate(common_batches, axis=1),
            layout=np.concatenate([stage.layout for stage in stages]),
            small=concatenate([stage.small for stage in stages]),
            first_home=np.concatenate([stage.first_home for stage in stages]),
            rearrangements=sorted(rearrangements, key=lambda rearrangement: rearrangement.time),
            rearranged=sum(stage.rearranged for stage in stages),
            moved=sum(stage.moved for stage in stages),
            rebalance=max((stage.rebalance for stage in stages), key=lambda status: status.stage == "moving"),
            timings={
                window: Timings.of_stages([stage.timings[window] for stage in stages]) for window in stages[0].timings
            },
            is_per_batch_stopped=any(stage.is_per_batch_stopped for stage in stages),
        )


_Arrays = TypeVar("_Arrays", bound=BatchRecords | Totals | SmallBatchTotals)


def concatenate(parts: Sequence[_Arrays], axis: int = 0) -> _Arrays:
    """`np.concatenate`, for each field."""
    return _map_fields(lambda *arrays: np.concatenate(arrays, axis), *parts)


def _map_fields(function: Callable[..., Any], *parts: _Arrays) -> _Arrays:
    """A new object, each of whose fields is `function` of that field in all `parts`."""
    first = parts[0]
    return replace(first, **{name: function(*(getattr(part, name) for part in parts)) for name in vars(first)})


def _load_by_expert(num_experts: int, expert: Int32Array, pairs: Int32Array) -> Int64Array:
    num_batches, num_layers, num_ranks, num_rows = expert.shape
    flat_shape = (num_batches, num_layers, num_ranks * num_rows)
    return sum_into(num_experts, expert.reshape(flat_shape), pairs.reshape(flat_shape))
