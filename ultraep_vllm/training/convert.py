"""Convert a Hugging Face transformers MoE model."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._composable.contract import contract
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import Module

from ultraep_vllm.training.layer import TIMEOUT, BalancedExperts, require_process_group
from ultraep_vllm.training.model import ParallelModel
from ultraep_vllm.training.modules import expert_modules, weights_of
from ultraep_vllm.training.ranks import Ranks
from ultraep_vllm.training.weights import own_experts


def parallelize(
    model: Module, *, mesh: DeviceMesh | None = None, average_dense: bool = True, **options: Any
) -> ParallelModel:
    """Spread the model's experts over the ranks, in place, and balance them. Every rank calls this.

    mesh: (groups, ranks in a group), each group with all the experts. By default all ranks are one group.
    average_dense: average, as DDP would, the gradients of the dense weights that FSDP does not take afterwards.
    options: go to `BalancedExperts`.

    All ranks take rank 0's weights. A model on the meta device gets its weights from the result's `load_pretrained`.
    Create the optimizer afterwards.
    """
    modules = expert_modules(model)
    _check(model, modules, options)
    is_meta = modules[0].down_proj.is_meta
    ranks = Ranks(mesh, _device(mesh) if is_meta else modules[0].down_proj.device, options.get("timeout", TIMEOUT))
    experts, top_k = len(modules[0].down_proj), modules[0].config.num_experts_per_tok
    own = own_experts(experts, ranks.experts.rank(), ranks.experts.size())

    def balance() -> BalancedExperts:
        layers = list(map(weights_of, modules))
        return BalancedExperts(layers, experts=experts, top_k=top_k, group=ranks.experts, **options)

    for tensor in () if is_meta else (*model.parameters(), *model.buffers()):
        dist.broadcast(tensor.data, 0)
    whole = {parameter: parameter.data for module in modules for parameter in module.parameters()}
    try:
        for parameter in whole:
            parameter.data, parameter.grad = parameter.data[own], None
        parallel = ParallelModel(model, balance if is_meta else balance(), average_dense, ranks, experts)
    except Exception:
        for parameter, data in whole.items():
            parameter.data = data
        raise
    # Not through the config, which other models may share.
    for layer, module in enumerate(modules):
        module.forward = partial(parallel._forward, layer, module)
        vars(module)["_ultraep"] = parallel
        replicate(module)
    vars(model)["_ultraep"] = parallel
    return parallel


@contract()
def replicate(module: Module) -> Module:
    """`fully_shard` passes over a module that an API of this name has claimed. It would mix the ranks' experts."""
    return module


def _check(model: Module, modules: list[Any], options: dict[str, Any]) -> None:
    if any("_ultraep" in vars(module) for module in modules):
        raise ValueError("this model, or a part of it, is parallel already: call parallelize once, on the whole model")
    require_process_group()
    if "group" in options:
        raise ValueError("parallelize takes no group: give it a mesh, or use BalancedExperts")
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError(
            "this model is sharded already: load it with no distributed_config, call parallelize, and then fully_shard"
        )
    if len({parameter.is_meta for parameter in model.parameters()}) > 1:
        raise ValueError("only part of this model is on the meta device: load it with no device_map, or build it there")


def _device(mesh: DeviceMesh | None) -> torch.device:
    on_gpu = mesh.device_type == "cuda" if mesh else torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
