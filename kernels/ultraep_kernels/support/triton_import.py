"""Triton, or a placeholder for it on macOS and Windows, where `ultraep replay` runs only the CPU implementations.

The placeholder has just what a module needs to define its kernels, and to size their buffers.
"""

from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING

__all__ = ["globaltimer", "tl", "triton"]


class _Constexpr(int):
    @property
    def value(self) -> int:
        return int(self)


class _MissingKernel:
    """It stands for `triton.jit`, with or without arguments, and for the kernel that this gives."""

    def __call__(self, *_args: object, **_keywords: object) -> "_MissingKernel":
        return self

    def __getattr__(self, name: str) -> object:
        raise AttributeError(f"a kernel's {name} needs Triton, which is not installed")

    def __getitem__(self, _grid: object) -> object:
        raise ModuleNotFoundError("a GPU's kernel needs Triton, which is not installed")


def _next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


if TYPE_CHECKING or find_spec("triton") is not None:
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import globaltimer
else:
    triton = SimpleNamespace(jit=_MissingKernel(), JITFunction=_MissingKernel, next_power_of_2=_next_power_of_2)
    tl = SimpleNamespace(constexpr=_Constexpr, tensor=object, dtype=object)
    globaltimer = None
