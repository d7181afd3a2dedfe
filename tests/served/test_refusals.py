"""A setup that cannot be balanced stops the start, and says why."""

import re

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from testbed.serving import SMALL, balanced, refusal, tiny
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.plugin import register

EP = ("-tp", 2, "--enable-expert-parallel")


def configure(model, *flags):
    """What `vllm serve` does before it starts a process: parse the flags, and build the engine's configuration."""
    register()
    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    parsed = parser.parse_args([str(word) for word in (model, *SMALL, "--moe-balancer", "ultraep", *flags)])
    parsed.model = parsed.model_tag
    AsyncEngineArgs.from_cli_args(parsed).create_engine_config()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"slots": 0}', "'slots' must be a whole number from 1 to 8"),
        ('{"slot": 2}', "did you mean 'slots'"),
        ("{slots", "not JSON"),
    ],
)
def test_the_parser_refuses(settings, message, capsys):
    with pytest.raises(SystemExit):
        configure(tiny().path, *EP, "--moe-balancer-config", settings)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--enable-expert-parallel",), "one rank has no other"),
        (("-tp", 2), "add --enable-expert-parallel"),
        ((*EP, "--moe-balancer-config", '{"placement": "absent.json"}'), "cannot read the placement absent.json"),
        ((*EP, "--expert-placement-strategy", "round_robin"), "round_robin does not work with it"),
        ((*EP, "--moe-balancer-config.waterfill", "true"), "'waterfill' needs an all-to-all"),
        ((*EP, "--cpu-offload-gb", 1), "--cpu-offload-gb does not work with it"),
        ((*EP, "--weight-transfer-config", '{"backend": "sparse_disk"}'), "(use nccl, ipc or sparse_nccl)"),
    ],
)
def test_the_configuration_is_refused(flags, message):
    with pytest.raises(BalancerError, match=re.escape(message)):
        configure(tiny().path, *flags)


def test_a_dense_model():
    """This refusal also comes from the configuration. It stands for the others in stopping a real server."""
    assert "is a dense model" in refusal(balanced(tiny("dense").path, "-tp", 2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_tokens": 513}, "none would be balanced"),
        ({"kernels": "triton"}, "start the process with TRITON_INTERPRET=1"),
    ],
)
def test_a_worker_refuses(settings, message):
    assert message in refusal(balanced(tiny().path, "-tp", 2, settings=settings))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unhooked_layer", "could not hook 1 of 3 MoE layers"),
        ("unknown_tensor", "per-expert tensor 'secret_scale' that the balancer does not know"),
        ("own_kernel_for_decoding", "bypassed the balancer in every MoE layer"),
        ("little_memory", "too little shared memory"),
    ],
)
def test_a_fault_in_a_worker(fault, message):
    extension = "--worker-extension-cls", "testbed.faults.Faults"
    assert message in refusal(balanced(tiny().path, "-tp", 2, *extension, env={"ULTRAEP_TEST_FAULT": fault}))
