"""The planner in Triton. Each module follows the twin's of the same name, which explains the method.

An attempt is one warp. Its tables are flat vectors in registers, and it reads one entry by a masked reduction.
"""

from ultraep_kernels.planner.kernel.bisection import bind_kernel, scratch_size

__all__ = ["bind_kernel", "scratch_size"]
