"""Fit the model of an expert kernel's time to measurements: `python -m scripts.fit_kernel_times [--write]`.

The measurements are NVIDIA's, of vLLM's kernels. They come with the package aiconfigurator-core (Apache-2.0).
A row is the time of one MoE layer on one rank that sees the whole batch.

This prints the errors on models that are left out of the fit. With `--write`, it replaces core/kernel_rates.json.
"""

import argparse
import json
from collections.abc import Iterator
from importlib import resources
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from ultraep_vllm.common.arrays import FloatArray
from ultraep_vllm.core.hardware import GPUS, MATRICES_PER_EXPERT, MXFP4_BYTES
from ultraep_vllm.core.kernel_times import RATES_PATH, KernelRates

_TABLE = "systems/data/{system}/moe/vllm/0.24.0/moe_perf.parquet"
# Our name of each kernel, with the tables' name and the bytes of a weight.
_KERNELS = {
    "bf16": ("bfloat16", 2),
    "fp8": ("fp8", 1),
    "fp8_block": ("fp8_block", 1),
    "nvfp4": ("nvfp4", 4.5 / 8),
    "mxfp4": ("w4a16_mxfp4", MXFP4_BYTES),
    "mxfp4_mxfp8": ("w4a8_mxfp4_mxfp8", MXFP4_BYTES),
    "int4": ("int4_wo", 4.5 / 8),
}
_MODEL = ["hidden_size", "inter_size", "num_experts", "topk"]
_SETUP = [*_MODEL, "moe_ep_size", "moe_tp_size", "num_tokens", "distribution"]
_FIRST_GUESS = np.array(KernelRates(fixed=30, token_value=1, routed_value=1, pair_value=1, flop=1, weight_byte=0.3))
_MIN_MODELS_TO_LEAVE_ONE_OUT = 5
_SKEWED_DRAWS = 16

_EVEN = "distribution == 'balanced'"
_LARGE = "num_tokens in (1024, 2048, 4096, 8192, 16384)"
_EXPERT_PARALLEL = "moe_tp_size == 1 and moe_ep_size in (4, 8, 16)"
_TENSOR_PARALLEL = "moe_ep_size == 1 and moe_tp_size in (4, 8)"
# The fit sees the first two kinds of rows only.
_KIND_TO_QUERY = {
    "even": f"{_EVEN} and {_LARGE} and {_EXPERT_PARALLEL}",
    "tensor-parallel": f"{_EVEN} and {_LARGE} and {_TENSOR_PARALLEL}",
    "skewed": f"not {_EVEN} and {_LARGE} and {_EXPERT_PARALLEL}",
    "decoding": f"{_EVEN} and num_tokens in (128, 256, 512) and {_EXPERT_PARALLEL}",
}


def measured_rows(system: str, kernel: str) -> pd.DataFrame:
    """The fastest kernel's time in each setup, with the setup's `kind` and the `bytes_per_weight`."""
    dtype, bytes_per_weight = _KERNELS[kernel]
    table = pd.read_parquet(str(resources.files("aiconfigurator_core") / _TABLE.format(system=system)))
    table = table[(table.moe_dtype == dtype) & (table.num_experts >= 64)]
    if kernel == "mxfp4":
        table = table[~table.kernel_source.str.contains("marlin")]  # The rest are of gpt-oss's own kernel.
    # DeepSeek-V3's even rows are slower than its skewed ones, which suggests a fault in their collection.
    table = table.query(f"not ({_EVEN} and hidden_size == 7168 and num_experts == 256)")
    table = table.groupby(_SETUP).latency.min().reset_index()
    rows = pd.concat([table.query(query).assign(kind=kind) for kind, query in _KIND_TO_QUERY.items()])
    return rows.assign(seconds=rows.latency / 1e3, bytes_per_weight=bytes_per_weight).reset_index(drop=True)


def modelled_seconds(rates: KernelRates, row: Any, expert_loads: FloatArray | None = None) -> Any:
    """row: one row, or whole columns. expert_loads: [draws, the rank's experts]. By default all are equal."""
    num_weights = MATRICES_PER_EXPERT * row.hidden_size * row.inter_size / row.moe_tp_size
    time = rates.for_expert(row.hidden_size, num_weights, row.bytes_per_weight, row.topk)
    num_pairs = row.num_tokens * row.topk
    if expert_loads is None:
        experts = time.expert_seconds(num_pairs / row.num_experts) * row.num_experts / row.moe_ep_size
    else:
        experts = time.expert_seconds(expert_loads).sum(1).mean()
    return time.common_seconds(num_pairs) + experts


def fit(rows: pd.DataFrame) -> KernelRates:
    columns = _columns(rows[rows.kind.isin(("even", "tensor-parallel"))])

    def residuals(values: FloatArray) -> FloatArray:
        errors = np.log(modelled_seconds(KernelRates(*values), columns) / columns.seconds)
        # One model's rows cannot tell all rates apart, so a weak pull settles those that are left free.
        return np.append(errors, 0.01 * (values / _FIRST_GUESS - 1))

    result = least_squares(
        residuals, _FIRST_GUESS, bounds=(0, np.inf), x_scale=_FIRST_GUESS, loss="soft_l1", f_scale=0.1
    )
    return KernelRates(*result.x.round(3).tolist())


def errors(rates: KernelRates, rows: pd.DataFrame) -> pd.DataFrame:
    """Each row's `kind`, and its `error` as a share of the measured time."""
    modelled = modelled_seconds(rates, _columns(rows))
    for index, row in enumerate(rows.itertuples()):
        if row.kind == "skewed":
            modelled[index] = modelled_seconds(rates, row, _busiest_ranks_loads(row))
    return rows[["kind"]].assign(error=modelled / rows.seconds - 1)


def errors_on_unseen_models(rows: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([errors(fit(rows.drop(unseen.index)), unseen) for _, unseen in rows.groupby(_MODEL)])


def all_tables() -> Iterator[tuple[str, str, pd.DataFrame]]:
    for system in sorted({gpu.measured_as for gpu in GPUS.values()}):
        for kernel in _KERNELS:
            rows = measured_rows(system, kernel)
            if (rows.kind == "even").any():
                yield system, kernel, rows


def _columns(rows: pd.DataFrame) -> SimpleNamespace:
    return SimpleNamespace(**{name: rows[name].to_numpy() for name in rows})


def _busiest_ranks_loads(row: Any) -> FloatArray:
    """[draws, experts]. The tables lack a skewed row's loads, so this draws others from the same power law."""
    exponent = 1 - float(row.distribution.removeprefix("power_law_"))
    uniform = np.random.default_rng(0).random((_SKEWED_DRAWS, row.num_experts))
    loads = (1 + uniform * ((0.8 * row.num_tokens) ** exponent - 1)) ** (1 / exponent)
    for _ in range(8):  # No expert gets a token twice, and what it loses goes to the others.
        loads = np.minimum(loads / loads.sum(1, keepdims=True) * row.num_tokens * row.topk, row.num_tokens)
    by_rank = loads.round().reshape(_SKEWED_DRAWS, row.moe_ep_size, -1)
    return np.asarray(by_rank[np.arange(_SKEWED_DRAWS), by_rank.sum(2).argmax(1)])


def _print_row(title: str, found: pd.DataFrame) -> None:
    cells = []
    for kind in _KIND_TO_QUERY:
        error = found.error[found.kind == kind]
        median, worst = error.abs().quantile([0.5, 0.9])
        cells.append(f"{median:.0%} / {worst:.0%} ({error.median():+.0%})")
    print(f"| {title} | {len(found):,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    print("The error at the median / at the 90th percentile (and the median with its sign).")
    print(f"| GPU and kernel | rows | {' | '.join(_KIND_TO_QUERY)} |")
    name_to_rates = {}
    unseen = []
    for system, kernel, rows in all_tables():
        rates = fit(rows)
        num_models = rows[rows.kind == "even"].groupby(_MODEL).ngroups
        name_to_rates[f"{system} {kernel}"] = rates
        if num_models >= _MIN_MODELS_TO_LEAVE_ONE_OUT:
            unseen.append(errors_on_unseen_models(rows))
            _print_row(f"{system} {kernel}", unseen[-1])
        else:
            _print_row(f"{system} {kernel}: none of its {num_models} models left out", errors(rates, rows))
    _print_row("All that were left out", pd.concat(unseen))
    if args.write:
        lines = [f"  {json.dumps(name)}: {json.dumps(rates._asdict())}" for name, rates in name_to_rates.items()]
        RATES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
