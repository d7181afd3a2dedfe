"""Choose the replicas and quotas that finish a layer soonest. To learn how, read `reference.py`."""

from ultraep_kernels.planner.entry import bind_plan, plan, scratch_for

__all__ = ["bind_plan", "plan", "scratch_for"]
