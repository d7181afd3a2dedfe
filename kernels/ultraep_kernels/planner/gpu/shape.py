"""The sizes for which the kernel is compiled, and the layout of its programs and their memory."""

from dataclasses import dataclass

from ultraep_kernels.planner import search
from ultraep_kernels.support.triton_import import triton

# A program's memory holds its `Draft` and then its result. These are offsets in the result.
LOWEST_FITS = 0  # Whether the lowest of the program's ceilings fits.
VERDICT = 1
ROUNDS = 2
PLAN = 3  # Each slot's expert, and then each slot's quota.


@dataclass(frozen=True)
class Shape:
    num_experts: int
    num_ranks: int
    num_slots: int
    domain_size: int

    @property
    def num_domains(self) -> int:
        return self.num_ranks // self.domain_size

    @property
    def is_even(self) -> bool:
        """Whether every rank is home to as many experts."""
        return self.num_experts % self.num_ranks == 0

    @property
    def rank_experts(self) -> int:
        """The most experts of one rank."""
        return -(-self.num_experts // self.num_ranks)

    @property
    def domain_experts(self) -> int:
        """The most experts of one domain."""
        return -(-self.num_experts // self.num_domains)

    @property
    def domain_slots(self) -> int:
        return self.domain_size * self.num_slots

    @property
    def highest_round_limit(self) -> int:
        return search.round_limits(self.num_slots)[-1]

    @property
    def rank_block(self) -> int:
        return _block_size(self.domain_size)

    @property
    def rank_expert_block(self) -> int:
        return _block_size(self.rank_experts)

    @property
    def expert_block(self) -> int:
        """A loop over the domain's experts takes this many at a time."""
        return min(_block_size(self.domain_experts), search.ENTRIES_PER_WARP * self.num_warps)

    @property
    def slot_block(self) -> int:
        """A loop over the domain's slots takes this many at a time."""
        return min(_block_size(self.domain_slots), search.SLOTS_PER_PASS)

    @property
    def num_warps(self) -> int:
        return max(1, self.rank_expert_block // search.ENTRIES_PER_WARP)

    @property
    def workspace_offset(self) -> int:
        """The int32s of a draft's other tables."""
        return 2 * self.domain_experts + 3 * self.domain_slots + 3 * self.domain_size + 1

    @property
    def draft_size(self) -> int:
        """The workspace holds two edges for each slot, or four vectors of half the ranks."""
        return self.workspace_offset + 2 * max(self.domain_slots, self.rank_block)

    @property
    def program_size(self) -> int:
        return self.draft_size + PLAN + 2 * self.domain_slots


@dataclass(frozen=True)
class Grid:
    """One domain's programs, strategy by strategy. Those of one strategy share its ceilings equally."""

    first_strategy: int
    num_strategies: int
    programs_without_copies: int  # For strategy 0, or 0 if the launch leaves that out.
    programs_with_copies: int  # For each other strategy.

    @property
    def domain_programs(self) -> int:
        num_with_copies = self.num_strategies - (self.first_strategy == 0)
        return self.programs_without_copies + num_with_copies * self.programs_with_copies

    @property
    def max_strategy_programs(self) -> int:
        return max(self.programs_without_copies, self.programs_with_copies)

    @property
    def max_attempts(self) -> int:
        """A program tries its lowest ceiling, and then bisects the others."""
        return (search.NUM_CEILINGS // self.programs_with_copies).bit_length()


def _block_size(num_entries: int) -> int:
    return max(search.WARP_SIZE, int(triton.next_power_of_2(num_entries)))
