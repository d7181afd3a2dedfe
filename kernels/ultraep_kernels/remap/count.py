"""Count a batch's load: its token-expert pairs for each expert, at the static id of that expert's home."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.remap.pairs import is_real_token, read_homes
from ultraep_kernels.support.backend import Backend, uses_triton
from ultraep_kernels.support.checks import check_rank, check_table
from ultraep_kernels.support.device_functions import is_last_to_arrive
from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.support.launch import Grid, KernelLauncher
from ultraep_kernels.support.triton_import import tl, triton

MAX_STATIC_EXPERTS = 2048  # Over all ranks. This is the most that the kernels are tested with.
NUM_WARPS = 4
TILE = 128  # A program takes this many pairs at a time, one for each thread.
MAX_PROGRAMS = 256  # Each program of `reroute` sums the counts of all earlier programs, so their number is bounded.
MIN_BINS = 64  # A histogram needs a bin for each lane of a warp, and an AMD warp has 64.


class CountBuffers:
    """One rank's counts of one batch. `reroute` needs the buffers that `count` filled from the same ids.

    counts: int32 [1 + ranks, static ids]. Rows 0 and 1 + rank hold this rank's load, and the others are zero.
    summed: the sum of all ranks' `counts`, which is the whole batch's load and then each rank's part of it.
    redundant_load: int32 [redundant experts], the pairs of this rank that `split` gave to each.
    """

    def __init__(
        self,
        num_global_static: int,
        rank: int,
        num_ranks: int,
        max_pairs: int,
        device: torch.device | str,
        num_redundant: int = 0,
    ) -> None:
        """`max_pairs` only sizes the scratch memory. A larger batch is still counted correctly, by fewer programs."""
        if num_global_static % num_ranks:
            raise ValueError(
                f"{num_global_static} static experts do not divide among {num_ranks} ranks: give each the same number"
            )
        check_rank(rank, num_ranks)
        self.num_global_static = num_global_static
        self.rank = rank
        self.num_ranks = num_ranks
        self.num_bins = max(MIN_BINS, triton.next_power_of_2(num_global_static))
        self._max_programs = min(MAX_PROGRAMS, max(1, -(-max_pairs // TILE)))
        self.counts, self.summed = torch.zeros(2, 1 + num_ranks, num_global_static, dtype=torch.int32, device=device)
        self.redundant_load = self.counts.new_zeros(num_redundant)
        # The load that each program counted.
        self.program_load = self.counts.new_zeros(self._max_programs, self.num_bins)
        # The sum over the programs so far, and then the number of programs that are done.
        self.running_sum = self.counts.new_zeros(self.num_bins + 1)

    def divide_pairs(self, num_pairs: int) -> tuple[Grid, int]:
        """The grid for a batch, and the pairs that each program takes, which is a whole number of tiles."""
        if num_pairs == 0:
            return (1, 1, 1), TILE
        tiles_per_program = -(-num_pairs // (TILE * self._max_programs))
        pairs_per_program = TILE * tiles_per_program
        num_programs = -(-num_pairs // pairs_per_program)
        return (num_programs, 1, 1), pairs_per_program

    def check_homes(self, logical_to_home: torch.Tensor) -> None:
        num_experts = logical_to_home.numel()
        check_table("logical_to_home", logical_to_home, (num_experts,), self.counts.device)
        if num_experts > self.num_global_static:
            raise ValueError(
                f"the buffers have {self.num_global_static} static experts, but there are {num_experts} experts"
            )


def bind_count(
    logical_to_home: torch.Tensor, buffers: CountBuffers, backend: Backend | None = None
) -> Callable[..., None]:
    """Returns `count(ids, is_padding, is_planned=1)`, which fills `buffers.counts` and checks nothing.

    logical_to_home: int32 [experts], the static id of each logical expert's home.
    ids: contiguous int32 or int64 [tokens, top_k]. An id that is negative or past the last expert is not load.
    is_padding: bool, of any length. A token that it marks is not load.
    is_planned: an int32 scalar on the device. If it is 0, all counts are 0, so the plan that follows is empty.
    """
    buffers.check_homes(logical_to_home)
    always = logical_to_home.new_ones(())
    if not uses_triton(logical_to_home.device, backend):
        homes = logical_to_home.numpy()
        counts = buffers.counts.numpy()

        def count_arrays(ids: torch.Tensor, is_padding: torch.Tensor, is_planned: torch.Tensor = always) -> None:
            num_tokens = len(ids) if is_planned is always or is_planned else 0
            count_on_cpu(ids.numpy()[:num_tokens], is_padding.numpy(), homes, counts, buffers.rank)

        return count_arrays

    launch = KernelLauncher(
        count_kernel,
        NUM_WARPS,
        logical_to_home=logical_to_home,
        load=buffers.counts[0],
        own_load=buffers.counts[1 + buffers.rank],
        program_load=buffers.program_load,
        running_sum=buffers.running_sum,
        num_experts=len(logical_to_home),
        num_global_static=buffers.num_global_static,
        NUM_BINS=buffers.num_bins,
        TILE=TILE,
    )

    def count(ids: torch.Tensor, is_padding: torch.Tensor, is_planned: torch.Tensor = always) -> None:
        num_tokens, top_k = ids.shape
        num_pairs = num_tokens * top_k
        grid, pairs_per_program = buffers.divide_pairs(num_pairs)
        divisor = top_k if top_k > 0 else 1
        launch(grid, None, ids, is_padding, is_planned, is_padding.numel(), num_pairs, divisor, pairs_per_program)

    return count


@cached_njit(nogil=True)
def count_on_cpu(
    ids: NDArray[np.integer],
    is_padding: NDArray[np.bool_],
    logical_to_home: NDArray[np.int32],
    counts: NDArray[np.int32],
    rank: int,
) -> None:
    load = counts[0]
    load[:] = 0
    for token in range(ids.shape[0]):
        if token < len(is_padding) and is_padding[token]:
            continue
        for choice in range(ids.shape[1]):
            expert = ids[token, choice]
            if 0 <= expert < len(logical_to_home):
                load[logical_to_home[expert]] += 1
    counts[1 + rank] = load


@triton.jit(
    do_not_specialize=[
        "ids",
        "is_padding",
        "is_planned",
        "mask_length",
        "num_pairs",
        "top_k",
        "pairs_per_program",
        "logical_to_home",
        "load",
        "own_load",
        "num_experts",
        "num_global_static",
    ]
)
def count_kernel(
    ids: tl.tensor,
    is_padding: tl.tensor,
    is_planned: tl.tensor,
    mask_length: tl.tensor,
    num_pairs: tl.tensor,
    top_k: tl.tensor,
    pairs_per_program: tl.tensor,
    logical_to_home: tl.tensor,
    load: tl.tensor,
    own_load: tl.tensor,
    program_load: tl.tensor,
    running_sum: tl.tensor,
    num_experts: tl.tensor,
    num_global_static: tl.tensor,
    NUM_BINS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program makes a histogram of its own pairs. The last one to finish writes out their sum."""
    program = tl.program_id(0)
    bins = tl.arange(0, NUM_BINS)
    histogram = tl.zeros([NUM_BINS], tl.int32)
    pairs_per_program *= tl.load(is_planned)
    for start in range(program * pairs_per_program, (program + 1) * pairs_per_program, TILE):
        pairs = start + tl.arange(0, TILE)
        home = read_homes(ids, logical_to_home, pairs, num_pairs, num_experts)
        is_load = (home >= 0) & is_real_token(is_padding, mask_length, pairs // top_k)
        histogram += tl.histogram(tl.maximum(home, 0), NUM_BINS, mask=is_load)
    tl.store(program_load + program * NUM_BINS + bins, histogram)
    tl.atomic_add(running_sum + bins, histogram, mask=histogram > 0, sem="relaxed")

    if is_last_to_arrive(running_sum + NUM_BINS, tl.num_programs(0)):
        # One atomic reads the sum, and clears it for the next launch.
        total = tl.atomic_and(running_sum + bins, 0, sem="relaxed")
        tl.store(load + bins, total, mask=bins < num_global_static)
        tl.store(own_load + bins, total, mask=bins < num_global_static)
