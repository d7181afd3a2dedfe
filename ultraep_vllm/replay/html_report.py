"""A replay as one HTML page with charts, which needs no network. The page itself is `html_report.html`."""

import math
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
import numpy as np
from numpy.typing import ArrayLike
from plotly import graph_objects, offline

from ultraep_vllm.replay import text_report
from ultraep_vllm.replay.comparison import PolicyTotals
from ultraep_vllm.replay.policies import POLICY_TITLES
from ultraep_vllm.replay.runner import Replay

# These are Okabe and Ito's colours, which readers with any kind of colour blindness can tell apart.
_POLICY_COLOURS = {
    "none": "#d55e00",
    "eplb": "#cc79a7",
    "ultraep": "#0072b2",
    "placement": "#009e73",
    "tensor_parallel": "#e69f00",
}
# Each line is thinner than the one under it, so that policies with equal figures all show.
_POLICY_LINE_WIDTHS = {"none": 8, "eplb": 5.5, "ultraep": 3.5, "placement": 1.8, "tensor_parallel": 1}
_MAX_POINTS = 1000
_MIN_POINTS_WITHOUT_MARKERS = 3
_MAX_TICKS = 8
_CHART_HEIGHT = 400


def as_html(replay: Replay) -> str:
    result = replay.result
    by_layer = {name: totals.imbalance_by_layer for name, totals in replay.totals.items()}
    source = resources.files("ultraep_vllm.replay").joinpath("html_report.html").read_text("utf-8")
    # File names and a trace's metadata reach the page, so the template must escape its values.
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(
        name=replay.name,
        recommendation=result.recommendation.text,
        commands=text_report.command_lines(result),
        warnings=result.warnings,
        setup=text_report.setup_lines(result),
        tables=text_report.tables(result),
        footnotes=text_report.footnotes(result),
        plotly_js=offline.get_plotlyjs(),
        step_chart=_step_chart(replay),
        layer_chart=_line_chart("layer", replay.layers, by_layer),
        heat_maps={POLICY_TITLES[name]: _heat_map(totals, replay.layers) for name, totals in replay.totals.items()},
    )


def _step_chart(replay: Replay) -> str:
    """In a long trace, each point is the mean of several steps."""
    num_points = min(len(replay.steps), _MAX_POINTS)
    first_steps = [steps[0] for steps in np.array_split(replay.steps, num_points)]
    means = {}
    for name, totals in replay.totals.items():
        means[name] = [imbalances.mean() for imbalances in np.array_split(totals.imbalance_by_step, num_points)]
    return _line_chart("step", first_steps, means)


def _line_chart(x_title: str, x_values: Sequence[int], policy_to_values: Mapping[str, ArrayLike]) -> str:
    mode = "lines" if len(x_values) >= _MIN_POINTS_WITHOUT_MARKERS else "lines+markers"
    lines = []
    for name, values in policy_to_values.items():
        width = _POLICY_LINE_WIDTHS[name]
        line = graph_objects.Scatter(
            x=x_values,
            y=values,
            name=POLICY_TITLES[name],
            mode=mode,
            line={"color": _POLICY_COLOURS[name], "width": width},
            marker={"size": 2.5 * width},
        )
        lines.append(line)
    layout = {"xaxis": _integer_axis(x_title, x_values), "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"}}
    return _to_html(graph_objects.Figure(lines, layout))


def _heat_map(totals: PolicyTotals, layers: Sequence[int]) -> str:
    mean_load = np.maximum(totals.rank_load.mean(1, keepdims=True), 1e-9)
    heat_map = graph_objects.Heatmap(
        z=totals.rank_load / mean_load, y=layers, colorscale="RdBu_r", zmin=0, zmax=2, colorbar={"thickness": 10}
    )
    ranks = range(totals.rank_load.shape[1])
    layout = {"xaxis": _integer_axis("rank", ranks), "yaxis": _integer_axis("layer", layers)}
    return _to_html(graph_objects.Figure(heat_map, layout))


def _integer_axis(title: str, values: Sequence[int]) -> dict[str, object]:
    stride = math.ceil(len(values) / _MAX_TICKS)
    return {"title": title, "tickvals": list(values)[::stride], "tickformat": "d"}


def _to_html(figure: graph_objects.Figure) -> str:
    figure.update_layout(template="plotly_white", margin={"l": 50, "r": 10, "t": 10, "b": 40})
    html = figure.to_html(
        full_html=False, include_plotlyjs=False, default_height=_CHART_HEIGHT, config={"displayModeBar": False}
    )
    return str(html)
