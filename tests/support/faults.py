"""A worker extension that plants the fault named in ULTRAEP_TEST_FAULT."""

import os

import torch

from ultraep_vllm.patching import wrap
from ultraep_vllm.runtime.memory import host

VARIABLE = "ULTRAEP_TEST_FAULT"
DISAGREEING_TOKENS = [(9,), (2, 3, 40)]  # on each tensor-parallel rank
PAIR_SECONDS = 1e-5


class Faults:
    """vLLM imports this module to find this class, and that plants the fault."""


def unhooked_layer():
    from ultraep_vllm.executor.loading import Loading

    wrap(Loading, "adopt", lambda adopt, loading, layer: ".1." in layer.layer_name or adopt(loading, layer))


def unknown_tensor():
    from ultraep_vllm.executor.loading import Loading

    def add(adopt, loading, layer):
        layer.secret_scale = torch.arange(layer.local_num_experts + 2.0)
        adopt(loading, layer)

    wrap(Loading, "adopt", add)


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
    from ultraep_vllm.cpu.experts import TorchExperts
    from ultraep_vllm.runtime import tuning

    now = [0.0]

    def apply(original, kernel, **arguments):
        ids = arguments["topk_ids"]
        pairs = int((arguments["expert_map"][ids[ids >= 0].long()] >= 0).sum())
        now[0] += pairs * PAIR_SECONDS + (0 if kernel.moe_config.use_deepep_ht_kernels else 0.5)
        original(kernel, **arguments)

    def clocked(real, work, number):
        started, seconds = now[0], real(work, number=number)
        return now[0] - started or seconds

    wrap(TorchExperts, "apply", apply)
    wrap(tuning.timeit, "timeit", clocked)


if VARIABLE in os.environ:
    globals()[os.environ[VARIABLE]]()
