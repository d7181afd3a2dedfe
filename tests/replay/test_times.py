"""Replay's times, against NVIDIA's measured kernels and its estimator of whole steps."""

import json
import sys

import numpy as np
import pytest

from scripts import fit_kernel_times
from ultraep_vllm.core.hardware import GPUS, MODELS, ModelShape
from ultraep_vllm.core.kernel_times import RATES_PATH, assumptions, kernel_time

QWEN = ("--model", "qwen3-235b", "--gpu", "h200", "--ranks", 8)


@pytest.fixture
def even_trace(tmp_path):
    """8,192 tokens over Qwen3-235B's experts."""
    np.save(tmp_path / "even.npy", np.full((1, 2, 128), 8192 * 8 // 128))
    return tmp_path / "even.npy"


@pytest.mark.parametrize(("system", "kernel"), [("h200_sxm", "fp8_block"), ("b200_sxm", "nvfp4")])
def test_the_stored_rates_are_the_fit_and_it_predicts_unseen_models(system, kernel):
    rows = fit_kernel_times.measured_rows(system, kernel)
    stored = json.loads(RATES_PATH.read_text())[f"{system} {kernel}"]
    assert fit_kernel_times.fit(rows)._asdict() == pytest.approx(stored, rel=0.02, abs=0.02)
    found = fit_kernel_times.errors_on_unseen_models(rows)
    for kind, max_median in (("even", 0.12), ("skewed", 0.15)):
        median, worst = found.error[found.kind == kind].abs().quantile([0.5, 0.9])
        assert median <= max_median
        assert worst <= 0.35


def test_a_layer_takes_what_was_measured(replay, even_trace):
    rows = fit_kernel_times.measured_rows("h200_sxm", "bf16").query(
        "hidden_size == 4096 and inter_size == 1536 and num_tokens == 8192 and moe_ep_size * moe_tp_size == 8"
    )
    policies = replay(even_trace, *QWEN)["policies"]
    for policy, kind in (("none", "even"), ("tensor_parallel", "tensor-parallel")):
        (measured,) = rows.seconds[rows.kind == kind]
        assert policies[policy]["modelled_layer_seconds"] == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("gpu", GPUS)
def test_every_weight_type_has_a_time_and_says_if_it_is_borrowed(gpu):
    for weight_type in ("bf16", "fp8", "fp8_block", "mxfp8", "nvfp4", "mxfp4", "int4", "int8"):
        model = ModelShape(1, 128, 8, 4096, 1536, 1e9, speed=4, weight_type=weight_type)
        assert 1e-9 < kernel_time(model, GPUS[gpu]).pair < 1e-6
        is_measured = weight_type in ("bf16", "fp8", "fp8_block") or (weight_type == "nvfp4" and "b" in gpu)
        assert (assumptions(model, GPUS[gpu]) == []) == is_measured


def test_the_whole_step_adds_up_with_and_without_the_estimator(replay, even_trace, monkeypatch):
    estimated = replay(even_trace, *QWEN, "--prompt-tokens", 16384)
    monkeypatch.setitem(sys.modules, "aiconfigurator_core.sdk", None)
    rough = replay(even_trace, *QWEN, "--prompt-tokens", 16384)
    assert (estimated["step_model"], rough["step_model"]) == ("aiconfigurator", "assumed rates")
    assert any("ultraep-vllm[estimator]" in note for note in rough["notes"])

    none = estimated["policies"]["none"]
    step_seconds = 8192 / none["modelled_prefill_tokens_per_second"]
    assert none["modelled_ttft_seconds"] == pytest.approx(2 * step_seconds)  # The prompt takes two batches.
    assert 0.3 < 94 * none["modelled_layer_seconds"] / step_seconds < 0.7
    for name in ("modelled_prefill_tokens_per_second", "modelled_decode_tokens_per_second"):
        assert 0.5 < rough["policies"]["none"][name] / none[name] < 2

    # Eight ranks split the four KV heads, so each holds a quarter of a token's cache.
    ours = estimated["policies"]["ultraep"]
    assert ours["kv_cache_tokens_given_up"] == ours["slot_bytes"] * 4 // MODELS["qwen3-235b"].kv_bytes_per_token > 0
