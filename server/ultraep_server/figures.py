"""Converts a report's sums and settings to the figures that the routes, the metrics and the log all show."""

from ultraep_server.schemas import Figures, Measured, Settings, SlowRank, SmallFigures
from ultraep_vllm.common.arrays import FloatArray, Int64Array
from ultraep_vllm.common.report import Report, ServerInfo, SmallBatchTotals, Totals
from ultraep_vllm.common.samples import Estimate
from ultraep_vllm.common.timings import Timings


def compute_figures(info: ServerInfo, totals: Totals, layers: slice = slice(None)) -> Figures:
    """The combined figures of the layers in a slice of `info.layers`."""
    num_layer_batches = int(totals.batches[layers].sum())  # A batch counts once for each of its layers.
    num_by_table = int(totals.by_table[layers].sum())

    def mean_imbalance(sums: FloatArray) -> float:
        return max(1.0, float(sums[layers].sum()) / max(num_layer_batches, 1))

    before = mean_imbalance(totals.imbalance_before)
    by_layout = mean_imbalance(totals.imbalance_layout)
    planned = mean_imbalance(totals.imbalance_planned)
    after = mean_imbalance(totals.imbalance_after)

    # Rounding must not make the imbalance between domains exceed the imbalance between ranks.
    between_before = min(before, mean_imbalance(totals.between_before))
    between_planned = min(planned, mean_imbalance(totals.between_planned))
    between_after = min(after, mean_imbalance(totals.between_after))

    num_on_demand = int(totals.copies_after[layers].sum())
    num_prefetched = int(totals.prefetches_after[layers].sum())
    num_copies = num_on_demand + num_prefetched
    num_planned_copies = int(totals.copies[layers].sum() + totals.prefetches[layers].sum())

    # These times are in units of one token-expert pair.
    time_before, time_by_layout, time_planned = totals.times[layers].sum(0).tolist()
    time_after = float(totals.time_after[layers].sum())
    pair_seconds = info.settings.costs.pair_seconds

    return Figures(
        batches=int(totals.batches[layers].max(initial=0)),
        load=int(totals.expert_load[layers].sum()),
        imbalance_before=before,
        imbalance_layout=by_layout,
        imbalance_after=after,
        imbalance_planned=planned,
        imbalance_between_domains=between_after,
        imbalance_between_domains_before=between_before,
        imbalance_between_domains_planned=between_planned,
        imbalance_within_before=before / between_before,
        imbalance_within_after=after / between_after,
        imbalance_within_planned=planned / between_planned,
        copies=num_copies,
        prefetched_copies=num_prefetched,
        exposed_copies=num_on_demand,
        planned_copies=num_planned_copies,
        streamed_bytes=num_copies * info.expert_bytes,
        planned_bytes=num_planned_copies * info.expert_bytes,
        by_plan=num_layer_batches - num_by_table,
        by_table=num_by_table,
        by_table_share=num_by_table / max(num_layer_batches, 1),
        left_alone=int(totals.left_alone[layers].sum()),
        modelled_expert_seconds=time_before * pair_seconds,
        modelled_saved_seconds=(time_before - time_after) * pair_seconds,
        modelled_layout_saved_seconds=(time_before - time_by_layout) * pair_seconds,
        modelled_per_batch_saved_seconds=(time_by_layout - time_after) * pair_seconds,
        modelled_planned_saved_seconds=(time_before - time_planned) * pair_seconds,
    )


def small_batch_figures(current: SmallBatchTotals, previous: SmallBatchTotals) -> SmallFigures:
    """The figures of the small batches that were counted between two reports."""
    load_before = current.rank_before - previous.rank_before
    load_served = current.rank_served - previous.rank_served
    total_load = int(load_served.sum())
    if total_load == 0:
        return SmallFigures(load=0, imbalance_before=1.0, imbalance_after=1.0)

    def imbalance(load: Int64Array) -> float:
        num_ranks: int = load.shape[1]
        return int(load.max(1).sum()) * num_ranks / total_load

    return SmallFigures(
        load=total_load, imbalance_before=imbalance(load_before), imbalance_after=imbalance(load_served)
    )


def measured_figures(report: Report, time_range: str) -> Measured:
    timings = report.timings.get(time_range)
    if timings is None or not timings.step_seconds:
        return Measured()
    saved, saved_low, saved_high = _shares(timings, timings.saved_seconds)
    per_batch, per_batch_low, per_batch_high = _shares(timings, timings.per_batch_saved_seconds)
    return Measured(
        steps=timings.num_steps,
        step_seconds=timings.step_seconds / timings.num_steps,
        rank_speed=timings.rank_speed,
        time_imbalance=timings.time_imbalance,
        saved_share=saved,
        saved_share_low=saved_low,
        saved_share_high=saved_high,
        layout_saved_share=timings.share_of_step(timings.layout_saved_seconds),
        per_batch_saved_share=per_batch,
        per_batch_saved_share_low=per_batch_low,
        per_batch_saved_share_high=per_batch_high,
        balanced_time_share=timings.balanced_seconds / timings.step_seconds,
        trials=timings.trials.size,
    )


def _shares(timings: Timings, seconds: Estimate | None) -> list[float | None]:
    return [None] * 3 if seconds is None else [timings.share_of_step(each) for each in seconds]


def public_settings(info: ServerInfo) -> Settings:
    """The server's settings, under the names that the routes and the metrics give them."""
    settings = info.settings
    costs = settings.costs
    return Settings(
        model=info.model,
        mode=info.mode,
        device=info.device,
        ranks=settings.num_ranks,
        domains=settings.num_domains,
        slots=settings.num_slots,
        experts=info.num_experts,
        top_k=settings.top_k,
        expert_bytes=info.expert_bytes,
        copy_cost=costs.copy,
        load_seconds=costs.pair_seconds,
        read_cost=costs.read,
        plan_cost=costs.plan,
        plan_fixed_cost=costs.plan_fixed,
        shared_per_load=costs.shared_per_load,
        shared_min_load=costs.shared_min_load,
        prefetch_window=costs.window,
        prefetch_window_per_load=costs.window_per_load,
        min_tokens=settings.min_tokens,
        route=settings.route,
        always_plans=settings.route == "plan",
        prefetch=settings.prefetch,
        relay=costs.relay,
        timeout=info.timeout,
        memory_bytes=info.memory_bytes,
        overridden=list(info.overridden),
        redundant=settings.num_redundant,
        mover=info.mover,
        first_layout=info.first_layout,
        expert_kernels=list(info.expert_kernels),
        waterfill=info.waterfill,
        adapt=settings.adapts,
        control=settings.has_control,
        slow_ranks=[SlowRank(rank=rank, speed=speed) for rank, speed in enumerate(settings.rank_speed) if speed < 1],
    )
