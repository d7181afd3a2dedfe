"""What the user asks of `ultraep replay` and `ultraep place`. A field is None if its flag was not given."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_GPU = "h100"
DEFAULT_PROMPT_TOKENS = 4096
DEFAULT_DECODE_TOKENS_PER_RANK = 32
DEFAULT_IMBALANCES = (1.1, 1.4, 1.8)
# These are values of vLLM's `--all2all-backend`. The first is its default.
ALL_GATHER = "allgather_reducescatter"
DEEP_EP = "deepep_high_throughput"


@dataclass(frozen=True)
class TraceOptions:
    """The trace, and the model and cluster to apply it to. Both commands take these."""

    path: Path | None
    axes: str | None = None
    num_experts: int | None = None
    num_ranks: int | None = None
    domain_size: int | None = None
    model: str | None = None
    gpu: str | None = None
    num_groups: int | None = None

    @property
    def gpu_or_default(self) -> str:
        return self.gpu or DEFAULT_GPU


@dataclass(frozen=True)
class ReplayOptions:
    trace: TraceOptions
    num_slots: int | None = None
    num_redundant: int | None = None
    copy_cost: int | None = None
    num_tokens: int | None = None  # Each step is scaled to a batch of this size.
    prompt_tokens: int = DEFAULT_PROMPT_TOKENS
    decode_tokens: int | None = None  # The size of a decode batch, over all ranks.
    all2all_backend: str = ALL_GATHER
    imbalances: tuple[float, ...] | None = None  # They stand in for a trace.
    all_steps: bool = False  # A long trace is not sampled.
    history_path: Path | None = None
    costs_path: Path | None = None
    plans_path: Path | None = None  # An output.
