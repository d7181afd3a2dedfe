"""Every kernel compiles for sm_90, sm_100 and gfx942, at the shapes of large models."""

from pathlib import Path

import pytest
import torch

import ultraep_kernels
from testbed.compile import TARGETS, compile_launches, kernels_in
from ultraep_kernels import Plan, plan
from ultraep_kernels.planner import bind_plan
from ultraep_kernels.remap.choose import ChoiceInputs, bind_choose
from ultraep_kernels.remap.count import CountBuffers, bind_count
from ultraep_kernels.remap.lookup import bind_lookup, table_width
from ultraep_kernels.remap.mark import bind_mark
from ultraep_kernels.remap.reroute import bind_reroute
from ultraep_kernels.remap.split import bind_split
from ultraep_kernels.remap.waterfill import bind_waterfill
from ultraep_kernels.stopwatch import make_stopwatch
from ultraep_kernels.training.grouped_matmul import outer_sums
from ultraep_kernels.training.reduce import reduce
from ultraep_kernels.weight_copy import SlotBank, WeightAddresses, bind_weight_copy

NVIDIA_ONLY = {("stopwatch_kernel", "gfx942")}


def launch():
    triton = {"backend": "triton"}
    for num_ranks, num_static, num_slots in [(64, 4, 2), (8, 32, 4)]:
        num_experts = num_ranks * num_static
        ids = torch.zeros(8192, 8, dtype=torch.int64)
        is_padding = torch.zeros(8192, dtype=torch.bool)
        logical_to_home = torch.arange(num_experts).int()
        buffers = CountBuffers(num_experts, 1, num_ranks, ids.numel(), "cpu")
        planned = Plan.empty(num_ranks, num_slots)
        loads = buffers.summed[:2]
        bind_count(logical_to_home, buffers, **triton)(ids, is_padding)
        plan(loads[0], ranks=num_ranks, slots=num_slots, **triton)
        bind_plan(num_experts, planned, 1600, num_ranks, planned.slot_expert, out_load=loads[1], **triton)(loads[0])
        bind_plan(
            num_experts, planned, 1600, 8, planned.slot_expert, read_cost=222, handicaps=loads[1, :num_ranks], **triton
        )(loads[0])
        bind_reroute(logical_to_home, buffers, planned.slot_expert, planned.slot_quota, **triton)(
            ids, is_padding, ids, True
        )
        tables = torch.zeros(2, table_width(num_experts, num_ranks * (num_static + num_slots)), dtype=torch.int32)
        loads = tables.new_zeros(2, num_ranks, num_static + num_slots)
        lookup = bind_lookup(tables, loads, num_experts=num_experts, num_static=num_static, rank=1, **triton)
        lookup(ids, is_padding, ids, 1, 1, True)
        buffers = CountBuffers(num_experts, 1, num_ranks, ids.numel(), "cpu", num_ranks)
        redundant_to_home = tables.new_zeros(2, num_ranks)
        bind_split(redundant_to_home, tables.new_zeros(2, 2 * num_ranks), buffers, 222, 8, **triton)(1, True)
        reroute = bind_reroute(
            logical_to_home,
            buffers,
            planned.slot_expert,
            planned.slot_quota,
            redundant_to_home=redundant_to_home,
            **triton,
        )
        reroute(ids, is_padding, ids, True)
    waterfill = bind_waterfill(logical_to_home[:num_ranks], rank=1, top_k=8, num_local=36, num_shared=1, **triton)
    waterfill(ids, logical_to_home[:num_ranks])
    tables = tables.new_zeros(2, table_width(256, 8 * 37))
    layout = (tables.new_zeros(2, 256), tables.new_zeros(2, 2, 8))
    inputs = ChoiceInputs(*layout, tables.new_zeros(8), tables, tables[:, 0])
    choose = bind_choose(inputs, tables.new_zeros(2, 8, 37), num_static=33, num_local_experts=37, rank=1, **triton)
    choose(ids[:32], is_padding, ids[32:64], 1, 1, True, bind_mark(256, ids.device, **triton)(ids[:32]))
    make_stopwatch(torch.device("cpu"), **triton)
    table = torch.zeros(num_ranks, 4, dtype=torch.int64)
    reduce(planned.slot_expert, table[:, 0].clone(), out=torch.zeros(num_static, 2**16), rank=1, **triton)
    for dtype in (torch.bfloat16, torch.float32):
        outer_sums(*torch.zeros(2, 8, 2048, dtype=dtype), logical_to_home[:num_static], **triton)
    for flags in (None, table[:, 0].clone()):
        addresses = WeightAddresses(table, table, (2**24,) * 4, num_static)
        bank = SlotBank(num_ranks, num_slots, "cpu", flags)
        bind_weight_copy(addresses, bank, rank=1, layer=3, **triton)(planned.slot_expert, 16, None)


@pytest.fixture(scope="module")
def compiled():
    return compile_launches(launch)


def test_every_kernel_compiles_for_every_target(compiled):
    names = kernels_in(Path(ultraep_kernels.__file__).parent.rglob("*.py"))
    assert {(kernel.name, kernel.target) for kernel in compiled} | NVIDIA_ONLY == {
        (n, t) for n in names for t in TARGETS
    }


def test_no_kernel_spills(compiled):
    assert [kernel for kernel in compiled if kernel.spilled_bytes] == []


def test_the_copies_move_128_bits_at_a_time(compiled):
    copies = [kernel for kernel in compiled if kernel.name in ("weight_copy_kernel", "reduce_kernel")]
    assert [kernel.has_128_bit_loads_and_stores() for kernel in copies] == [True] * 3 * len(TARGETS)


def test_the_relay_has_a_system_wide_fence_on_nvidia(compiled):
    fenced = [kernel.target for kernel in compiled if "fence.acq_rel.sys" in kernel.assembly]
    assert fenced == ["sm_90", "sm_100"]
