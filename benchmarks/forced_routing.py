"""A vLLM worker extension that replaces the router's choice, as a file says, and times what the balancer costs."""

import functools
import json
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

FLAGS = ("--worker-extension-cls", f"{__name__}.Extension")
FOLDER_VARIABLE = "ULTRAEP_BENCHMARK_FOLDER"
_MOST_TOKENS = 8192


class Extension:
    """vLLM imports this module to find this class, and that installs the hooks."""


@functools.cache
def forced_ids(skew: float, layer: int, experts: int, top_k: int, ranks: int) -> torch.Tensor:
    """At a skew of 1, experts in turn. Otherwise Zipf's law, steep enough for `skew`, with another hot rank a layer."""
    if skew == 1:
        return (torch.arange(_MOST_TOKENS)[:, None] + torch.arange(top_k) * (experts // top_k)) % experts
    generator = torch.Generator().manual_seed(layer)
    noise = -torch.empty(_MOST_TOKENS, experts).exponential_(generator=generator).log()
    low, high = 0.0, 8.0
    for _ in range(14):
        middle = (low + high) / 2
        ids = (noise - middle * torch.arange(1, experts + 1).log()).topk(top_k).indices
        imbalance = (ids * ranks // experts == 0).float().mean() * ranks
        low, high = (middle, high) if imbalance < skew else (low, middle)
    return (ids + layer * experts // ranks) % experts


def _install(folder: Path) -> None:
    from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

    from ultraep_kernels.stream import entry
    from ultraep_vllm.cpu.exchange import Exchange
    from ultraep_vllm.cpu.experts import TorchExperts
    from ultraep_vllm.patching import wrap
    from ultraep_vllm.runtime.balancer import Observer
    from ultraep_vllm.runtime.recorder import Recorder

    routers: dict[object, int] = {}
    control: dict[str, Any] = {}
    spent: Counter[str] = Counter()

    def select(original: Callable[..., Any], router: object, *args: Any, **kwargs: Any) -> Any:
        weights, ids = original(router, *args, **kwargs)
        layer = routers.setdefault(router, len(routers))
        if layer == 0:
            (folder / f"spent-{os.getppid()}-{os.getpid()}.json").write_text(json.dumps(spent))
            control.update(json.loads((folder / "control.json").read_text()))
        if control["skew"] is not None:
            table = forced_ids(control["skew"], layer, kwargs["router_logits"].shape[1], ids.shape[1], control["ranks"])
            start = control["offset"] % (len(table) - len(ids) + 1)
            ids = table[start : start + len(ids)].to(ids, copy=True)
        return weights, ids

    def timed(name: str, clock: Callable[[], float], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        started = clock()
        result = original(*args, **kwargs)
        spent[f"{control.get('label')}/{name}"] += clock() - started
        return result

    wrap(BaseRouter, "select_experts", select)
    for owner, method, name, clock in [
        (TorchExperts, "apply", "experts", time.perf_counter),
        (Exchange, "share", "waiting for the other ranks", time.perf_counter),
        (Observer, "route", "count, plan, reroute", time.thread_time),
        (entry, "stream_twin", "copies", time.thread_time),
        (Recorder, "_record", "record, predict", time.thread_time),
    ]:
        wrap(owner, method, functools.partial(timed, name, clock))


if FOLDER_VARIABLE in os.environ:
    _install(Path(os.environ[FOLDER_VARIABLE]))
