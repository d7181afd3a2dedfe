"""The warnings and notes that say where a replay's figures may mislead."""

from ultraep_vllm.replay.comparison import Comparison
from ultraep_vllm.replay.deployment import Deployment
from ultraep_vllm.replay.inputs import known_top_k
from ultraep_vllm.replay.options import ALL_GATHER, DEEP_EP
from ultraep_vllm.replay.policies import EPLB_FIRST_STEP
from ultraep_vllm.traces import Trace


def add_caveats(
    trace: Trace, deployment: Deployment, comparison: Comparison, *, is_fitted: bool, is_too_short: bool
) -> None:
    settings = deployment.settings
    if is_fitted:
        trace.warnings.append(
            "The trace is one step, so every layout is fitted to the same data that judges it, which flatters "
            "layouts. If it is a run's total, give --tokens, and another run as --history."
        )
    if settings.costs.copy == 0:
        trace.warnings.append("Copies are free in these figures, which flatters the balancer: give --model or --costs.")
    if is_too_short:
        remedy = "The recommendation is from its second half, with every policy arranged for the first."
        trace.warnings.append(
            f"The trace is too short for the tables to be fair to EPLB, which first rearranges at step "
            f"{EPLB_FIRST_STEP}. {remedy if trace.num_steps > 1 else 'Give --history.'}"
        )
    if len(comparison.judged_steps) < trace.num_steps:
        trace.notes.append(
            f"Sampled {len(comparison.judged_steps):,} of the {trace.num_steps:,} steps, in short runs. All steps "
            "count for the layouts. To simulate them all, give --all-steps."
        )
    if deployment.model and settings.num_domains > 1 and deployment.all2all_backend == ALL_GATHER:
        trace.notes.append(f"vLLM's default all-gather is slow between hosts: try --all2all-backend {DEEP_EP}.")

    ours = comparison.totals["ultraep"]
    if ours.num_planned < ours.num_samples:
        unit = "tokens" if known_top_k(trace, deployment.model) else "pairs"
        route_to_ending = {
            "plan": ".",
            "auto": ", and wherever a plan would not pay.",
            "table": ", and above, as its server did.",
        }
        ending = route_to_ending[settings.route]
        trace.notes.append(f"A layer takes the table, and no plan, under {settings.min_tokens:,} {unit}{ending}")
