"""Decode steps in the full graphs of vLLM's real GPU worker, on ranks that must agree before they choose copies."""

import pytest
import torch

from testbed import gpu
from testbed.cuda_platform.models import EXPERTS, LAYERS
from testbed.gpu.torch_cuda import enqueue
from testbed.gpu.torch_streams import spend
from tests.cuda_platform.test_worker import COMMON
from ultraep_vllm.balancer import calibration, tuning
from ultraep_vllm.vllm_compat.patching import wrap

READ, STEPS = 100, 12
# Each rank holds every expert, so the choice has the most to gain.
FLAGS = *COMMON, "--enable-eplb", "--eplb-config.num_redundant_experts", EXPERTS, "--eplb-config.use_async", "false"


def decode(arguments, agreement_cost):
    """The settings, and for each step: its replays, its sums of marks, its routers' ids and the rows that ran."""
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

    from testbed.cuda_platform import experts
    from testbed.cuda_platform.engine import Engine

    def timed_sum(all_reduce, communicator, tensor, *args):
        if (tensor.shape, tensor.dtype) == ((EXPERTS,), torch.float32):
            enqueue(lambda: (spend(agreement_cost * experts.PAIR_SECONDS), sums.append(1)))
        return all_reduce(communicator, tensor, *args)

    sums, replays, seen = [], [], []
    # Only tensor-parallel ranks may leave the choice of a communicator to vLLM.
    is_tensor_parallel = "-tp" in arguments
    wrap(CudaCommunicator if is_tensor_parallel else PyNcclCommunicator, "all_reduce", timed_sum)
    if not is_tensor_parallel:
        CudaCommunicator.all_reduce = None
    tuning._read_seconds = lambda *_: READ * experts.PAIR_SECONDS
    calibration.time_repeatedly = lambda group, work: tuning.time_once(torch.device("cuda"), work)
    engine = Engine(arguments)
    wrap(gpu.installed().queue, "replay", lambda replay, *args: replays.append(1) or replay(*args))
    for _ in range(2 if is_tensor_parallel else 1):
        engine.add_request(1, new_tokens=STEPS + 1)
    for _ in range(STEPS):
        for log in (sums, replays, experts.served):
            log.clear()
        engine.step()
        seen.append((len(replays), len(sums), experts.routed[-LAYERS:], [rows for _, rows in experts.served]))
    remapper = engine.worker.ultraep.balancers[0].remapper
    return remapper.recorder.settings, bool(remapper.forecasts.chooses_copies.any()), seen[-4:]


@pytest.mark.parametrize(("agreement_cost", "pays"), [(5, True), (READ, False)])
def test_a_graph_holds_the_agreement_only_if_its_measured_time_pays(machines, models, agreement_cost, pays):
    first, second = machines["sm_90"].run(decode, [models["bf16"], *FLAGS, "-tp", 2], agreement_cost, ranks=2)
    settings, has_chosen, steps = first
    assert settings == second[0]
    assert settings.costs.agreement == pytest.approx(agreement_cost)
    assert has_chosen == pays
    for (num_replays, num_sums, routed, rows), (*_, other_rows) in zip(steps, second[2], strict=True):
        assert (num_replays, num_sums) == (1, LAYERS * pays)
        for layer, ids in enumerate(routed):
            assert (rows[layer] + other_rows[layer]).tolist() == (1 + layer * EXPERTS + ids).tolist()


def test_engines_of_an_all_to_all_agree_in_their_graphs(machines, models):
    """On Blackwell, vLLM's default all-to-all is FlashInfer's."""
    for settings, has_chosen, steps in machines["sm_100"].run(decode, [models["bf16"], *FLAGS, "-dp", 2], 5, ranks=2):
        assert (settings.costs.agreement, has_chosen) == (pytest.approx(5), True)
        assert [step[:2] for step in steps] == [(1, LAYERS)] * len(steps)
