"""The result as one HTML file that needs no network, with the dashboard's charts."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
from plotly import graph_objects, offline, subplots

from ultraep_vllm.replay import table
from ultraep_vllm.replay.comparison import NAMES, Summary

# Okabe and Ito's colours, which readers with any kind of colour blindness can tell apart.
_COLOURS = {"none": "#d55e00", "eplb": "#cc79a7", "ultraep": "#0072b2", "placement": "#009e73"}
_MOST_POINTS = 1000
_STYLE = (
    "body{font:15px/1.5 system-ui,sans-serif;max-width:1100px;margin:2rem auto;padding:0 1rem;color:#1c2530}"
    "h1{overflow-wrap:anywhere}table{border-collapse:collapse;display:block;overflow-x:auto}"
    "th,td{padding:.4rem .8rem;text-align:right;border-bottom:1px solid #d8dee6}tr>:first-child{text-align:left}"
)


def as_html(title: str, result: dict[str, Any], summaries: dict[str, Summary], layers: Sequence[int]) -> str:
    header, *rows = table.cells(result)
    lines = [_tags("th", header), *(_tags("td", row) for row in rows)]
    steps = np.array_split(np.arange(result["steps"]), min(result["steps"], _MOST_POINTS))
    over_time = {name: [part.mean() for part in np.array_split(s.by_step, len(steps))] for name, s in summaries.items()}
    by_layer = {name: s.imbalance_sum / np.maximum(s.plans, 1) for name, s in summaries.items()}
    charts = {
        "Imbalance over time": _lines("step", [part[0] for part in steps], over_time),
        "Imbalance by layer": _lines("layer", layers, by_layer),
        "Load by layer and rank, over the mean": _heat_maps(summaries, layers),
    }
    sections = []
    for name, chart in charts.items():
        chart.update_layout(template="plotly_white", margin={"l": 50, "r": 10, "t": 30, "b": 40})
        drawn = chart.to_html(
            full_html=False, include_plotlyjs=False, default_height=400, config={"displayModeBar": False}
        )
        sections.append(f"<h2>{name}</h2>{drawn}")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><script>{offline.get_plotlyjs()}</script>"
        f"<h1>{escape(title)}</h1><p>{table.heading(result)}</p><table><tr>{'<tr>'.join(lines)}</table>"
        f"{_tags('p', table.remarks(result))}{''.join(sections)}</html>"
    )


def _tags(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _lines(axis: str, x: Sequence[int], series: dict[str, Any]) -> Any:
    lines = [graph_objects.Scatter(x=x, y=y, name=NAMES[name], line_color=_COLOURS[name]) for name, y in series.items()]
    return graph_objects.Figure(lines, {"xaxis_title": axis, "legend": {"orientation": "h", "y": 1.1}})


def _heat_maps(summaries: dict[str, Summary], layers: Sequence[int]) -> Any:
    chart = subplots.make_subplots(1, len(summaries), shared_yaxes=True, subplot_titles=list(NAMES.values()))
    for column, summary in enumerate(summaries.values(), 1):
        load = summary.rank_load / np.maximum(summary.rank_load.mean(1, keepdims=True), 1e-9)
        chart.add_heatmap(z=load, y=layers, coloraxis="coloraxis", row=1, col=column)
    chart.update_xaxes(title="rank")
    return chart.update_layout(coloraxis={"colorscale": "RdBu_r", "cmin": 0, "cmax": 2}, yaxis_title="layer")
