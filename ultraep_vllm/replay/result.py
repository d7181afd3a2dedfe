"""What `ultraep replay` reports. The dataclasses' fields are those of its JSON, in order. Every time is modelled."""

from dataclasses import dataclass

from ultraep_vllm.traces import Trace

WARNING_PREFIX = "Warning: "


@dataclass(frozen=True)
class PolicyFigures:
    """A figure is None if it needs `--model` and that was not given, or if it does not apply to the policy."""

    imbalance: float
    worst_imbalance: float
    copies: float  # For each layer and step.
    exposed_copies: float  # The on-demand copies among those.
    planned_share: float
    slot_bytes: int | None  # One rank's replica slots and redundant experts.
    kv_cache_tokens_given_up: int | None  # What that memory would hold, over the whole server.
    break_even_tokens: int | None
    modelled_layer_seconds: float | None  # One MoE layer's expert kernels on its slowest rank.
    modelled_expert_speedup: float  # This one includes the waits for plans and copies.
    modelled_prefill_speedup: float | None = None
    modelled_ttft_seconds: float | None = None  # With full batches and no queue.
    modelled_prefill_tokens_per_second: float | None = None
    modelled_decode_tokens_per_second: float | None = None


@dataclass(frozen=True)
class Recommendation:
    policy: str
    over_eplb: float  # The experts' modelled speed under that policy, over EPLB's.
    over_none: float  # The same over no balancing.
    # Each policy's speed over no balancing once it has arranged its experts: a whole prefill's, or else the experts'.
    settled_speedups: dict[str, float]
    flags: str  # The policy's own flags for `vllm serve`, quoted for a shell.
    command: str  # The whole command.
    text: str


@dataclass(frozen=True)
class Scenario:
    """The result for made-up traffic."""

    imbalance: float  # With no balancing.
    recommendation: Recommendation
    policies: dict[str, PolicyFigures]


@dataclass(frozen=True)
class ReplayResult:
    recommendation: Recommendation
    read: str  # A sentence that says what the trace held.
    steps: int
    simulated_steps: int  # The steps behind the figures. They are fewer if the trace was sampled.
    layers: int
    experts: int
    pairs_a_step: float
    tokens_a_step: float | None
    scaled_to_tokens: int | None
    ranks: int
    domain_size: int
    slots: int
    redundant: int
    eplb_redundant: int
    copy_cost: int
    free_copies: bool
    fitted: bool  # The layouts were chosen from the same step that judges them.
    too_short: bool  # EPLB's schedule does not leave it half of the trace, so the recommendation had its own run.
    model: str | None
    gpu: str | None
    step_model: str | None  # The source of the times of attention and communication.
    recommended_slots: int
    notes: list[str]  # The warnings come first, and begin with `WARNING_PREFIX`.
    policies: dict[str, PolicyFigures]
    scenarios: list[Scenario] | None = None  # Without a trace. The other fields are then the middle scenario's.

    @property
    def warnings(self) -> list[str]:
        return [note for note in self.notes if note.startswith(WARNING_PREFIX)]


def warnings_and_notes(trace: Trace) -> list[str]:
    return [WARNING_PREFIX + warning for warning in trace.warnings] + trace.notes
