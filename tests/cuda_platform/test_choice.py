"""vLLM's own choice of expert kernel, with the balancer and without."""

import contextlib
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from testbed.cuda_platform.choice import WE_REFUSE, chosen_kernels
from testbed.cuda_platform.models import tiny_model
from tests.cuda_platform.kernels import BALANCED, SETUPS, SWAPPING, expected_kernels
from ultraep_vllm import plugin as executor


def platform_and_plugins():
    from vllm.platforms import current_platform

    calls = [entry_point.cache_info().misses for entry_point in (executor.register, executor.register_early)]
    return type(current_platform).__name__, f"sm_{current_platform.get_device_capability().to_int()}", calls


def test_vllm_finds_its_cuda_platform_and_loads_our_plugins(machine):
    assert machine.run(platform_and_plugins) == [("NvmlCudaPlatform", machine.gpu, [1, 1])]


@pytest.mark.parametrize("setup", SETUPS)
def test_the_kernel_without_the_balancer_and_with_it(machine, models, setup):
    stock, ours = (
        chosen_kernels(machine, [[model, *SETUPS[setup], *flag] for model in models.values()])
        for flag in ((), SWAPPING)
    )
    found = {
        name: tuple(answer.split(":")[0] for answer in both) for name, *both in zip(models, stock, ours, strict=True)
    }
    assert found == expected_kernels(machine.gpu, setup)


def test_observing_never_changes_the_kernel(machine, models):
    lines = [[model, *SETUPS["tp"], "--moe-balancer", "observe"] for model in models.values()]
    stock = {name: kernel for name, (kernel, _) in expected_kernels(machine.gpu, "tp").items()}
    assert dict(zip(models, chosen_kernels(machine, lines, load=False), strict=True)) == stock


@pytest.mark.parametrize(
    ("gpu", "model", "backend", "kernel"),
    [
        ("sm_100", "nvfp4", "flashinfer_cutedsl", "FlashInferCuteDSLExperts"),
    ],
)
def test_a_backend_that_cannot_be_balanced_is_refused_before_loading(machines, models, gpu, model, backend, kernel):
    line = [models[model], *SETUPS["tp"], *BALANCED]
    refusal, advised = chosen_kernels(machines[gpu], [[*line, "--moe-backend", backend], line], load=False)
    assert re.match(f"{WE_REFUSE}: the expert kernel {kernel} .*: drop --moe-backend", refusal)
    assert "refuses" not in advised


@pytest.mark.parametrize("setup", ["tp", "v2"])
def test_an_odd_number_of_slots_is_refused_for_trt_llms_kernels_and_no_other(machines, models, setup):
    lines = [[model, *SETUPS[setup], *SWAPPING, "--moe-balancer-config.slots", 1] for model in models.values()]
    expected = {name: ours for name, (_, ours) in expected_kernels("sm_100", setup).items()}
    for name, found in zip(models, chosen_kernels(machines["sm_100"], lines, load=False), strict=True):
        if expected[name].startswith("TrtLlm"):
            reason = "takes a multiple of 4 experts in all, and with slots each of the 2 ranks has 5: set 'slots' to 2"
            assert found == f"{WE_REFUSE}: {expected[name]} {reason}"
        elif "refuses" not in expected[name]:
            assert found == expected[name]


def experts_in_all(command_lines):
    from testbed.cuda_platform import layers

    counts = []
    for arguments in command_lines:
        with layers.built(arguments) as (_, (layer, *_)):
            layers.load(layer)
            counts.append(layer.moe_config.num_experts)
    return counts


def test_the_default_slots_are_fitted_to_trt_llms_kernels(machines, tmp_path):
    line = [tiny_model(tmp_path, "nvfp4", num_experts=10), *SETUPS["tp"], *BALANCED]
    lines = [line, [*line, "--moe-backend", "marlin"]]
    assert machines["sm_100"].run(experts_in_all, lines, ranks=2)[0] == [2 * (5 + 3), 2 * (5 + 2)]


def methods_that_name_no_kernel():
    from vllm.model_executor.layers import quantization
    from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

    for module in pkgutil.walk_packages(quantization.__path__, f"{quantization.__name__}."):
        if "MoEMethod" in Path(module.module_finder.find_spec(module.name).origin).read_text():
            with contextlib.suppress(ModuleNotFoundError):  # AMD's need its libraries
                importlib.import_module(module.name)

    def names_kernel_before_loading(method):
        steps = [vars(base).get(name) for base in method.__mro__ for name in ("__init__", "create_weights")]
        return any(inspect.isfunction(step) and "experts_cls" in step.__code__.co_names for step in steps)

    methods = [FusedMoEMethodBase]
    for method in methods:
        methods += method.__subclasses__()
    return {
        method.__name__
        for method in methods
        if method.__module__.startswith(quantization.__name__)
        and not (inspect.isabstract(method) or names_kernel_before_loading(method))
    }


def test_the_methods_outside_the_table_also_name_their_kernel_before_they_load(machines):
    not_for_us = {"ModelOptBlockQuantMoEMethod", "QuarkW4A8Fp8MoEMethod"}  # no expert parallelism, and AMD's
    assert machines["sm_100"].run(methods_that_name_no_kernel) == [not_for_us]
