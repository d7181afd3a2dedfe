"""Write a placement in the formats of vLLM, SGLang and TensorRT-LLM.

Each format holds a physical-to-logical map for each layer, under the layer's number in the model. `moe_layers` gives
those numbers for the placement's layers.
"""

import io
import json
from collections.abc import Sequence

import numpy as np
import yaml

from ultraep_vllm.placement.file import Placement, PlacementError


def for_vllm(placement: Placement, moe_layers: Sequence[int]) -> bytes:
    """The `.npz` for EPLB's `initial_placement`, which is new in vLLM 0.36."""
    layer_to_map = _physical_to_logical(placement, moe_layers)
    content = io.BytesIO()
    np.savez(content, phys2log=list(layer_to_map.values()), layer_ids=list(layer_to_map), world_size=placement.ranks)
    return content.getvalue()


def for_sglang(placement: Placement, moe_layers: Sequence[int], num_model_layers: int) -> str:
    """The JSON for `--init-expert-location`. SGLang wants a map for each dense layer too, and no other field."""
    layer_to_map = _physical_to_logical(placement, moe_layers)
    identity = list(range(placement.num_experts))
    maps = [layer_to_map.get(layer, identity) for layer in range(num_model_layers)]
    return json.dumps({"physical_to_logical_map": maps}, separators=(",", ":")) + "\n"


def for_tensorrt(placement: Placement, moe_layers: Sequence[int]) -> str:
    """The YAML for `moe_config.load_balancer`. With no updates, TensorRT-LLM keeps these assignments."""
    config = {
        "num_slots": placement.num_experts,
        "layer_updates_per_iter": 0,
        "initial_global_assignments": _physical_to_logical(placement, moe_layers),
    }
    return yaml.safe_dump(config, default_flow_style=None, sort_keys=False)


def _physical_to_logical(placement: Placement, moe_layers: Sequence[int]) -> dict[int, list[int]]:
    if placement.num_experts % placement.ranks != 0:
        raise PlacementError(
            f"this format needs the {placement.num_experts} experts to divide over the ranks: change --ranks"
        )
    experts_by_rank = np.argsort(placement.home, kind="stable").tolist()
    return dict(zip(moe_layers, experts_by_rank, strict=True))
