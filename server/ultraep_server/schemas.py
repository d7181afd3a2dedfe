"""The JSON that the routes and the event stream carry.

A load is a number of token-expert pairs. Many fields come in up to four stages:

    before   with no balancing
    layout   with the static experts alone, where the latest rearrangement or the placement file put them
    planned  with per-batch replicas too
    after    what really ran: `planned` for a batch in mode `ultraep`, and `layout` for one in mode `observe`

The names of the classes and fields are public, and their docstrings become the descriptions in the OpenAPI schema.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ultraep_vllm.common.report import KernelChoice
from ultraep_vllm.common.settings import ControlMode, Mode, RouteSetting

TimeRange = Annotated[
    Literal["total", "recent", "latest"],
    Field(description="The time range: all prefill batches, the recent ones that the server keeps, or the last one."),
]

RearrangementPolicy = Annotated[
    Literal["none", "vllm", "ultraep"],
    Field(description="Whose policy rearranges the static experts between ranks while the server runs."),
]


class Reply(BaseModel):
    """The base class of all replies."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Figures(Reply):
    """The balance of the prefill batches in a time range, for one layer or for the whole model."""

    batches: int
    """Prefill batches: those of at least `min_tokens` tokens."""
    load: int
    """Token-expert pairs."""
    imbalance_before: float
    """The busiest rank's load divided by the mean, with no balancing, averaged over layers and batches. 1 is best."""
    imbalance_layout: float
    """The imbalance with the static experts alone, if each expert's load is split evenly over them."""
    imbalance_after: float
    """The imbalance as served."""
    imbalance_planned: float
    """The imbalance with per-batch replicas. In mode `observe`, this is what balancing would have given."""
    imbalance_between_domains: float
    """The busiest domain's load divided by the mean, as served. Replicas stay in their domain, and cannot lower it."""
    imbalance_between_domains_before: float
    imbalance_between_domains_planned: float
    imbalance_within_before: float
    """The imbalance divided by the imbalance between domains. This is the part that replicas can remove."""
    imbalance_within_after: float
    imbalance_within_planned: float
    copies: int
    """Experts copied into replica slots: `prefetched_copies` plus `exposed_copies`."""
    prefetched_copies: int
    """Copies made ahead of time, during attention."""
    exposed_copies: int
    """Copies made on demand, after the model's router ran. The layer may have waited for them."""
    planned_copies: int
    """The same as `copies`, but in mode `observe` it counts the copies that balancing would have made."""
    streamed_bytes: int
    """The size of `copies`."""
    planned_bytes: int
    """The size of `planned_copies`."""
    by_plan: int
    """How often a layer computed a plan for a batch."""
    by_table: int
    """How often a layer used the lookup table in place of a plan."""
    by_table_share: float
    """`by_table` divided by the sum of `by_plan` and `by_table`."""
    left_alone: int
    """Plans that gave no load to a replica, because none was worth its copy time."""
    modelled_expert_seconds: float
    """The busiest rank's expert time with no balancing. An expert with any load takes at least `read_cost`."""
    modelled_saved_seconds: float
    """The time saved as served, after planning and copy overhead. It is the sum of the next two fields."""
    modelled_layout_saved_seconds: float
    """The time that the layout of the static experts saved."""
    modelled_per_batch_saved_seconds: float
    """The further time that lookup tables, plans and replicas saved."""
    modelled_planned_saved_seconds: float
    """The same as `modelled_saved_seconds`, but in mode `observe` it includes what balancing would have saved."""


class LayerStats(Figures):
    """The figures of one MoE layer."""

    layer: int
    """The layer's number in the model."""
    busiest_rank: int | None
    """The rank with the most load under no balancing. Null until the layer has seen a batch."""
    hottest_expert: int | None
    """The most loaded of the experts that `busiest_rank` holds under no balancing."""
    busiest_rank_after: int | None = None
    """The rank with the most load as served."""
    hottest_expert_after: int | None = None
    """Of the static experts that `busiest_rank_after` holds now, the one that kept the most load."""


class SmallFigures(Reply):
    """The batches under `min_tokens`. Their loads are summed first, so a single batch is more imbalanced than this."""

    load: int
    """Token-expert pairs."""
    imbalance_before: float
    """The load of each layer's busiest rank, summed over the layers and divided by the mean, with no balancing."""
    imbalance_after: float
    """The same ratio as served."""


class Rearrangement(Reply):
    """One change of the static experts. The latest can still grow, because asynchronous EPLB moves one layer a step."""

    number: int
    """Rearrangements are numbered from 1 within each pipeline stage."""
    time: float
    """Unix time of its first change."""
    batch: int
    """The number of the first prefill batch after that change."""
    layers: int
    """The number of layers that changed."""
    moved: int
    """Experts that were copied to a rank which did not hold them, over all layers."""
    imbalance_before: float
    """The imbalance of the recorded load under the old layout, averaged over the changed layers."""
    imbalance_after: float
    """The imbalance of the same load under the new layout."""


class Move(Reply):
    """A static expert that came to a rank which did not hold it."""

    time: float
    """The `time` of its rearrangement."""
    layer: int
    expert: int
    from_rank: int
    """The rank of the expert's first static expert until then."""
    to_rank: int


class Rebalance(Reply):
    """Where the server is between one rearrangement and the next."""

    stage: Literal["off", "waiting", "checking", "moving"]
    """The server waits for a check, searches for a better layout, and moves the experts if that pays."""
    steps_until_check: int
    """While `stage` is `waiting`, the next check is due after this many steps."""
    checks: int
    """The checks that have ended, whether or not they moved anything."""


class Measured(Reply):
    """What the devices' clocks show of all steps, decoding included. A figure is null until it is known.

    For `recent` these are the last 32 samples, and for `latest` the last one. A sample is a prefill batch, or up to 32
    smaller batches. A saving is a share of the time that the steps would have taken without it. A loss is negative.
    """

    steps: int = 0
    step_seconds: float | None = None
    """The mean time of the model's forward pass."""
    rank_speed: list[float] | None = None
    """How quickly each rank gets through the same load. The fastest is 1."""
    time_imbalance: float | None = None
    """The slowest rank's expert time divided by the mean. 1 is best."""
    saved_share: float | None = None
    """The saving from the layout and from per-batch balancing together."""
    saved_share_low: float | None = None
    """The lower end of its 95% interval."""
    saved_share_high: float | None = None
    layout_saved_share: float | None = None
    """Derived: the load that the layout took off the slowest ranks, at the measured time of a unit of load."""
    per_batch_saved_share: float | None = None
    """Measured by trials, which are prefill batches that run without per-batch balancing."""
    per_batch_saved_share_low: float | None = None
    per_batch_saved_share_high: float | None = None
    balanced_time_share: float | None = None
    """The share of the steps' time that was in batches with per-batch balancing. It is 0 if a server only decodes."""
    trials: int = 0


class SlowRank(Reply):
    """A rank that has been slower than the others for a while, and so gets less load."""

    rank: int
    speed: float
    """Its speed as a share of the others'."""


class Control(Reply):
    """The mode of a running server."""

    model_config = ConfigDict(extra="forbid")

    mode: ControlMode


class Settings(Reply):
    """The settings that the balancer runs with. Costs are in units of the time of one token-expert pair."""

    model: str
    mode: Mode
    device: str
    ranks: int
    """The expert-parallel size."""
    domains: int
    """The number of groups of consecutive ranks that can read each other's memory."""
    slots: int
    """The replica slots on each rank."""
    experts: int
    """The logical experts in each layer."""
    top_k: int
    expert_bytes: int
    """The size of one expert's weights."""
    copy_cost: int
    """The time to copy one expert to another rank, in token-expert pairs."""
    load_seconds: float
    """The time of one token-expert pair. It is measured at start, and corrected while the server runs."""
    read_cost: float
    """The time to read one expert's weights, in token-expert pairs."""
    plan_cost: float
    """The time to plan one layer, in token-expert pairs."""
    plan_fixed_cost: float
    """The part of `plan_cost` that the shared expert cannot hide."""
    shared_per_load: float
    """The time of a plan and its copies that the shared expert hides, for each pair of the mean rank's load."""
    shared_min_load: float
    """Up to this load on the mean rank, the shared expert hides nothing."""
    prefetch_window: float
    """The fixed part of the time for which a prefetch overlaps other work, in token-expert pairs."""
    prefetch_window_per_load: float
    """The further overlap time for each token-expert pair of the mean rank's load."""
    min_tokens: int
    """A batch with fewer tokens uses no replicas."""
    route: RouteSetting
    """How a prefill batch is remapped. Under `auto`, each layer takes the faster of the lookup table and a plan."""
    always_plans: bool
    """Whether `route` is `plan`."""
    prefetch: bool
    """Whether the next layer's replicas are copied ahead of time."""
    relay: bool
    """Whether new replicas of one expert forward parts of its weights to each other."""
    timeout: int
    """The limit on a wait for another rank, in seconds."""
    memory_bytes: int
    """The memory that the balancer adds on each rank, including EPLB's buffer and the growth of vLLM's buffers."""
    redundant: int
    """The redundant experts of one layer, over all ranks."""
    mover: RearrangementPolicy
    first_layout: Literal["linear", "placement", "history"]
    """Where the layout at start came from: vLLM's default, a placement file, or the saved load history."""
    expert_kernels: list[KernelChoice]
    """Stock vLLM's expert kernel, those in use, why, and the times that were measured for the choice."""
    waterfill: bool
    """Whether the shared expert's work goes to the ranks with room."""
    adapt: bool
    """Whether the server runs trials, corrects its costs, and gives slow ranks less load."""
    control: bool
    """Whether `PUT /v1/ultraep/control` may switch the mode."""
    slow_ranks: list[SlowRank]
    overridden: list[str]
    """The names of the settings that the user gave. The others were measured or chosen automatically."""


class Stats(Figures, Settings):
    """The settings and the figures of the whole model."""

    window: TimeRange
    measured: Measured
    per_batch_stopped: bool
    """True while per-batch balancing rests, because it was measured to lose time. It is tried again later."""
    rebalance: Rebalance
    skipped_small: int
    """Batches under `min_tokens` since the start. This field and the next five do not depend on `window`."""
    small: SmallFigures
    """The small batches since the start."""
    small_latest: SmallFigures
    """The last few dozen small batches that were counted."""
    rearranged: int
    """Rearrangements since the start."""
    moved: int
    """The experts that those rearrangements moved."""
    rearrangements: list[Rearrangement]
    """The latest rearrangements, oldest first."""
    moves: list[Move] = []
    """Up to 64 of the latest moves, newest first. Of those that were reported together, the most loaded come first."""
    most_uneven_layer: int | None = None
    """The layer with the highest `imbalance_after` in this time range."""
    given: dict[str, Any] = {}
    """The values of the settings in `overridden`."""
    program: str = "ultraep"
    """How to call the `ultraep` command on the server's machine."""
    layers: list[LayerStats]


class Status(Reply):
    """How current the figures are."""

    error: str | None
    """Why the figures are stale, or null."""
    stale: bool = False
    """True if the last read of the engine's counters failed, or if the engine has not answered for 2 seconds."""
    age_seconds: float | None
    """Time since the engine last answered, or null if it never has."""


class StatsReply(Status, Stats):
    """The settings, the figures, and how current they are."""


class RankLoads(Reply):
    """Each table is `[layers][ranks]`, in token-expert pairs, summed over the time range."""

    window: TimeRange
    layers: list[int]
    before: list[list[int]]
    layout: list[list[int]]
    after: list[list[int]]
    planned: list[list[int]]


class RankShare(Reply):
    """The load that one expert's replicas took on one rank."""

    rank: int
    load: int


class HotExpert(Reply):
    """One of a layer's most loaded logical experts."""

    expert: int
    home: int
    """The rank of its first static expert."""
    load: int
    shed: int
    """The part of `load` that went to replicas."""
    replicas: list[RankShare]
    """The ranks where its replicas took load, most first, in the recent batches under the current layout."""


class LayerLoads(Reply):
    """One layer's loads. In mode `observe`, the load on replicas is what balancing would have put there."""

    window: TimeRange
    layer: int
    batches: int
    rank_before: list[int]
    """Each rank's load with no balancing."""
    rank_layout: list[int]
    """Each rank's load with the static experts alone."""
    rank_home: list[int]
    """The load that each rank's static experts took."""
    rank_borrowed: list[int]
    """The load that each rank's replicas took."""
    expert_home: list[int]
    """The rank of each expert's first static expert now. The time range can include batches from older layouts."""
    expert_standing: list[list[int]]
    """For each logical expert, the ranks of all its static experts now, starting with `expert_home`."""
    expert_load: list[int]
    expert_shed: list[int]
    """The part of each expert's load that went to replicas."""
    hot_experts: list[HotExpert]
    """The most loaded experts, and the `hottest_expert_after` of this layer's stats."""


class Replica(Reply):
    """A copy of an expert in a replica slot, in one batch."""

    expert: int
    home: int
    """The rank of the expert's first static expert."""
    standing: list[int]
    """The ranks of all of the expert's static experts in that batch, starting with `home`."""
    rank: int
    slot: int
    quota: int
    """The token-expert pairs that this replica took."""
    prefetched: bool
    """False if the weights were copied on demand."""


class Plan(Reply):
    """What one layer did in one prefill batch."""

    layer: int
    batch: int
    """The batch's number. The server's first prefill batch is 0."""
    applied: bool
    """False in mode `observe`."""
    by_table: bool
    """Whether the layer used the lookup table in place of a plan."""
    expert_load: list[int]
    rank_before: list[int]
    rank_layout: list[int]
    rank_planned: list[int]
    replicas: list[Replica]


class Point(Reply):
    """Means over the prefill batches that arrived in one report from the engine."""

    time: float
    """Unix time of the report."""
    first_batch: int
    """The number of the first of these batches."""
    batches: int
    imbalance_before: float
    imbalance_layout: float
    imbalance_after: float
    imbalance_planned: float
    imbalance_between_domains: float


class PlacementAdvice(Reply):
    """Whether a new placement of the experts on the ranks would help."""

    batches: int
    """The number of recent batches that the advice is based on."""
    modelled_imbalance_present: float
    """The imbalance after per-batch balancing, with the current layout."""
    modelled_imbalance_proposed: float
    """The imbalance after per-batch balancing, with the proposed placement."""
    pays: bool
    """Whether the proposed placement saves 2% or more of the modelled expert time."""
    mover: RearrangementPolicy = "none"
    """Unless this is `none`, the server rearranges its experts by itself and needs no placement file."""
    is_current: bool = True
    """False if more batches have arrived since the advice was computed. Advice is cached, so ask again later."""
    placement: dict[str, Any]
    """The content of the file for the `placement` setting."""


class History(Reply):
    """Imbalance over time."""

    points: list[Point]
    """Oldest first."""
