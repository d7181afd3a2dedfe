"""The forecasts that are in use, on the device and on the host, and the routes that follow from them."""

import numpy as np
import torch

from ultraep_vllm.balancer.forecast import CHOOSES_COPIES, IS_PLANNED, SOURCE_START, Forecast, RowFormat, reset_row
from ultraep_vllm.balancer.routes import Activity, BatchRoutes, Route, captured_route, plans_without_history, size_class
from ultraep_vllm.common.arrays import Int32Array
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.layout import LayoutState, upload

_CPU = torch.device("cpu")


class ForecastTables:
    """One forecast for each bucket. Every rank changes them alike, between the same two steps.

    `is_planned`, `chooses_copies`, `source`, `hints` and `tables` are the parts of the forecasts' rows on the device,
    each int32 [buckets, layers, ...]. They change in place, so CUDA graphs see the changes.
    """

    def __init__(self, state: LayoutState, max_pairs: int) -> None:
        row_format = RowFormat.of(state)
        self._layout_state = state
        self._row_format = row_format
        self._max_size_class = size_class(max_pairs)
        # No batch falls in this last bucket, so it never gets a forecast, and its tables follow the layout alone.
        self.layout_bucket = self._max_size_class + 2
        self._rows = state.logical_to_home.new_zeros(self.layout_bucket + 1, state.num_layers, row_format.width)
        self.is_planned = self._rows[..., IS_PLANNED]
        self.chooses_copies = self._rows[..., CHOOSES_COPIES]
        sources = self._rows[..., SOURCE_START : row_format.source_end]
        self.source = sources.unflatten(2, (row_format.num_ranks, row_format.num_slots))
        self.hints = self._rows[..., row_format.hints_start : row_format.hints_end]
        self.tables = self._rows[..., row_format.table_start : row_format.table_end]
        # Indexing a tensor takes microseconds, so the views are made once.
        self._bucket_rows = self._rows.unbind()
        self._corrections: dict[tuple[int, int], torch.Tensor] = {}  # Each is made when Waterfill first needs it.
        self._layer_rows = [(rows[0], rows[1:]) for rows in self._rows[..., SOURCE_START:].unbind(1)]
        self.no_source = np.full((row_format.num_ranks, row_format.num_slots), -1, np.int32)

        self.is_capturing = False  # `cuda_graphs.py` sets this.
        # One rank may replay a graph while another runs eagerly, and both must enter the same collectives. So a
        # bucket that any graph holds keeps one route, on every rank and outside graphs too.
        self.captured_routes: dict[int, Route] = {}

    def reset(self, settings: ResolvedSettings) -> None:
        """Drop every forecast, and follow these settings."""
        self._settings = settings
        self.activity = Activity.BALANCE
        device = self._layout_state.device
        by_table = Forecast.without_history(self._layout_state)
        by_plan = by_table.copy(device)
        by_plan.rows[:, IS_PLANNED] = 1
        # This one follows the layout. It is a copy, because the recorder may still be reading the others.
        self._without_history = by_table.copy(_CPU)
        self._first_large_bucket = self._bucket_of(settings.min_tokens)
        self._active = []
        self._routes = []
        for bucket, rows in enumerate(self._bucket_rows):
            is_large = self._first_large_bucket <= bucket < self.layout_bucket
            route = Route(bucket, is_large, is_planned=is_large and plans_without_history(bucket, settings))
            self._active.append(by_plan if route.is_planned else by_table)
            rows.copy_(self._active[bucket].tensor)
            self._routes.append([self.captured_routes.get(bucket, route)] * self._layout_state.num_layers)

    def set_activity(self, activity: Activity) -> None:
        """An eager batch then takes another route. A graph's route is fixed, so its bucket's rows change instead."""
        was_balancing = self.activity is Activity.BALANCE
        self.activity = activity
        for bucket in self.captured_routes:
            if was_balancing and activity is not Activity.BALANCE:
                self._bucket_rows[bucket].copy_(self._bucket_rows[self.layout_bucket])
            elif not was_balancing and activity is Activity.BALANCE:
                self.activate(bucket, self._active[bucket].copy(self._layout_state.device))

    def __getitem__(self, bucket: int) -> Forecast:
        return self._active[bucket]

    def as_on_device(self, bucket: int) -> Forecast:
        """A copy of the bucket's forecast, in which the rows of the layers that have moved since are reset."""
        forecast = self._active[bucket].copy(_CPU)
        forecast.update_from(self._without_history)
        return forecast

    def of_each_layer(self, routes: BatchRoutes, lag: int) -> Forecast:
        """Each layer's row in the bucket of the layer that is `lag` before it."""
        if len(routes.large_buckets) == 1:
            return self._active[routes.large_bucket]
        mixed = self.as_on_device(routes.large_bucket)
        for layer, route in routes.by_layer.items():
            if route.is_large and route.bucket != routes.large_bucket and layer + lag < len(mixed.rows):
                mixed.rows[layer + lag] = self._active[route.bucket].rows[layer + lag]
                mixed.version[layer + lag] = self._active[route.bucket].version[layer + lag]
        return mixed

    def source_on_host(self, bucket: int, layer: int) -> Int32Array:
        """The replicas to prefetch. In a bucket that a graph holds, these are always `source[bucket, layer]`."""
        forecast = self._active[bucket]
        has_moved = forecast.version[layer] != self._layout_state.layout.version[layer]
        return self.no_source if has_moved or self.activity is not Activity.BALANCE else forecast.source[layer]

    def bucket_in_effect(self, route: Route) -> int:
        """The bucket whose rows a batch with this route follows."""
        return self.layout_bucket if route.is_by_layout else route.bucket

    def waterfill_corrections(self, route: Route, layer: int) -> torch.Tensor:
        """int32 [ranks] on the device."""
        key = (self.bucket_in_effect(route), layer)
        if key not in self._corrections:
            self._corrections[key] = self._rows[key][self._row_format.hints_end : self._row_format.corrections_end]
        return self._corrections[key]

    def route(self, layer: int, num_tokens: int) -> Route:
        """The route for a batch of this many tokens over all ranks."""
        bucket = self._bucket_of(num_tokens)
        if bucket >= self._first_large_bucket and bucket not in self.captured_routes:
            if self.is_capturing:
                self.captured_routes[bucket] = captured_route(bucket, self._settings)
                self._routes[bucket] = [self.captured_routes[bucket]] * self._layout_state.num_layers
            elif self.activity is not Activity.BALANCE:
                return Route(bucket, is_large=True, is_planned=self.activity is Activity.OBSERVE, is_by_layout=True)
        return self._routes[bucket][layer]

    def activate(self, bucket: int, forecast: Forecast) -> None:
        """Use this forecast from the next step on."""
        forecast.update_from(self._without_history)
        self._active[bucket] = forecast
        if self.activity is Activity.BALANCE or bucket not in self.captured_routes:
            self._bucket_rows[bucket].copy_(forecast.tensor, non_blocking=True)
        if bucket >= self._first_large_bucket and bucket not in self.captured_routes:
            routes = [Route(bucket, is_large=True, is_planned=is_planned) for is_planned in (False, True)]
            self._routes[bucket] = [routes[is_planned] for is_planned in forecast.rows[:, IS_PLANNED].tolist()]

    def reset_layer(self, layer: int) -> None:
        """The layer's experts have moved, so its row starts anew in every bucket."""
        layout = self._layout_state.layout
        row = self._without_history.rows[layer]
        reset_row(row, self._row_format, layout.physical_to_logical[layer])
        self._without_history.version[layer] = layout.version[layer]
        in_first_bucket, in_other_buckets = self._layer_rows[layer]
        upload(row[SOURCE_START:], in_first_bucket)
        in_other_buckets.copy_(in_first_bucket)

    def _bucket_of(self, num_tokens: int) -> int:
        # Adding 1 keeps the batches on the two sides of `min_tokens` in different buckets.
        is_large = num_tokens >= self._settings.min_tokens
        return min(size_class(num_tokens * self._settings.top_k), self._max_size_class) + is_large
