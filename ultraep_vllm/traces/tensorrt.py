"""TensorRT-LLM's expert statistics: `meta_info.json`, and each rank's counts under keys `<iteration>_<layer>`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open

from ultraep_vllm.traces.source import Recording, Row, Source, TraceError

META = "meta_info.json"


def read_tensorrt(folder: Path) -> Source:
    meta = json.loads((folder / META).read_bytes())
    files = {
        int(found[1]): path
        for path in folder.iterdir()
        if (found := re.fullmatch(r"rank(\d+)\.safetensors", path.name))
    }
    if missing := set(range(max(files, default=0) + 1)) - set(files):
        raise TraceError(f"rank{min(missing)}.safetensors is missing: copy every rank's file into the folder")

    def rows(path: Path) -> Iterator[Row]:
        with safe_open(path, "numpy") as file:
            for key in file.keys():  # noqa: SIM118
                if not re.fullmatch(r"\d+_\d+", key) or file.get_slice(key).get_shape() != [meta["num_experts"]]:
                    raise TraceError(f"{key!r} in {path.name} is not one layer's {meta['num_experts']} counts")
                iteration, layer = map(int, key.split("_"))
                yield iteration, layer, file.get_tensor(key)

    return Source.of_ranks(map(rows, files.values()), recording=Recording(top_k=meta.get("num_experts_per_token")))
