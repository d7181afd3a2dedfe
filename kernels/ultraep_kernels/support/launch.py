"""Launch a Triton kernel directly. Triton's own dispatch inspects every argument, and takes longer than the launch."""

from collections.abc import Callable

import torch

from ultraep_kernels.support.triton_import import triton

Grid = tuple[int, int, int]
Stream = int | None  # A CUDA stream's handle, or None for torch's current stream.


class KernelLauncher:
    """A Triton kernel with all but its first few arguments fixed.

    The first call with each dtype of the first argument compiles the kernel. Nothing else about the varying arguments
    may matter to the compiler, so the kernel must name them in `do_not_specialize`.
    """

    def __init__(self, kernel: triton.JITFunction, num_warps: int, **fixed_args: object) -> None:
        self._kernel = kernel
        self._num_warps = num_warps
        self._fixed_args = fixed_args
        self._launch_by_dtype: dict[torch.dtype, Callable[..., None]] = {}

    def __call__(self, grid: Grid, stream: Stream, first_arg: torch.Tensor, *other_args: torch.Tensor | int) -> None:
        if first_arg.dtype not in self._launch_by_dtype:
            self._launch_by_dtype[first_arg.dtype] = self._compile(first_arg, *other_args)
        self._launch_by_dtype[first_arg.dtype](grid, stream, first_arg, *other_args)

    def _compile(self, *example_args: object) -> Callable[..., None]:
        kernel = self._kernel
        options = self._fixed_args | {"num_warps": self._num_warps}
        compiled = kernel.warmup(*example_args, grid=(1, 1, 1), **options)
        if compiled is None:  # Triton's interpreter compiles nothing, and has no streams.
            return lambda grid, _stream, *varying_args: kernel[grid](*varying_args, **options)
        varying_names = kernel.arg_names[: len(example_args)]
        fixed_names = kernel.arg_names[len(example_args) :]
        assert set(varying_names) <= set(kernel.do_not_specialize)

        run = compiled.run  # Reading this property loads the kernel, and so sets `compiled.function`.
        function = compiled.function
        metadata = compiled.packed_metadata
        fixed_args = tuple(_tensor_to_address(self._fixed_args[name]) for name in fixed_names)
        device = triton.runtime.driver.active.get_current_device()
        current_stream = triton.runtime.driver.active.get_current_stream

        def launch(grid: Grid, stream: Stream, *varying_args: object) -> None:
            if stream is None:
                stream = current_stream(device)
            # The three Nones are a profiler's launch metadata, and its hooks before and after the launch.
            run(*grid, stream, function, metadata, None, None, None, *varying_args, *fixed_args)

        return launch


def _tensor_to_address(value: object) -> object:
    """Given an address in place of a tensor, Triton's launcher does not ask the driver about it."""
    return value.data_ptr() if isinstance(value, torch.Tensor) else value
