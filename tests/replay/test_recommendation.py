"""Each policy's schedule, what may be recommended, and replays of no trace or of a sample."""

import re
import shlex
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from ultraep_vllm.cli.main import main
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.hardware import GPUS, MODELS
from ultraep_vllm.core.layout import linear_homes
from ultraep_vllm.replay import eplb_support, sampling
from ultraep_vllm.replay.deployment import Deployment
from ultraep_vllm.replay.policies import EplbPolicy
from ultraep_vllm.replay.recommendation import recommend
from ultraep_vllm.replay.result import PolicyFigures

VLLM = Path(find_spec("vllm").origin).parent


def advice(speedups, model, ranks=8, recorded_model=None):
    policies = {
        name: PolicyFigures(1, 1, 0, 0, 0, None, None, None, None, speedup)
        for name, speedup in ({"none": 1, "placement": 1} | speedups).items()
    }
    deployment = Deployment(MODELS.get(model), GPUS["h200"], ResolvedSettings(ranks, 2, min(ranks, 8)))
    return recommend(
        policies, deployment, num_experts=32, eplb_redundant=0, given_model=model, recorded_model=recorded_model
    )


def test_eplb_rearranges_when_vllm_does_and_for_its_window():
    config = (VLLM / "config/parallel.py").read_text()
    assert re.findall(r"(?:window_size|step_interval): int = Field\(default=(\d+)", config) == ["1000", "3000"]
    # Were the steps before the second window to count, the second layout would suit them.
    loads = np.array([[500, 500, 0, 0]] * 750 + [[5000, 5000, 0, 0]] * 2000 + [[500, 0, 0, 500]] * 1001, np.int32)
    policy = EplbPolicy(ResolvedSettings(2, 1, 2), linear_homes(1, 4, 2), None, None)
    imbalance = policy.run(loads[:, None]).imbalance[:, 0]
    assert imbalance[[0, 749, 750, 3750]].tolist() == [2, 2, 1, 1]
    assert (imbalance[2750:3750] == imbalance[2750]).all()


def test_a_short_trace_says_so_and_is_judged_with_eplb_arranged(replay, tmp_path):
    np.save(tmp_path / "trace.npy", [[[500, 500, 0, 0]]] * 20)
    result = replay(tmp_path / "trace.npy", "--ranks", 2, "--copy-cost", 10)
    assert result["too_short"]
    assert "too short" in " ".join(result["notes"])
    assert (result["redundant"], result["eplb_redundant"]) == (0, 0)
    assert result["policies"]["eplb"]["modelled_expert_speedup"] == 1
    assert result["recommendation"]["settled_speedups"]["eplb"] == 2
    assert result["recommendation"]["over_eplb"] == pytest.approx(1, abs=0.02)


def test_a_sample_gives_the_figures_of_all_steps(replay, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    loads = random.lognormal(7, 0.8, (2, 16)) * random.lognormal(0, 0.2, (1500, 2, 16))
    np.save(tmp_path / "trace.npy", loads.astype(int))
    monkeypatch.setattr(sampling, "_MAX_WORK", 8000)
    flags = tmp_path / "trace.npy", "--ranks", 4, "--domain-size", 2, "--copy-cost", 100
    sampled, whole = replay(*flags), replay(*flags, "--all-steps")
    assert (sampled["simulated_steps"], whole["simulated_steps"], whole["too_short"]) == (186, 1500, False)
    assert any("Sampled 186 of the 1,500 steps" in note for note in sampled["notes"])
    for name, figures in whole["policies"].items():
        assert sampled["policies"][name]["imbalance"] == pytest.approx(figures["imbalance"], abs=0.03)
    assert whole["policies"]["eplb"]["imbalance"] < whole["policies"]["none"]["imbalance"] - 0.05


def test_eplb_is_recommended_only_where_it_works():
    best = {"eplb": 1.3, "ultraep": 1.2}
    tied = {"eplb": 1.2, "ultraep": 1.2}
    assert [advice(speedups, "qwen3-30b").policy for speedups in (best, tied)] == ["eplb", "eplb"]
    assert [advice(speedups, None).policy for speedups in (best, tied)] == ["eplb", "ultraep"]
    assert advice(best, None, recorded_model="some/model").policy == "ultraep"
    for model in ("gpt-oss-120b", "granite-1b"):
        assert advice(best, model).policy == "ultraep"
        assert "does not move the experts" in advice(best, model).text
    assert "int4" in eplb_support.why_eplb_cannot_serve(replace(MODELS["deepseek-v3"], weight_type="int4"))


def test_the_list_of_eplbs_models_is_vllms():
    name_to_bases = {}
    for path in [*VLLM.glob("model_executor/models/**/*.py"), *VLLM.glob("models/**/*.py")]:
        for name, bases in re.findall(r"(?ms)^class (\w+)\((.*?)\):", path.read_text()):
            name_to_bases.setdefault(name, set()).update(re.findall(r"\w+", bases))
    classes = {"MixtureOfExperts"}
    while subclasses := {name for name, bases in name_to_bases.items() if bases & classes} - classes:
        classes |= subclasses
    registry = (VLLM / "model_executor/models/registry.py").read_text()
    entries = re.findall(r'"(\w+)": \(\s*"[\w.]+",\s*"(\w+)",?\s*\)', registry)
    supported = {architecture for architecture, name in entries if name in classes}
    drafts_and_others = {name for name in supported if re.search("MTP|Eagle|Model$|Transformers|OCR", name)}
    wrappers = {"KimiK25ForConditionalGeneration"}
    assert supported - drafts_and_others == eplb_support.ARCHITECTURES - wrappers


def test_the_command_is_whole():
    ours = {"eplb": 1, "ultraep": 1.2}
    flags = "--enable-expert-parallel --moe-balancer ultraep"
    assert advice(ours, "qwen3-30b").command == f"vllm serve Qwen/Qwen3-30B-A3B --tensor-parallel-size 8 {flags}"
    assert advice(ours, "deepseek-v3").command == f"vllm serve deepseek-ai/DeepSeek-V3 --data-parallel-size 8 {flags}"
    assert "-size 16 --data-parallel-size-local 8 --data-parallel-backend ray" in advice(ours, "qwen3-30b", 16).command
    assert shlex.split(advice(ours, None, recorded_model="a; b").command)[2] == "a; b"
    split = advice(ours | {"tensor_parallel": 1.2}, "qwen3-30b")
    assert split.command.endswith("--tensor-parallel-size 8 --no-enable-expert-parallel")


def test_experts_are_split_only_within_a_domain_and_between_blocks():
    def can_split(model, ranks, **changes):
        settings = ResolvedSettings(ranks, 2, min(ranks, 8))
        return Deployment(replace(MODELS[model], **changes), GPUS["h200"], settings).can_split_experts

    assert [can_split("qwen3-235b", ranks) for ranks in (1, 8, 16)] == [False, True, False]
    assert [can_split("qwen3-235b", ranks, weight_type="fp8_block") for ranks in (4, 8)] == [True, False]


def test_without_a_trace_the_answer_is_for_a_range(replay, capsys):
    flags = "--model", "glm-4.5", "--gpu", "h200", "--tokens", 8192
    scenarios = replay(*flags, "--imbalance", 1.05, 1.8)["scenarios"]
    assert [scenario["imbalance"] for scenario in scenarios] == pytest.approx([1.05, 1.8], abs=0.02)
    low, high = (scenario["policies"]["ultraep"]["modelled_prefill_speedup"] for scenario in scenarios)
    assert 0.99 < low < 1.03 < high < 1.4
    assert scenarios[1]["recommendation"]["policy"] == "tensor_parallel"
    assert main(["replay", *map(str, flags)]) == 0
    assert re.search(r"an imbalance from 1\.1\d to 1\.[78]\d", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a trace, or --model"),
        (["trace.npy", "--imbalance", 2], "only one of them"),
        (["--model", "granite-1b", "--imbalance", 0.5], "1 or more"),
        (["--model", "granite-1b", "--ranks", 0], "--ranks must be"),
        (["--model", "granite-1b", "--tokens", 0], "--tokens must be"),
        (["--model", "granite-1b", "--prompt-tokens", 0], "--prompt-tokens must be"),
        (["--model", "granite-1b", "--history", "trace.npy"], "need a trace"),
    ],
)
def test_bad_arguments_get_one_line(capsys, words, message):
    assert main(["replay", *map(str, words)]) == 1
    assert message in capsys.readouterr().err
