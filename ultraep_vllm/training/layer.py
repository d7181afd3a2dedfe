"""The balanced expert layers of one model, with autograd."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ultraep_vllm.runtime.config import BalancerConfig
from ultraep_vllm.runtime.dispatch import Dispatcher
from ultraep_vllm.runtime.expert_map import ExpertMap, Layout, Rows, default_slots
from ultraep_vllm.runtime.group import Group, all_reduce_over
from ultraep_vllm.runtime.recorder import Recorder
from ultraep_vllm.runtime.start import connect_and_tune, find_domain_size
from ultraep_vllm.runtime.store import ExpertStore
from ultraep_vllm.runtime.tuning import ExpertShape
from ultraep_vllm.training.functions import Homes, LinearMap, Projection, Send
from ultraep_vllm.training.replicas import Pass, Replicas
from ultraep_vllm.training.routing import TrainingRouter
from ultraep_vllm.training.weights import ExpertWeights, own_experts

# Not measured, as a server's is, because another cost gives another plan and so other rounding.
_COPY_COSTS = {"cpu": 16, "cuda": 2000}


class Sizes(NamedTuple):
    """`BalancedExperts.layout`, in the words of release 0.1."""

    experts: int
    ranks: int
    homes: int  # a rank's standing rows
    slots: int
    rows: int


class BalancedExperts:
    """Every rank of `group` builds this, and then makes the same calls in the same order, with or without tokens.

    The parameters of `layers` move into memory that the other ranks read. Their gradients are means over the ranks.
    `balance` may be changed between steps; without it this is plain expert parallelism.
    """

    def __init__(
        self,
        layers: Sequence[ExpertWeights],
        *,
        experts: int,
        top_k: int,
        group: dist.ProcessGroup | None = None,
        slots: int | None = None,
        copy_cost: int | None = None,
        domain_size: int | None = None,
        max_in_flight: int = 64,
        timeout: int = 600,
        balance: bool = True,
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("there is no process group: start with torchrun, and call dist.init_process_group first")
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        _check(layers, own_experts(experts, dist.get_rank(group), len(members)), len(members), max_in_flight)
        device, up = layers[0].up.device, layers[0].up
        cost = _COPY_COSTS.get(device.type) if copy_cost is None else copy_cost
        self.config = BalancerConfig(slots, cost, domain_size=domain_size, prefetch=False, relay=False, timeout=timeout)
        # Groups of its own, so that its collectives never mix with the trainer's.
        new_group: Callable[..., Any] = partial(
            dist.new_group, members, timedelta(seconds=timeout), use_local_synchronization=True
        )
        gloo = new_group(backend="gloo")
        self.group: dist.ProcessGroup = gloo if device.type == "cpu" else new_group(backend=dist.get_backend(group))
        control = Group(gloo, device, all_reduce_over(self.group))

        standing = own_experts(experts, 0, control.size).stop
        layout = Layout.of_homes(np.tile(np.arange(experts) // standing, (len(layers), 1)), control.size)
        self.map = ExpertMap(Rows(control.size, standing, slots or default_slots(standing)), layout, device)
        store = ExpertStore(self.map, control, find_domain_size(control, self.config, moves=balance))
        self._replicas = Replicas(layers, store, timeout)
        nbytes = sum(parameter[0].nbytes for parameter in layers[0].parameters.values())
        hidden = up.shape[1 if layers[0].transposed else 2]
        self.shape = ExpertShape(hidden, up[0].numel() + layers[0].down[0].numel(), nbytes, up.dtype, top_k, experts)
        self.layout = Sizes(experts, control.size, standing, self.map.rows.slots, self.map.rows.per_rank)
        self.tuning = connect_and_tune(store, self.shape, self.config)
        # The time of a read is measured, and a plan that depended on it could not be repeated.
        repeatable = replace(self.tuning, costs=replace(self.tuning.costs, read=0), always_plans=True)
        self.recorder = Recorder(self.map, repeatable, prefetch=False)
        self.layers, self.balance, self._max_in_flight = layers, balance, max_in_flight
        self._router, self._dispatcher = TrainingRouter(self.recorder, control, max_in_flight), Dispatcher(self.group)
        self._in_flight = [weakref.WeakSet[Pass]() for _ in layers]
        self._previous_node = 0

    def __call__(self, layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Each token's weighted sum over its experts.

        x: [tokens, hidden].
        ids, weights: [tokens, top_k]. An id of -1 means no expert.
        """
        if x.shape[1:] != (self.shape.hidden,) or not ids.shape == weights.shape == (len(x), self.shape.top_k):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, ids, weights))
            raise ValueError(
                f"expected [tokens, {self.shape.hidden}] and twice [tokens, {self.shape.top_k}], got {shapes}"
            )
        replicas, dispatcher, in_flight = self._replicas, self._dispatcher, self._in_flight[layer]
        replicas.check_in_place(layer)
        if torch.is_grad_enabled() and torch._C._current_graph_task_id() < 0 and len(in_flight) >= self._max_in_flight:
            raise RuntimeError(
                f"{len(in_flight)} microbatches are in flight in MoE layer {layer}: run their backward passes, use "
                "torch.no_grad() where there is none, or raise max_in_flight"
            )
        sources, physical = self._router.route(layer, ids, balance=self.balance)
        work = Pass(layer, sources)
        in_flight.add(work)
        replicas.fill(work)
        (handle,) = dispatcher.handles([physical], self.map.rows.per_rank)

        def finish_backward() -> None:
            in_flight.discard(work)
            replicas.start_reduce(work)

        def begin_backward(gradient: torch.Tensor) -> torch.Tensor:
            replicas.fill(work)
            return dispatcher.send(handle, gradient).wait()[0]

        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        arrived = Send.apply(
            x.to(dtype), weights.float(), physical, self._homes(work), dispatcher, handle, finish_backward
        )
        results = self._compute(work, *arrived).to(x.dtype)
        output: torch.Tensor = LinearMap.apply(results, lambda y: dispatcher.combine(handle, y).wait(), begin_backward)
        if layer == len(self.layers) - 1 or not output.requires_grad:  # no backward pass may come to fence the weights
            replicas.fence()
        return output

    def _homes(self, work: Pass) -> torch.Tensor:
        parameters = self.layers[work.layer].parameters
        homes: torch.Tensor = Homes.apply(work, list(parameters), self.map.rows.ranks, *parameters.values())
        if homes.grad_fn is not None:
            # Autograd runs later nodes first. Dated back to the previous layer, this one lets that layer's backward
            # pass run while the gradients are summed.
            earlier, self._previous_node = self._previous_node, homes.grad_fn._sequence_nr()
            homes.grad_fn._set_sequence_nr(min(earlier, self._previous_node))  # type: ignore[attr-defined]
        return homes

    def _compute(self, work: Pass, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        layer, rows = self.layers[work.layer], self._dispatcher.local_rows(ids, self.map.rows.per_rank).flatten()
        elsewhere, *loads = torch.bincount(rows + 1, minlength=self.map.rows.per_rank + 1).tolist()
        pairs, arrived = rows.argsort(stable=True)[elsewhere:], len(x)
        tokens = pairs // ids.shape[1]

        def spread(by_token: torch.Tensor) -> torch.Tensor:
            return by_token.index_select(0, tokens)

        def collect(by_pair: torch.Tensor) -> torch.Tensor:
            total = by_pair.new_zeros(arrived, by_pair.shape[1], dtype=torch.float32)
            # One row's tokens are distinct, so a GPU's atomic additions have a fixed order too.
            for own, values in zip(tokens.split_with_sizes(loads), by_pair.split_with_sizes(loads), strict=True):
                total.index_add_(0, own, values.float())
            return total

        inner = Projection.apply(LinearMap.apply(x, spread, collect), loads, self._replicas, work, layer, "up")
        outputs = Projection.apply(layer.activation(inner).to(x.dtype), loads, self._replicas, work, layer, "down")
        summed: torch.Tensor = LinearMap.apply(outputs * weights.flatten()[pairs, None], collect, spread)
        return summed


def _check(layers: Sequence[ExpertWeights], own: slice, ranks: int, max_in_flight: int) -> None:
    if ranks < 2:
        raise ValueError("one rank has no other to share load with: start two or more")
    if max_in_flight < 1:
        raise ValueError(f"max_in_flight must be at least 1, got {max_in_flight}")
    forms = {tuple((name, value.shape, value.dtype) for name, value in layer.parameters.items()) for layer in layers}
    if len(forms) != 1:
        raise ValueError("there must be a layer, and all layers' experts must have one shape: balance each kind apart")
    for name, shape, dtype in forms.pop():
        if shape[0] != own.stop - own.start or dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(
                f"'{name}' must hold this rank's {own.stop - own.start} experts (see own_experts) in float32, bfloat16 "
                f"or float16, got {list(shape)} in {dtype}"
            )
