"""The JSON that the routes and the event stream carry. `after` is what happened; `planned` is what the plans ask for.

The two are equal in mode `ultraep`. In mode `observe` nothing moves, so `after` equals `before`.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ultraep_vllm.report import Mode

Window = Annotated[
    Literal["total", "recent", "latest"],
    Field(description="Every prefill batch since the start, the recent ones that the server holds, or the last one."),
]


class Reply(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Figures(Reply):
    batches: int
    """Prefill batches: those of at least `min_tokens` tokens."""
    load: int
    """Token-expert pairs."""
    imbalance_before: float
    """The busiest rank's load over the mean, taken in each layer of each batch and then averaged. 1.0 is perfect."""
    imbalance_after: float
    imbalance_planned: float
    imbalance_between_domains: float
    """The busiest domain's load over the mean. Replicas stay in their domain, so only other homes can lower it."""
    imbalance_within_before: float
    """`imbalance_before` over `imbalance_between_domains`: the part that replicas can remove."""
    imbalance_within_after: float
    imbalance_within_planned: float
    copies: int
    """Replicas streamed: `prefetched_copies` plus `exposed_copies`."""
    prefetched_copies: int
    """Streamed ahead, during attention."""
    exposed_copies: int
    """Streamed after the router, so that the layer may have waited."""
    planned_copies: int
    streamed_bytes: int
    planned_bytes: int
    left_alone: int
    """Plans, one for each layer of each batch, that moved no load because no copy paid."""
    modelled_expert_seconds: float
    """The busiest rank's expert time with no balancing."""
    modelled_saved_seconds: float
    """The part of that time which balancing saved, net of exposed copies."""
    modelled_planned_saved_seconds: float


class LayerStats(Figures):
    layer: int
    """The layer's number in the model."""
    busiest_rank: int | None
    """Before balancing. Null until the layer has seen a batch."""
    hottest_expert: int | None
    """The most loaded expert that is at home on `busiest_rank`."""


class Settings(Reply):
    model: str
    mode: Mode
    device: str
    ranks: int
    domains: int
    """Groups of consecutive ranks that can read each other's memory."""
    slots: int
    experts: int
    top_k: int
    expert_bytes: int
    copy_cost: int
    """The time of one copy, in units of load."""
    load_seconds: float
    """The time of one unit of load, measured at start."""
    min_tokens: int
    prefetch: bool
    overridden: list[str]
    """The settings that the user gave. The others were measured or chosen."""


class Stats(Figures, Settings):
    window: Window
    skipped_small: int
    """Batches under `min_tokens`, since the start whatever the window."""
    layers: list[LayerStats]


class Status(Reply):
    error: str | None
    """Why the last attempt to read the engine's counters failed, or null."""
    age_seconds: float | None
    """Time since the engine last answered, or null if it never has."""


class StatsReply(Status, Stats):
    pass


class RankLoads(Reply):
    """Each table is `[layers][ranks]`, summed over the window."""

    window: Window
    layers: list[int]
    before: list[list[int]]
    after: list[list[int]]
    planned: list[list[int]]


class RankShare(Reply):
    rank: int
    load: int


class HotExpert(Reply):
    expert: int
    home: int
    load: int
    shed: int
    replicas: list[RankShare]
    """Where its replicas took load, most first. Covers the recent batches when the window is `total`."""


class LayerLoads(Reply):
    """In mode `observe`, the split between homes and replicas is what balancing would have done."""

    window: Window
    layer: int
    batches: int
    rank_before: list[int]
    """Each rank's load with no balancing."""
    rank_home: list[int]
    """The load that each rank's home experts kept."""
    rank_borrowed: list[int]
    """The load that each rank took in its slots."""
    expert_home: list[int]
    expert_load: list[int]
    expert_shed: list[int]
    """The part of each expert's load that went to replicas."""
    hot_experts: list[HotExpert]


class Replica(Reply):
    expert: int
    home: int
    rank: int
    slot: int
    quota: int
    prefetched: bool


class Plan(Reply):
    layer: int
    batch: int
    """The server's first prefill batch is 0."""
    applied: bool
    """False in mode `observe`."""
    expert_load: list[int]
    rank_before: list[int]
    rank_planned: list[int]
    replicas: list[Replica]


class Point(Reply):
    """Means over the batches that arrived in one reading of the counters."""

    time: float
    """Unix time of the reading."""
    batches: int
    imbalance_before: float
    imbalance_after: float
    imbalance_planned: float
    imbalance_between_domains: float


class PlacementAdvice(Reply):
    batches: int
    """The recent batches that it rests on."""
    modelled_imbalance_present: float
    """After per-batch balancing, with today's homes."""
    modelled_imbalance_proposed: float
    pays: bool
    """Whether the proposed homes take 2% or more off the experts' modelled time."""
    placement: dict[str, Any]
    """The content of the file for the `placement` setting."""


class History(Reply):
    points: list[Point]
    """Oldest first."""
