"""`--moe-balancer` and `--moe-balancer-config`, on the command line, in YAML and as keywords of `LLM(...)`.

This is imported and installed in the middle of vLLM's own import, so at its top it imports none of vLLM's modules.
"""

import argparse
import functools
import json
from collections.abc import Callable
from types import ModuleType
from typing import Any

import vllm

from ultraep_vllm.executor.choice import CONFIG_KEY, MODE_KEY, MODES, Choice, merged
from ultraep_vllm.executor.seams import wrap
from ultraep_vllm.runtime.errors import BalancerError
from ultraep_vllm.supported import mismatch


def install(module: ModuleType) -> None:
    if hasattr(module, "EngineArgs"):  # another version of vLLM may keep it elsewhere
        _install_once(module.EngineArgs)


@functools.cache
def _install_once(engine_args: type) -> None:
    for arguments in (engine_args, *engine_args.__subclasses__()):
        wrap(arguments, "__init__", _take_keywords)
    if mismatch(vllm.__version__):
        # Another version gets no patch that relies on how it works: only a command that fails anyway changes.
        wrap(argparse.ArgumentParser, "error", _explain_unknown_flag)
    else:
        wrap(engine_args, "add_cli_args", _add_flags)
        wrap(engine_args, "create_engine_config", _create_checked_config)


def _explain_unknown_flag(original: Callable[..., None], parser: argparse.ArgumentParser, message: str) -> None:
    original(parser, f"{message}. {mismatch(vllm.__version__)}" if "--moe-balancer" in message else message)


def _add_flags(original: Callable[..., argparse.ArgumentParser], *args: Any, **kwargs: Any) -> argparse.ArgumentParser:
    parser = original(*args, **kwargs)
    group = parser.add_argument_group("MoEBalancer", "Per-batch load balancing for expert parallelism (ultraep-vllm).")
    group.add_argument(
        "--moe-balancer",
        choices=MODES,
        type=str.lower,
        help="'ultraep' rebalances every MoE layer of every prefill batch. 'observe' measures and moves nothing.",
    )
    group.add_argument(
        "--moe-balancer-config",
        type=_parse_json,
        help='The balancer\'s settings as JSON, such as {"slots": 4}, or one by one: --moe-balancer-config.slots 4.',
    )

    def parse_and_merge(parse: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # After parsing, because a later --additional-config would overwrite the values, and here, because extra API
        # servers read the parsed arguments before they load any plugin.
        parsed, rest = parse(*args, **kwargs)
        try:
            parsed.additional_config = merged(parsed.additional_config, parsed.moe_balancer, parsed.moe_balancer_config)
        except ValueError as error:
            parser.error(str(error))
        return parsed, rest

    wrap(parser, "parse_known_args", parse_and_merge)
    return parser


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not JSON ({error}); write it as '{{\"slots\": 4}}'") from None


def _take_keywords(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    mode, settings = kwargs.pop(MODE_KEY, None), kwargs.pop(CONFIG_KEY, None)
    if mode is not None or settings is not None:
        kwargs["additional_config"] = merged(kwargs.get("additional_config"), mode, settings)
    if (problem := mismatch(vllm.__version__)) and Choice.read(kwargs.get("additional_config")):
        raise BalancerError(problem)
    original(*args, **kwargs)


def _create_checked_config(original: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
    choice = Choice.read(arguments.additional_config)
    if choice is None:
        return original(arguments, *args, **kwargs)
    from ultraep_vllm.executor import api, support

    api.install()
    if choice.mode == "none":
        return original(arguments, *args, **kwargs)
    with support.explaining_dense_models(arguments):
        config = original(arguments, *args, **kwargs)
    support.check(config, choice)
    return config
