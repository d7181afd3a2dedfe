"""Convert a Hugging Face transformers MoE model, through its experts-implementation hook."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ultraep_vllm.training.dense import DenseGradients, check_equal_gradients
from ultraep_vllm.training.layer import BalancedExperts
from ultraep_vllm.training.sharding import Sharding
from ultraep_vllm.training.weights import ExpertWeights, own_experts

IMPLEMENTATION = "ultraep"


def parallelize(model: Module, *, average_dense: bool = True, **options: Any) -> "ParallelModel":
    """Spread the model's experts over the default process group, in place, and balance them. Every rank calls this.

    All ranks take rank 0's weights. Dense gradients are averaged as DDP would, unless `average_dense` is off. `options`
    go to `BalancedExperts`. Create the optimizer afterwards.
    """
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    modules = _expert_modules(model)
    if not dist.is_initialized():
        raise RuntimeError("there is no process group: start with torchrun, and call dist.init_process_group first")
    if "group" in options:
        raise ValueError("parallelize works over the default process group: for another, use BalancedExperts")
    experts = len(modules[0].down_proj)
    own = own_experts(experts, dist.get_rank(), dist.get_world_size())
    for tensor in (*model.parameters(), *model.buffers()):
        dist.broadcast(tensor.data, 0)
    whole = {parameter: parameter.data for module in modules for parameter in module.parameters()}
    try:
        for parameter in whole:
            parameter.data, parameter.grad = parameter.data[own], None
        top_k = modules[0].config.num_experts_per_tok
        balanced = BalancedExperts(list(map(_weights, modules)), experts=experts, top_k=top_k, **options)
    except Exception:
        for parameter, data in whole.items():
            parameter.data = data
        raise

    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
    for layer, module in enumerate(modules):
        module._balanced = partial(balanced, layer)
        module.config._experts_implementation = IMPLEMENTATION
    parallel = ParallelModel(model, balanced, average_dense)
    for module in modules:
        parallel._sharding.attach(module)
    vars(model)["_ultraep"] = parallel
    return parallel


class ParallelModel:
    """What a trainer must do differently once the experts are spread."""

    def __init__(self, model: Module, experts: BalancedExperts, average_dense: bool) -> None:
        self.experts, self._model = experts, model
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._sharded = dict.fromkeys(each for layer in experts.layers for each in layer.parameters.values())
        self._dense = [parameter for parameter in self._names if parameter not in self._sharded]
        self._sharding = Sharding(experts.map.experts, experts.group, experts.layers[0].up.device)
        vars(model)["_ddp_params_and_buffers_to_ignore"] = [self._names[parameter] for parameter in self._sharded]
        self._averaging = DenseGradients(self._dense, experts.group) if average_dense else None
        guard = register_optimizer_step_pre_hook(partial(_before_step, weakref.ref(self)))
        weakref.finalize(self, guard.remove)

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """As torch's, with the norm of the whole model. Returns that norm."""
        device = self.experts.layers[0].up.device
        dense, sharded = (
            torch.nn.utils.get_total_norm([each.grad for each in kind if each.grad is not None])
            .to(device)
            .float()
            .square()
            for kind in (self._dense, self._sharded)
        )
        dist.all_reduce(sharded, group=self.experts.group)
        norm = (dense + sharded).sqrt()
        torch.nn.utils.clip_grads_with_norm_(list(self._names), max_norm, norm)
        return norm

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: backward passes in here only add to this rank's dense gradients."""
        if self._averaging is None:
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

    def _convert(self, state: dict[str, Any], convert: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, Any]:
        by_name = dict(state["state"])
        for name in {self._names[parameter] for parameter in self._sharded} & set(by_name):
            by_name[name] = {
                key: convert(value) if getattr(value, "ndim", 0) else value for key, value in by_name[name].items()
            }
        return state | {"state": by_name}


def _before_step(owner: "weakref.ref[ParallelModel]", optimizer: Optimizer, *_: object) -> None:
    parallel = owner()
    if parallel and any(each in parallel._names for group in optimizer.param_groups for each in group["params"]):
        check_equal_gradients(parallel._dense, parallel.experts.group)


def _forward(module: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = module._balanced(x.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2))
    return output.view_as(x)


def _expert_modules(model: Module) -> list[Any]:
    if hasattr(model, "_ultraep"):
        raise ValueError("this model is parallel already: call parallelize once")
    # transformers' `use_experts_implementation` sets these two.
    modules: list[Any] = [
        each for each in model.modules() if hasattr(each, "has_gate") and hasattr(each, "is_transposed")
    ]
    if not modules:
        raise ValueError(
            f"{type(model).__name__} has no experts behind transformers' hook: use an MoE model, or BalancedExperts"
        )
    for module in modules:
        if getattr(module, "has_post_expert_norm", False) or set(module.parameters()) != set(
            _weights(module).parameters.values()
        ):
            raise ValueError(
                f"{type(module).__name__} has more than two matrices and their biases: "
                "load it unquantized, or use another model"
            )
    return modules


def _weights(module: Any) -> ExpertWeights:
    up, activation = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    biases = (getattr(module, f"{name}_bias") if module.has_bias else None for name in (up, "down_proj"))
    return ExpertWeights(
        getattr(module, up), module.down_proj, activation, next(biases), next(biases), module.is_transposed
    )
