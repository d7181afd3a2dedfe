"""The choice between a Triton kernel and its CPU implementation."""

import os
from typing import Literal

import torch

from ultraep_kernels.support.triton_import import triton

Backend = Literal["triton", "twin"]  # "twin" is the CPU implementation.


def uses_triton(device: torch.device, backend: Backend | None) -> bool:
    """By default, a GPU runs the Triton kernel and a CPU runs the CPU implementation."""
    on_cpu = device.type == "cpu"
    if backend is None:
        return not on_cpu
    if backend not in ("triton", "twin"):
        raise ValueError(f"backend must be 'triton' or 'twin', got {backend!r}")
    if backend == "twin" and not on_cpu:
        raise ValueError(f"backend 'twin' runs on a CPU, but the tensors are on {device}: move them, or use 'triton'")
    if backend == "triton" and on_cpu and not _triton_runs_on_cpu():
        raise ValueError("Triton runs on a CPU only in its interpreter: start the process with TRITON_INTERPRET=1")
    return backend == "triton"


def compiled_for() -> str | None:
    """Triton's name for the kind of GPU, such as "cuda". None if its interpreter runs the kernels."""
    if triton.knobs.runtime.interpret:
        return None
    return str(triton.runtime.driver.active.get_current_target().backend)


def _triton_runs_on_cpu() -> bool:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return True
    try:
        return bool(triton.runtime.driver.active.get_active_torch_device().type == "cpu")
    except RuntimeError:  # Triton found no driver at all.
        return False
