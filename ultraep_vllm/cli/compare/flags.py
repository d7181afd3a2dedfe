"""Turn the user's `vllm serve` flags into the flags of each server."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

# The names of the servers, in the output and in the logs.
STOCK = "stock"
EPLB = "eplb"
ULTRAEP = "ultraep"
NO_EP = "no-ep"  # It has no expert parallelism: every GPU holds a slice of every expert.

_EPLB_FLAGS = ("enable-eplb", "no-enable-eplb", "eplb-config")
_BALANCER_FLAGS = ("moe-balancer", "moe-balancer-config")
# Stock vLLM must get none of these.
_SERVER_SPECIFIC_FLAGS = _EPLB_FLAGS + _BALANCER_FLAGS
# The server without expert parallelism must not get these either.
_EXPERT_PARALLEL_FLAGS = (
    "enable-expert-parallel",
    "ep",
    "all2all-backend",
    "expert-placement-strategy",
    "enable-ep-weight-filter",
    "enable-elastic-ep",
)

_ADDRESS_FLAGS = ("host", "port", "uds", "api-key", "ssl-keyfile", "ssl-certfile")
_MULTI_HOST_FLAGS = ("nnodes", "n", "headless", "data-parallel-multi-port-external-lb")
# A flag's name ends before any "=" or ".". A negative number is a value, and not a flag.
_FLAG_NAME = re.compile(r"--?([A-Za-z][\w-]*)")


class _Flag(NamedTuple):
    name: str  # It has no leading dashes, and has dashes for underscores.
    words: list[str]  # The flag as the user typed it, and then its values.


def flags_by_server(words: Sequence[str]) -> dict[str, list[str]]:
    """Each server's flags, in the order in which the servers first start."""
    flags = _group_into_flags(words)
    for flag in flags:
        _check_flag(flag)

    shared_flags = [flag for flag in flags if flag.name not in _SERVER_SPECIFIC_FLAGS]
    # Without the prefix cache every round does the same work. The user's flags come later, so they override these.
    stock = ["--enable-expert-parallel", "--no-enable-prefix-caching", *_words_of(shared_flags)]
    no_ep = ["--no-enable-expert-parallel", "--no-enable-prefix-caching"]
    no_ep += _words_of(flag for flag in shared_flags if flag.name not in _EXPERT_PARALLEL_FLAGS)
    eplb = ["--enable-eplb", *_words_of(flag for flag in flags if flag.name == "eplb-config")]
    balancer = ["--moe-balancer", "ultraep", *_words_of(flag for flag in flags if flag.name == "moe-balancer")]
    balancer += _without_head_start([flag for flag in flags if flag.name == "moe-balancer-config"])
    if any(flag.name in ("enable-eplb", "eplb-config") for flag in flags):
        # The balancer's server then gets EPLB's flags too, so that both have the same redundant experts.
        balancer += eplb
    return {STOCK: stock, EPLB: stock + eplb, ULTRAEP: stock + balancer, NO_EP: no_ep}


def _without_head_start(settings: Sequence[_Flag]) -> list[str]:
    """The balancer's settings, with the saved load history off."""
    # In vLLM's parser a single setting replaces a whole JSON object, so the user's form must be kept.
    if not settings or any("." in flag.words[0].partition("=")[0] for flag in settings):
        return [*_words_of(settings), "--moe-balancer-config.history", "false"]
    words = settings[-1].words
    text = words[-1] if len(words) > 1 else words[0].partition("=")[2]
    try:
        return ["--moe-balancer-config", json.dumps({**json.loads(text), "history": False})]
    except (ValueError, TypeError):
        raise ValueError(f'--moe-balancer-config must be a JSON object such as {{"slots": 4}}, got {text!r}') from None


def _group_into_flags(words: Sequence[str]) -> list[_Flag]:
    flags = []
    for word in words:
        match = _FLAG_NAME.match(word)
        if match:
            flags.append(_Flag(match[1].replace("_", "-"), [word]))
        elif flags:
            flags[-1].words.append(word)
        else:
            raise ValueError(f"{word!r} belongs to no flag: give the model first, and then vllm serve's flags")
    return flags


def _words_of(flags: Iterable[_Flag]) -> list[str]:
    return [word for flag in flags for word in flag.words]


def _check_flag(flag: _Flag) -> None:
    as_typed = flag.words[0]
    if flag.name in _ADDRESS_FLAGS:
        raise ValueError(f"drop {as_typed}: each server gets a free port on loopback and a key of its own")
    if flag.name in _MULTI_HOST_FLAGS:
        raise ValueError(f"drop {as_typed}: servers are started on this host only; for several, use Ray")
    if flag.name == "disable-log-stats":
        raise ValueError(f"drop {as_typed}: the warm-up counts steps in vLLM's metrics")
    if flag.name == "config":
        _check_config_file(flag.words[-1].removeprefix("--config="))


def _check_config_file(path: str) -> None:
    """All servers read the file of `--config`, so it may hold no setting that is for only some of them."""
    try:
        settings = yaml.safe_load(Path(path).read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {error}") from None
    if not isinstance(settings, dict):
        return  # vLLM reports that itself.
    for name in settings:
        if str(name).replace("_", "-") in _SERVER_SPECIFIC_FLAGS:
            raise ValueError(f"{path} would give '{name}' to all servers: move it to the command line")
