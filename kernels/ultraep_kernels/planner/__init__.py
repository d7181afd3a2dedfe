"""Choose the replicas and quotas that finish a layer soonest."""

from ultraep_kernels.planner.entry import bind_plan, bind_plans, plan, scratch_for

__all__ = ["bind_plan", "bind_plans", "plan", "scratch_for"]
