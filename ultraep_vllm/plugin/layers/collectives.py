"""The balancer's collectives. On a GPU they go through vLLM's own communicators, which graphs can capture."""

from typing import TYPE_CHECKING

import torch
from vllm.distributed import GroupCoordinator, get_ep_group, get_tp_group
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

if TYPE_CHECKING:
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator


def broadcast_routing(topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> None:
    """Overwrite a batch's routing with that of the first tensor-parallel rank.

    Each of those ranks runs the router for itself, and rounding can decide a near tie differently. The replica of a
    token-expert pair depends on all the pairs before it, so one id that differs would make other tokens lose or double
    an expert.
    """
    group = get_tp_group()
    if nccl := _pynccl_of(group):
        nccl.group_start()  # Both broadcasts then take one launch.
        nccl.broadcast(topk_ids, 0)
        nccl.broadcast(topk_weights, 0)
        nccl.group_end()
        return
    # A GPU's communicator can broadcast only through vLLM's NCCL, whereas the group itself uses torch's.
    sender = group if isinstance(group.device_communicator, CudaCommunicator) else group.device_communicator
    assert sender is not None
    sender.broadcast(topk_ids, 0)
    sender.broadcast(topk_weights, 0)


def sum_counts(counts: torch.Tensor, summed: torch.Tensor) -> None:
    """Write the sum of all expert-parallel ranks' `counts` into `summed`, and leave `counts` unchanged."""
    group = get_ep_group()
    if nccl := _pynccl_of(group):
        nccl.all_reduce(counts, summed)
        return
    summed.copy_(counts)  # The group's all-reduce may work in place.
    summed.copy_(group.all_reduce(summed))


def sum_marks(marks: torch.Tensor, *, is_distributed: bool) -> torch.Tensor:
    """The sum of the marks of all ranks whose ids can differ. Only the tensor-parallel group has a quick all-reduce."""
    if not is_distributed:
        return get_tp_group().all_reduce(marks)
    # Under VLLM_USE_NCCL_SYMM_MEM, a group's own all-reduce takes the process's first communicator, whatever the group.
    summed = torch.empty_like(marks)
    sum_counts(marks, summed)
    return summed


def _pynccl_of(group: GroupCoordinator) -> "PyNcclCommunicator | None":
    communicator = group.device_communicator
    if not isinstance(communicator, CudaCommunicator):
        return None
    nccl = communicator.pynccl_comm
    return None if nccl is None or nccl.disabled else nccl
