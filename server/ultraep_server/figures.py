"""From sums to the figures that people read."""

from ultraep_server.schemas import Figures
from ultraep_vllm.report import Setup, Totals


def figures(setup: Setup, totals: Totals, layers: slice = slice(None)) -> Figures:
    """The figures of the layers in a slice of `setup.layers`, taken together."""
    plans = max(int(totals.batches[layers].sum()), 1)
    before = max(1.0, float(totals.imbalance_before[layers].sum()) / plans)
    planned = max(1.0, float(totals.imbalance_planned[layers].sum()) / plans)
    between = min(planned, max(1.0, float(totals.imbalance_between[layers].sum()) / plans))
    exposed, prefetched = int(totals.copies[layers].sum()), int(totals.prefetches[layers].sum())
    busiest_before = int(totals.busiest_before[layers].sum())
    planned_time = int(totals.busiest_planned[layers].sum()) + setup.copy_cost * float(totals.rounds[layers].sum())
    saved_seconds = (busiest_before - planned_time) * setup.load_seconds
    applied = setup.mode == "ultraep"
    return Figures(
        batches=int(totals.batches[layers].max(initial=0)),
        load=int(totals.expert_load[layers].sum()),
        imbalance_before=before,
        imbalance_after=planned if applied else before,
        imbalance_planned=planned,
        imbalance_between_domains=between,
        imbalance_within_before=before / between,
        imbalance_within_after=(planned if applied else before) / between,
        imbalance_within_planned=planned / between,
        copies=exposed + prefetched if applied else 0,
        prefetched_copies=prefetched if applied else 0,
        exposed_copies=exposed if applied else 0,
        planned_copies=exposed + prefetched,
        streamed_bytes=(exposed + prefetched) * setup.expert_bytes if applied else 0,
        planned_bytes=(exposed + prefetched) * setup.expert_bytes,
        left_alone=int(totals.left_alone[layers].sum()),
        modelled_expert_seconds=busiest_before * setup.load_seconds,
        modelled_saved_seconds=saved_seconds if applied else 0.0,
        modelled_planned_saved_seconds=saved_seconds,
    )


def log_line(setup: Setup, totals: Totals, skipped_small: int) -> str | None:
    """One line about `totals`, or None if they are empty."""
    seen = figures(setup, totals)
    skipped = f"{skipped_small} batches under {setup.min_tokens} tokens skipped"
    if not seen.batches:
        return f"UltraEP: no prefill batches, {skipped}" if skipped_small else None
    share = seen.modelled_planned_saved_seconds / (seen.modelled_expert_seconds or 1.0)
    if setup.mode == "ultraep":
        effect = (
            f"imbalance {seen.imbalance_before:.3f} -> {seen.imbalance_after:.3f}, "
            f"{seen.copies} copies ({seen.streamed_bytes / 2**20:.1f} MiB), saved"
        )
    else:
        effect = f"imbalance {seen.imbalance_before:.3f}; balancing would reach {seen.imbalance_planned:.3f} and save"
    line = f"UltraEP: {seen.batches} prefill batches, {effect} {share:.1%} of expert time (modelled), {skipped}"
    return f"{line}; {seen.imbalance_between_domains:.3f} between domains" if setup.domains > 1 else line
