"""A placement as other servers read it. Both list each layer's experts in the order of the ranks' rows."""

import json
from collections.abc import Sequence

import numpy as np
import yaml

from ultraep_vllm.placement.file import Placement, PlacementError


def for_sglang(placement: Placement, layers: Sequence[int], all_layers: int) -> str:
    """For `--init-expert-location FILE.json`. It wants a row for each dense layer too, and no other field."""
    rows = _rows(placement, layers)
    table = [rows.get(layer, list(range(placement.experts))) for layer in range(all_layers)]
    return json.dumps({"physical_to_logical_map": table}, separators=(",", ":")) + "\n"


def for_tensorrt(placement: Placement, layers: Sequence[int]) -> str:
    """For `moe_config.load_balancer`. With no updates, it keeps these."""
    rows = _rows(placement, layers)
    config = {"num_slots": placement.experts, "layer_updates_per_iter": 0, "initial_global_assignments": rows}
    return yaml.safe_dump(config, default_flow_style=None, sort_keys=False)


def _rows(placement: Placement, layers: Sequence[int]) -> dict[int, list[int]]:
    if placement.experts % placement.ranks:
        raise PlacementError(
            f"this format needs the {placement.experts} experts to divide over the ranks: change --ranks"
        )
    return dict(zip(layers, np.argsort(placement.home, kind="stable").tolist(), strict=True))
