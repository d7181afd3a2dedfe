"""The ways in which the plugin reaches into vLLM. Each fails at start if the name that it needs is gone."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ultraep_vllm.runtime.errors import BalancerError
from ultraep_vllm.supported import SUPPORTED_VLLM


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise BalancerError(
                f"this build of vLLM has no {getattr(owner, '__name__', type(owner).__name__)}.{name}, which "
                f"--moe-balancer needs: install the official vllm=={SUPPORTED_VLLM}.*"
            )


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `owner.name(...)` is `wrapper(original, ...)`."""
    require(owner, name)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(owner, type) and isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)


def after_import(modules: Sequence[str], callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with each of `modules` whose import has not yet begun, as soon as that import ends."""

    class Finder:
        def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name in modules else None
            if spec is not None:
                wrap(spec.loader, "exec_module", then_call)
            return spec

    def then_call(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        callback(module)

    sys.meta_path.insert(0, Finder())
