"""What a trainer must do differently once a transformers model's experts are spread."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn import Module
from torch.optim import Optimizer

from ultraep_vllm.training import pretrained
from ultraep_vllm.training.averaging import Averaging, Held, check_equal_gradients
from ultraep_vllm.training.layer import TIMEOUT, BalancedExperts
from ultraep_vllm.training.modules import expert_modules
from ultraep_vllm.training.ranks import Ranks
from ultraep_vllm.training.sharding import Sharding
from ultraep_vllm.training.steps import StepGuard


class ParallelModel:
    """What `parallelize` returns. For a model on the meta device, `experts` is a function that builds them later."""

    def __init__(
        self,
        model: Module,
        experts: BalancedExperts | Callable[[], BalancedExperts],
        average_dense: bool,
        ranks: Ranks | None = None,
        count: int = 0,
    ) -> None:
        self._model, self._experts, self._average_dense = model, experts, average_dense
        self._ranks = ranks or Ranks(None, self.experts.layers[0].up.device, TIMEOUT)
        self._sharding = Sharding(count or self.experts.map.experts, self._ranks.experts, self._ranks.device)
        self._modules = expert_modules(model)
        for module in self._modules:
            self._sharding.attach(module)
        vars(model)["_ddp_params_and_buffers_to_ignore"] = self._expert_names()
        if hasattr(model, "save_pretrained"):
            vars(model)["save_pretrained"] = partial(pretrained.save, model, self._ranks)
        if generate := getattr(model, "generate", None):  # a rank that has its answers must go on serving its experts
            vars(model)["generate"] = partial(generate, synced_gpus=True)
        if isinstance(experts, BalancedExperts):
            self._start()

    @property
    def experts(self) -> BalancedExperts:
        if not isinstance(self._experts, BalancedExperts):
            raise RuntimeError("this model has no weights yet: call load_pretrained on what parallelize returned")
        return self._experts

    def load_pretrained(self, name: str | PathLike[str], **options: Any) -> None:
        """Each rank reads its own share of a transformers checkpoint. `options` go to `from_pretrained`."""
        self._ranks.at("load_pretrained")
        pretrained.load(self._model, name, self._ranks, options)
        if not isinstance(self._experts, BalancedExperts):
            self._experts = self._experts()
            self._start()

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """As torch's, with the norm of the whole model. Returns that norm."""
        self._ranks.at("clip_grad_norm_")
        experts, kinds = self._expert_parameters(), defaultdict[object, list[torch.Tensor]](list)
        for parameter in self._model.parameters():
            if parameter.grad is not None and parameter not in experts:
                kinds[parameter.device_mesh if isinstance(parameter, DTensor) else None].append(parameter)
        own = [parameter for parameter in experts if parameter.grad is not None]
        square = self._squared_norm(own)
        dist.all_reduce(square, group=self.experts.group)
        norm = sum(map(self._squared_norm, kinds.values()), square).sqrt()
        for parameters in (own, *kinds.values()):
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: backward passes in here leave our averages for a later one. FSDP has its own switch."""
        if not (self._average_dense or self._ranks.copies):
            raise RuntimeError("average_dense is off: use the no_sync of whatever averages the dense gradients")
        self._averaging.is_deferred = True
        try:
            yield
        finally:
            self._averaging.is_deferred = False

    def optimizer_state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's state by parameter name, for `torch.distributed.checkpoint`."""
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        return self._convert(get_optimizer_state_dict(self._model, optimizer), self._sharding.whole)

    def load_optimizer_state_dict(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        set_optimizer_state_dict(self._model, optimizer, self._convert(state, self._sharding.own))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a parallel model cannot be copied or pickled: its experts live in memory and process groups that the "
            "ranks share. Copy it before parallelize, or save its state_dict"
        )

    def _start(self) -> None:
        ranks, experts, held = self._ranks, self._expert_parameters(), []
        ranks.layers_roll = self.experts.roll
        for name, parameter in self._model.named_parameters():
            group = ranks.copies if parameter in experts else ranks.everyone if self._average_dense else None
            if group is not None and not isinstance(parameter, DTensor):
                path, _, last = name.rpartition(".")
                held.append(Held(self._model.get_submodule(path), last, group))
        self._averaging = Averaging(held, ranks)
        self._guard = StepGuard(self._model.parameters, ranks.roll, self._before_step)

    def _forward(
        self, layer: int, module: Module, hidden_states: torch.Tensor, top_k_index: Any, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if set(module.parameters()) != set(self.experts.layers[layer].parameters.values()):
            raise RuntimeError(
                f"the parameters of MoE layer {layer} were replaced after parallelize: load weights in place, without "
                "assign=True, and put no adapter on the experts"
            )
        flat = (each.flatten(0, -2) for each in (hidden_states, top_k_index, top_k_weights))
        return self.experts(layer, *flat).view_as(hidden_states)

    def _before_step(self, optimizer: Optimizer) -> None:
        self._ranks.at("the optimizer's step")
        experts, whole = self._expert_parameters(), []
        for name, parameter in self._model.named_parameters():
            if isinstance(parameter, DTensor) and parameter.device_mesh.size() != dist.get_world_size():
                raise RuntimeError(
                    f"{name} is averaged over only {parameter.device_mesh.size()} of {dist.get_world_size()} ranks, "
                    "though each has its own tokens: give fully_shard a mesh of all ranks"
                )
            if not isinstance(parameter, DTensor) and parameter not in experts:
                whole.append(parameter)
        if not getattr(optimizer, "found_inf", False):  # a fused optimizer is called even for a step that it skips
            check_equal_gradients(whole, self._ranks.roll.group)

    def _expert_parameters(self) -> dict[torch.Tensor, None]:
        return dict.fromkeys(parameter for module in self._modules for parameter in module.parameters())

    def _expert_names(self) -> list[str]:
        experts = self._expert_parameters()
        return [name for name, parameter in self._model.named_parameters() if parameter in experts]

    def _squared_norm(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        return (norm.full_tensor() if isinstance(norm, DTensor) else norm).to(self._ranks.device).float().square()

    def _convert(self, state: dict[str, Any], convert: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, Any]:
        by_name = dict(state["state"])
        for name in set(map(pretrained.unwrapped, self._expert_names())) & set(by_name):
            by_name[name] = {
                key: convert(value) if getattr(value, "ndim", 0) else value for key, value in by_name[name].items()
            }
        return state | {"state": by_name}
