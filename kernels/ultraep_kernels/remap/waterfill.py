"""Choose the rank that runs each token's shared expert. Every rank holds that expert, so nothing is copied.

The idea is SGLang's Waterfill. Each rank evens out the load that it sends itself. The sum over all ranks is then even
too, so no collective is needed. A token goes only to a rank that it visits anyway, or stays, so the all-to-all carries
no more than before. Among those ranks it draws one in proportion to their *room*: the load that they still lack.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.remap.lookup import HASH_RANGE, TOKEN_MASK, TOKEN_STEP
from ultraep_kernels.support.backend import Backend, uses_triton
from ultraep_kernels.support.checks import check_rank
from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.support.launch import KernelLauncher
from ultraep_kernels.support.triton_import import tl, triton

NUM_WARPS = 4
TILE_CELLS = 1024  # A program takes as many tokens as make this many cells with all ranks.
SHARE_BITS = 16

# A Triton kernel can read a global only if it is a constexpr.
_HASH_RANGE = tl.constexpr(HASH_RANGE)
_TOKEN_STEP = tl.constexpr(TOKEN_STEP)
_TOKEN_MASK = tl.constexpr(TOKEN_MASK)
_SHARE_BITS = tl.constexpr(SHARE_BITS)


def bind_waterfill(
    rank_shares: torch.Tensor, *, rank: int, top_k: int, num_local: int, num_shared: int, backend: Backend | None = None
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Returns `waterfill(ids, corrections)`, which gives the expert kernel's ids [tokens, top_k + num_shared].

    In the kernel's ids, each rank's `num_local` physical experts follow the `num_shared` rows of its shared expert.
    A token without any expert gets no shared one.

    rank_shares: int32 [ranks], the share of the load that each rank should get, out of 2**SHARE_BITS.
    ids: this rank's physical ids [tokens, top_k].
    corrections: int32 [ranks], which a call adds to the shares.
    """
    num_ranks = len(rank_shares)
    check_rank(rank, num_ranks)
    if not uses_triton(rank_shares.device, backend):

        def waterfill_arrays(ids: torch.Tensor, corrections: torch.Tensor) -> torch.Tensor:
            shares = rank_shares.numpy() + corrections.numpy()
            return torch.from_numpy(waterfill_on_cpu(ids.numpy(), shares, rank, num_local, num_shared))

        return waterfill_arrays

    rank_block = triton.next_power_of_2(num_ranks)
    tile = TILE_CELLS // rank_block
    sizes = {"NUM_RANKS": num_ranks, "RANK_BLOCK": rank_block, "TOP_K": top_k, "NUM_LOCAL": num_local, "TILE": tile}
    count = KernelLauncher(count_by_rank_kernel, NUM_WARPS, **sizes)
    choose = KernelLauncher(
        waterfill_kernel, NUM_WARPS, rank_shares=rank_shares, rank=rank, NUM_SHARED=num_shared, **sizes
    )

    def waterfill(ids: torch.Tensor, corrections: torch.Tensor) -> torch.Tensor:
        num_tokens = len(ids)
        grid = (max(-(-num_tokens // tile), 1), 1, 1)
        rank_load = torch.zeros_like(rank_shares)
        out = ids.new_empty((num_tokens, top_k + num_shared))
        count(grid, None, ids, rank_load, num_tokens)
        choose(grid, None, ids, rank_load, out, num_tokens, corrections)
        return out

    return waterfill


@cached_njit(nogil=True)
def waterfill_on_cpu(
    ids: NDArray[np.integer], rank_shares: NDArray[np.int32], rank: int, num_local: int, num_shared: int
) -> NDArray[np.integer]:
    num_tokens, top_k = ids.shape
    num_ranks = len(rank_shares)
    rank_load = np.zeros(num_ranks, np.int64)
    for physical_id in ids.flat:
        if physical_id >= 0:
            rank_load[physical_id // num_local] += 1
    total_load = rank_load.sum() * (top_k + num_shared) // top_k
    room = np.zeros(num_ranks, np.int64)
    for peer in range(num_ranks):
        room[peer] = max((total_load * rank_shares[peer] >> SHARE_BITS) - rank_load[peer], 0)

    out = np.full((num_tokens, top_k + num_shared), -1, ids.dtype)
    offered = np.zeros(num_ranks, np.int64)
    for token in range(num_tokens):
        offered.fill(0)
        offered[rank] = room[rank]
        has_expert = False
        for choice, physical_id in enumerate(ids[token]):
            if physical_id >= 0:
                holder = physical_id // num_local
                out[token, choice] = physical_id + (holder + 1) * num_shared
                offered[holder] = room[holder]
                has_expert = True
        if not has_expert:
            continue
        draw = (token & TOKEN_MASK) * TOKEN_STEP % HASH_RANGE * offered.sum() // HASH_RANGE
        chosen = rank
        for peer in range(num_ranks):
            if 0 <= draw < offered[peer]:
                chosen = peer
            draw -= offered[peer]
        for row in range(num_shared):
            out[token, top_k + row] = chosen * (num_shared + num_local) + row
    return out


@triton.jit(do_not_specialize=["ids", "rank_load", "num_tokens"])
def count_by_rank_kernel(
    ids: tl.tensor,
    rank_load: tl.tensor,
    num_tokens: tl.tensor,
    NUM_RANKS: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_LOCAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    ranks = tl.arange(0, RANK_BLOCK)
    load = tl.zeros([TILE, RANK_BLOCK], tl.int32)
    for choice in tl.static_range(TOP_K):
        physical_id = tl.load(ids + tokens * TOP_K + choice, mask=tokens < num_tokens, other=-1).to(tl.int32)
        holder = tl.where(physical_id >= 0, physical_id // NUM_LOCAL, -1)
        load += (holder[:, None] == ranks[None, :]).to(tl.int32)
    tl.atomic_add(rank_load + ranks, tl.sum(load, 0), mask=ranks < NUM_RANKS, sem="relaxed")


@triton.jit(do_not_specialize=["ids", "rank_load", "out", "num_tokens", "corrections", "rank_shares", "rank"])
def waterfill_kernel(
    ids: tl.tensor,
    rank_load: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    corrections: tl.tensor,
    rank_shares: tl.tensor,
    rank: tl.tensor,
    NUM_SHARED: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_LOCAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    ranks = tl.arange(0, RANK_BLOCK)
    load = tl.load(rank_load + ranks, mask=ranks < NUM_RANKS, other=0)
    share = tl.load(rank_shares + ranks, mask=ranks < NUM_RANKS, other=0)
    share += tl.load(corrections + ranks, mask=ranks < NUM_RANKS, other=0)
    total_load = tl.sum(load, 0) * (TOP_K + NUM_SHARED) // TOP_K
    room = tl.maximum((total_load.to(tl.int64) * share >> _SHARE_BITS).to(tl.int32) - load, 0)

    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    is_token = tokens < num_tokens
    out_row = out + tokens * (TOP_K + NUM_SHARED)
    is_visited = tl.broadcast_to(ranks[None, :] == rank, [TILE, RANK_BLOCK])
    has_expert = tl.zeros([TILE], tl.int1)
    for choice in tl.static_range(TOP_K):
        physical_id = tl.load(ids + tokens * TOP_K + choice, mask=is_token, other=-1).to(tl.int32)
        holder = tl.where(physical_id >= 0, physical_id // NUM_LOCAL, -1)
        tl.store(out_row + choice, tl.where(holder >= 0, physical_id + (holder + 1) * NUM_SHARED, -1), mask=is_token)
        is_visited |= holder[:, None] == ranks[None, :]
        has_expert |= holder >= 0

    offered = tl.where(is_visited, room[None, :], 0)
    total_offered = tl.sum(offered, 1)
    token_hash = (tokens & _TOKEN_MASK) * _TOKEN_STEP % _HASH_RANGE
    draw = (token_hash.to(tl.int64) * total_offered // _HASH_RANGE).to(tl.int32)
    chosen = tl.sum((tl.cumsum(offered, 1) <= draw[:, None]).to(tl.int32), 1)
    first_row = tl.where(total_offered > 0, chosen, rank) * (NUM_SHARED + NUM_LOCAL)
    for row in tl.static_range(NUM_SHARED):
        tl.store(out_row + TOP_K + row, tl.where(has_expert, first_row + row, -1), mask=is_token)
