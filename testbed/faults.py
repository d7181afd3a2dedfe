"""A worker extension that plants the fault named in ULTRAEP_TEST_FAULT."""

import os
import random
import time

import numpy as np
import torch

from ultraep_vllm.distributed.memory import host
from ultraep_vllm.vllm_compat.patching import wrap

VARIABLE = "ULTRAEP_TEST_FAULT"
DISAGREEING_TOKENS = [(9,), (2, 3, 40)]  # on each tensor-parallel rank
PAIR_SECONDS = 1e-5
LOGGED_REPORTS = {VARIABLE: "logged_reports"}
REPORT_LINE = "A report was asked for."
LOGGED_CHOICES = {VARIABLE: "logged_choices"}
CHOICE_LINE = "A batch chose its copies."
RESTLESS = {VARIABLE: "restless"}
EXTENSION = "--worker-extension-cls", f"{__name__}.Faults"


class Faults:
    """vLLM imports this module to find this class, and that plants the fault."""


def unhooked_layer():
    from ultraep_vllm.plugin.loading.load_hooks import LoadHooks

    def skip_second_layer(register, loading, layer):
        if ".1." not in layer.layer_name:
            register(loading, layer)

    wrap(LoadHooks, "register", skip_second_layer)


def unknown_tensor():
    from ultraep_vllm.plugin.loading.load_hooks import LoadHooks

    def add(register, loading, layer):
        layer.secret_scale = torch.arange(layer.local_num_experts + 2.0)
        register(loading, layer)

    wrap(LoadHooks, "register", add)


def own_kernel_for_decoding():
    """As a model does that launches a kernel of its own for small batches."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    from ultraep_vllm.plugin.layers.routed_experts import BalancedRoutedExperts

    def forward(ours, layer, x, *args, **kwargs):
        return (ours if len(x) > 8 else RoutedExperts.forward_modular)(layer, x, *args, **kwargs)

    wrap(BalancedRoutedExperts, "forward_modular", forward)


def logged_choices():
    from ultraep_kernels.remap import choose
    from ultraep_vllm.balancer import agreement

    # A tiny model's choice would not repay the slower all-reduce.
    agreement.ALL_TO_ALL_SECONDS = agreement.TENSOR_PARALLEL_SECONDS

    def log_and_choose(choose_on_cpu, *args):
        print(CHOICE_LINE, flush=True)
        choose_on_cpu(*args)

    wrap(choose, "choose_on_cpu", log_and_choose)


def little_memory():
    host.available_bytes = lambda: 8192


def routers_disagree():
    from vllm.distributed import get_tp_group
    from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

    routers = {}

    def select(original, router, *args, **kwargs):
        weights, ids = original(router, *args, **kwargs)
        if routers.setdefault(router, len(routers)) == 2 and len(ids) > 100:
            for token in DISAGREEING_TOKENS[get_tp_group().rank_in_group]:
                ids[token, 0] = max(set(range(8)) - set(ids[token].tolist()))
        return weights, ids

    wrap(BaseRouter, "select_experts", select)


def known_kernel_time():
    """By the clock that times it, the kernel takes PAIR_SECONDS for each of its pairs, and more for the batch."""
    from ultraep_vllm.balancer import tuning
    from ultraep_vllm.cpu_platform.experts import TorchExperts

    now = [0.0]

    def apply(original, kernel, **arguments):
        ids = arguments["topk_ids"]
        pairs = int((arguments["expert_map"][ids[ids >= 0].long()] >= 0).sum())
        now[0] += pairs * PAIR_SECONDS + (0 if kernel.moe_config.use_deepep_ht_kernels else 0.5)
        original(kernel, **arguments)

    def clocked(real, work, number):
        started = now[0]
        real_seconds = real(work, number=number)
        return now[0] - started if now[0] > started else real_seconds

    wrap(TorchExperts, "apply", apply)
    wrap(tuning.timeit, "timeit", clocked)


def logged_reports():
    """The first worker logs every request for a report."""
    from ultraep_vllm.plugin.worker.worker_balancer import WorkerBalancer

    def log(report, balancer, *args):
        if balancer.group.rank == 0:
            print(REPORT_LINE, flush=True)
        return report(balancer, *args)

    wrap(WorkerBalancer, "report", log)


def restless():
    """Our policy shuffles the static experts at every check. Ranks are late, and a row is NaN until it is moved."""
    from vllm.distributed.eplb import eplb_state, rebalance_execute

    from ultraep_vllm.cpu_platform.experts import TorchExperts
    from ultraep_vllm.distributed.expert_store import ExpertStore
    from ultraep_vllm.placement.rebalance_policy import RebalancePolicy

    chance = np.random.default_rng(0)

    def shuffled(policy, summary, current):
        layout = current.copy()
        num_experts = current.max(initial=0) + 1
        for layer in layout:
            if chance.random() < 0.8:
                layer.flat = np.resize(chance.permutation(num_experts), layer.size)
                chance.shuffle(layer)
        return layout

    def late(call, *args, **kwargs):
        if random.random() < 0.2:
            time.sleep(random.random() / 100)
        return call(*args, **kwargs)

    def spoil_first(move, **arguments):
        for rows in arguments["expert_weights"]:
            rows[torch.from_numpy(~arguments["transfer_metadata"].is_unchanged)] = 0xFF
        late(move, **arguments)

    RebalancePolicy.rearranged = shuffled
    for module in (eplb_state, rebalance_execute):
        wrap(module, "move_from_buffer", spoil_first)
    for owner, name in ((rebalance_execute, "move_to_buffer"), (ExpertStore, "rewriting"), (TorchExperts, "apply")):
        wrap(owner, name, late)


if VARIABLE in os.environ:
    globals()[os.environ[VARIABLE]]()
