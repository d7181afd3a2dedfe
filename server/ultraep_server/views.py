"""Builds the replies from a record. `index` is a layer's place in `setup.layers`, not its number."""

import numpy as np

from ultraep_server.figures import as_served, figures, small_figures
from ultraep_server.record import Record
from ultraep_server.schemas import (
    History,
    HotExpert,
    LayerLoads,
    LayerStats,
    Plan,
    RankLoads,
    RankShare,
    Rearrangement,
    Replica,
    Settings,
    Stats,
    Window,
)
from ultraep_vllm.report import Counts, Table

HOT_EXPERTS = 8


def stats(record: Record, window: Window) -> Stats:
    setup, report, totals = record.setup, record.report, record.totals_in(window)
    before = totals.rank_before
    layers = []
    for index, layer in enumerate(setup.layers):
        rank = int(before[index].argmax()) if before[index].any() else None
        at_rank = report.first_home[index] == rank
        expert = None if rank is None else int((totals.expert_load[index] * at_rank).argmax())
        layer_figures = figures(setup, totals, slice(index, index + 1))
        layers.append(LayerStats(layer=layer, busiest_rank=rank, hottest_expert=expert, **vars(layer_figures)))
    return Stats(
        window=window,
        skipped_small=report.skipped_small,
        small=small_figures(report.small, record.start.small),
        small_latest=record.small_latest,
        rearranged=report.rearranged,
        moved=report.moved,
        rearrangements=[Rearrangement(**vars(each)) for each in report.rearrangements],
        layers=layers,
        **{name: getattr(setup, name) for name in Settings.model_fields},
        **vars(figures(setup, totals)),
    )


def ranks(record: Record, window: Window) -> RankLoads:
    totals = record.totals_in(window)
    return RankLoads(
        window=window,
        layers=list(record.setup.layers),
        before=totals.rank_before.tolist(),
        layout=totals.rank_layout.tolist(),
        after=as_served(record.setup, totals.rank_layout, totals.rank_planned).tolist(),
        planned=totals.rank_planned.tolist(),
    )


def layer(record: Record, window: Window, index: int) -> LayerLoads:
    setup, totals = record.setup, record.totals_in(window)
    load, shed = totals.expert_load[index], totals.shed[index]
    replica_loads = record.recent.replica_loads(index, latest_only=window == "latest")
    standing = _standing_ranks(record.report.layout[index], setup.experts)
    return LayerLoads(
        window=window,
        layer=setup.layers[index],
        batches=int(totals.batches[index]),
        rank_before=totals.rank_before[index].tolist(),
        rank_layout=totals.rank_layout[index].tolist(),
        rank_home=(totals.rank_planned - totals.borrowed)[index].tolist(),
        rank_borrowed=totals.borrowed[index].tolist(),
        expert_home=record.report.home[index].tolist(),
        expert_standing=standing,
        expert_load=load.tolist(),
        expert_shed=shed.tolist(),
        hot_experts=[
            HotExpert(
                expert=expert,
                home=standing[expert][0],
                load=load[expert],
                shed=shed[expert],
                replicas=[
                    RankShare(rank=rank, load=replica_loads[expert, rank]) for rank in _largest(replica_loads[expert])
                ],
            )
            for expert in _largest(load)[:HOT_EXPERTS]
        ],
    )


def plan(record: Record, index: int) -> Plan | None:
    if not record.recent.batches:
        return None
    setup, batch, totals = record.setup, record.recent.batches[-1], record.recent.latest_totals
    experts, quotas, resident = (
        table[0, index].tolist()
        for table in (batch.in_slots(batch.expert), batch.in_slots(batch.pairs), batch.prefetched)
    )
    # The layout may have changed since, so take the batch's own.
    standing = _standing_ranks(batch.expert[0, index, :, : record.report.layout.shape[2]], setup.experts)
    return Plan(
        layer=setup.layers[index],
        batch=record.recent.numbers[-1],
        applied=setup.mode == "ultraep",
        by_table=bool(totals.by_table[index]),
        expert_load=totals.expert_load[index].tolist(),
        rank_before=totals.rank_before[index].tolist(),
        rank_layout=totals.rank_layout[index].tolist(),
        rank_planned=totals.rank_planned[index].tolist(),
        replicas=[
            Replica(
                expert=expert,
                home=standing[expert][0],
                standing=standing[expert],
                rank=rank,
                slot=slot,
                quota=quotas[rank][slot],
                prefetched=resident[rank][slot] == expert,
            )
            for rank in range(setup.ranks)
            for slot, expert in enumerate(experts[rank])
            if expert >= 0
        ],
    )


def history(record: Record) -> History:
    return History(points=list(record.points))


def most_uneven_index(record: Record, window: Window) -> int:
    totals = record.totals_in(window)
    return int((totals.imbalance_before / np.maximum(totals.batches, 1)).argmax())


def _standing_ranks(layout: Table, experts: int) -> list[list[int]]:
    """The rank of each standing copy of each expert, from one layer's `[ranks, standing]`."""
    found: list[list[int]] = [[] for _ in range(experts)]
    for rank, row in np.argwhere(layout >= 0).tolist():
        found[layout[rank, row]].append(rank)
    return found


def _largest(loads: Counts) -> list[int]:
    """The indices that have load, largest first."""
    return [int(index) for index in np.argsort(-loads, kind="stable") if loads[index]]
