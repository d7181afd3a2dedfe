"""The modules in which transformers keeps a layer's experts."""

from typing import Any

from torch.nn import Module

from ultraep_vllm.training.weights import ExpertWeights


def expert_modules(model: Module) -> list[Any]:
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
            weights_of(module).parameters.values()
        ):
            raise ValueError(
                f"{type(module).__name__} has more than two matrices and their biases: "
                "load it unquantized, or use another model"
            )
    return modules


def weights_of(module: Any) -> ExpertWeights:
    up, activation = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    biases = (getattr(module, f"{name}_bias") if module.has_bias else None for name in (up, "down_proj"))
    return ExpertWeights(
        getattr(module, up), module.down_proj, activation, next(biases), next(biases), module.is_transposed
    )
