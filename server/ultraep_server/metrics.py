"""Prometheus metrics. Plain counters and gauges, because multiprocess mode drops custom collectors."""

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge

from ultraep_server.figures import figures
from ultraep_server.record import Record
from ultraep_vllm.report import Report, Setup, Totals

PREFIX = "vllm:ultraep_"
SETTINGS = ("mode", "device", "ranks", "domains", "slots", "copy_cost", "min_tokens", "prefetch")


class Metrics:
    """Use as `monitor.subscribe(Metrics().update)`, in one API server only: counters add up over processes.

    Make it after vLLM's `unregister_vllm_metrics`, which drops every metric whose name starts with `vllm:`.
    """

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, meaning, ("model_name", *labels), registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            labels = ("model_name", *labels)
            return Gauge(PREFIX + name, meaning, labels, registry=registry, multiprocess_mode="mostrecent")

        self._config = gauge("config_info", "The balancer's settings, as labels.", *SETTINGS)
        self._answered = gauge("snapshot_timestamp_seconds", "When the engine last reported its counters.")
        self._batches = counter("batches", "Prefill batches.")
        self._skipped = counter("skipped_batches", "Batches that were not planned.", "reason")
        self._plans = counter("plans", "Plans: one for each layer of each prefill batch.", "layer")
        self._left_alone = counter("left_alone_plans", "Plans that moved no load, because no copy paid.")
        self._imbalance = counter(
            "imbalance_ratio", "Busiest rank's load over the mean, summed over plans.", "layer", "stage"
        )
        self._between = counter(
            "between_domains_imbalance_ratio", "Busiest domain's load over the mean, summed over plans."
        )
        self._rank_load = counter("rank_load_pairs", "Token-expert pairs, over all layers.", "rank", "stage")
        self._copies = counter("copies", "Replicas streamed.", "timing")
        self._streamed = counter("streamed_bytes", "Weights streamed into slots.")
        self._seconds = counter(
            "modelled_expert_seconds", "Modelled time of the busiest rank, exposed copies included.", "stage"
        )
        self._counted: Report | None = None

    def update(self, record: Record) -> None:
        setup, now = record.setup, record.report
        self._answered.labels(setup.model).set_to_current_time()
        counted, self._counted = self._counted, now
        if counted is None:
            self._config.labels(setup.model, *(getattr(setup, name) for name in SETTINGS)).set(1)
        if not setup.layers:
            return
        is_first, counted = counted is None, counted or record.start
        self._skipped.labels(setup.model, "small").inc(now.skipped_small - counted.skipped_small)
        # The first call makes every series, at 0 on an idle server, so that `rate` sees the first batches.
        if is_first or (now.totals.batches != counted.totals.batches).any():
            self._batches.labels(setup.model).inc(int(now.totals.batches.max() - counted.totals.batches.max()))
            self._count(setup, now.totals - counted.totals)

    def _count(self, setup: Setup, new: Totals) -> None:
        model, seen = setup.model, figures(setup, new)
        self._left_alone.labels(model).inc(seen.left_alone)
        self._copies.labels(model, "prefetched").inc(seen.prefetched_copies)
        self._copies.labels(model, "exposed").inc(seen.exposed_copies)
        self._streamed.labels(model).inc(seen.streamed_bytes)
        self._between.labels(model).inc(seen.imbalance_between_domains * int(new.batches.sum()))
        for layer, plans in zip(setup.layers, new.batches.tolist(), strict=True):
            self._plans.labels(model, layer).inc(plans)

        before = (new.imbalance_before, new.rank_before, 0.0)
        planned = (new.imbalance_planned, new.rank_planned, seen.modelled_planned_saved_seconds)
        stages = {"before": before, "after": planned if setup.mode == "ultraep" else before, "planned": planned}
        for stage, (imbalances, loads, saved_seconds) in stages.items():
            self._seconds.labels(model, stage).inc(seen.modelled_expert_seconds - saved_seconds)
            for layer, imbalance in zip(setup.layers, imbalances.tolist(), strict=True):
                self._imbalance.labels(model, layer, stage).inc(imbalance)
            for rank, load in enumerate(loads.sum(axis=0).tolist()):
                self._rank_load.labels(model, rank, stage).inc(load)
