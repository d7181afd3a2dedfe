"""The releases of vLLM that we support, and every difference between them that our code must know.

This module is imported in the middle of vLLM's own import, and by tools that lack vLLM, so it imports none of vLLM.
docs/development/upgrading.md says how to add a release.
"""

import importlib
from typing import Any

SUPPORTED_VLLM = ("0.35", "0.36")
NEWEST_VLLM = SUPPORTED_VLLM[-1]

# These methods are new in 0.36. On 0.35 nothing calls our overrides of them, so they cannot carry `@override`.
# The same holds for `staged_inputs` and `localize_weights` of the MegaMoE layer.
NEW_EXPERT_KERNEL_METHODS = ("_supports_expert_bias",)


def mismatch(version: str) -> str | None:
    """What to tell a user of this version of vLLM, unless it is supported."""
    if version.startswith(tuple(f"{release}." for release in SUPPORTED_VLLM)):
        return None
    return (
        f"ultraep-vllm does not support vLLM {version}, only {' and '.join(SUPPORTED_VLLM)}: "
        f"install vllm=={NEWEST_VLLM}.*"
    )


def eplb_rebalances(eplb_config: object) -> bool:
    """From 0.36, `rebalance: false` makes EPLB keep its first layout."""
    return bool(getattr(eplb_config, "rebalance", True))


def initial_placement(eplb_config: object) -> str | None:
    """From 0.36, a file can give EPLB its first layout."""
    return getattr(eplb_config, "initial_placement", None)


def read_initial_placement(path: str) -> Any:
    """vLLM's own reading of that file."""
    module = importlib.import_module("vllm.distributed.eplb.initial_placement")
    return module.load(module.resolve(path))


def shares_model(vllm_config: object) -> bool:
    """From 0.36, `--model-share-config` lets engines copy each other's processed weights."""
    return getattr(vllm_config, "model_share_config", None) is not None


def uses_kimi_hybrid_schedule(envs: object) -> bool:
    """From 0.36, this variable makes Kimi K3 launch its expert kernel itself."""
    return bool(getattr(envs, "VLLM_KIMI_K3_HYBRID_EP_MOE", False))


def mega_moe_expert_axis(name: str, num_dims: int) -> int | None:
    """The axis on which a MegaMoE parameter has a row for each local expert, or None if it has no such rows.

    From 0.36, NVFP4's `w13_weight_scale_2` is [2, experts], and `w2_input_scale` covers the experts of all ranks.
    """
    if name.startswith("shared_") or name == "w2_input_scale":
        return None
    return 1 if name == "w13_weight_scale_2" and num_dims == 2 else 0
