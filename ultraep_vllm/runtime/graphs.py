"""Keep the balancers in step with every CUDA graph of the process.

vLLM captures whole models, pieces between attention layers, and segments that it cuts as it goes. No hook of its own
sees all of those, so this one is on torch's graph class.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ultraep_vllm.runtime.balancer import Balancer

# Each balancer, and whether it had a batch to record when the present capture began.
_watched = weakref.WeakKeyDictionary[Balancer, bool]()
_planned_in = weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, list[Balancer]]()


def watch_graphs(balancer: Balancer) -> None:
    _hook(torch.cuda.CUDAGraph)
    _watched[balancer] = False


@functools.cache
def _hook(graph_class: type) -> None:
    for name, hook in (("capture_begin", _before_capture), ("capture_end", _before_end), ("replay", _before_replay)):
        setattr(graph_class, name, _after(hook, getattr(graph_class, name)))


def _after(hook: Callable[[Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def hooked(graph: object, *args: Any, **kwargs: Any) -> Any:
        hook(graph)
        return method(graph, *args, **kwargs)

    return hooked


def _before_capture(graph: torch.cuda.CUDAGraph) -> None:
    for balancer in _watched:
        balancer.wait_for_slots()  # a capture may not wait for an event from outside it
        _watched[balancer], balancer.is_unrecorded = balancer.is_unrecorded, False


def _before_end(graph: torch.cuda.CUDAGraph) -> None:
    _planned_in[graph] = [balancer for balancer in _watched if balancer.is_unrecorded]
    for balancer, was_unrecorded in _watched.items():
        balancer.wait_for_slots()  # a capture must end with its side stream joined
        balancer.is_unrecorded = was_unrecorded


def _before_replay(graph: torch.cuda.CUDAGraph) -> None:
    for balancer in _planned_in.get(graph, ()):
        balancer.wait_for_slots()  # the graph's copies know nothing of one that is still running
        balancer.is_unrecorded = True
