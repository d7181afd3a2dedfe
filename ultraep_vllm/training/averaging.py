"""Data parallelism for the parameters that several ranks hold."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn import Module

from ultraep_vllm.training.ranks import Ranks


class Held(NamedTuple):
    """Not the parameter itself: FSDP may yet replace it, and its memory must then be freed."""

    module: Module
    name: str
    group: dist.ProcessGroup  # the ranks that hold it


class Averaging:
    """Averages gradients when a backward pass ends. Unlike DDP it needs no wrapper around the model."""

    def __init__(self, held: Sequence[Held], ranks: Ranks) -> None:
        self._held, self._ranks = held, ranks
        self._changed, self._queued_in = torch.zeros(len(held), dtype=torch.int32), -1
        self.is_deferred = False
        for number, (module, name, _) in enumerate(held):
            parameter = module.get_parameter(name)
            learns = parameter.requires_grad  # a frozen parameter takes no hook, but may thaw
            parameter.requires_grad_().register_post_accumulate_grad_hook(partial(self._note, number))
            parameter.requires_grad_(learns)

    def _note(self, number: int, parameter: torch.Tensor) -> None:
        self._changed[number] = 1
        backward_pass = torch._C._current_graph_task_id()
        if not self.is_deferred and self._queued_in != backward_pass:
            self._queued_in = backward_pass
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def _average(self) -> None:
        self._ranks.at("the average of the gradients")
        changed, self._changed = self._changed, torch.zeros_like(self._changed)
        dist.all_reduce(changed, group=self._ranks.roll.group)
        transfers = []
        for (module, name, group), changed_anywhere in zip(self._held, changed.tolist(), strict=True):
            if changed_anywhere:
                parameter = module.get_parameter(name)
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                transfers.append(dist.all_reduce(parameter.grad.div_(group.size()), group=group, async_op=True))
        for transfer in transfers:
            transfer.wait()


def check_equal_gradients(parameters: Sequence[torch.Tensor], control: dist.ProcessGroup) -> None:
    """Ranks whose gradients differ would drift apart in silence."""
    samples = [each.grad.flatten()[:256] for each in parameters if each.grad is not None]
    sample = float(torch.cat(samples).double().nan_to_num(0, 0, 0).abs().sum()) if samples else 0
    extremes = torch.tensor([sample, -sample], dtype=torch.float64)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, control)
    if extremes.sum() > 1e-5 * extremes[0]:
        raise RuntimeError(
            "the dense gradients differ between ranks. Clip them with the clip_grad_norm_ of what parallelize "
            "returned, not torch's, or use ultraep_vllm.training.trainer.Trainer. Run the last backward pass of a "
            "step outside no_sync, and add any adapters before parallelize"
        )
