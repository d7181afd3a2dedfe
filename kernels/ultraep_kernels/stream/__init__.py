"""Fill this rank's slots from the homes of their experts. `state` explains the relay between new replicas."""

from ultraep_kernels.stream.entry import PREFETCH_PROGRAMS, REPAIR_PROGRAMS, Fill, bind_stream
from ultraep_kernels.stream.state import Addresses, Bank

__all__ = ["PREFETCH_PROGRAMS", "REPAIR_PROGRAMS", "Addresses", "Bank", "Fill", "bind_stream"]
