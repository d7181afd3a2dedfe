"""Files with the layouts of public reports, and made-up numbers. Each is read right, or refused with its cause."""

import json
from pathlib import Path

import numpy as np
import pytest

from ultraep_vllm.cli.main import main

INPUTS = Path(__file__).with_name("inputs")
IDS = "--experts 16 --axes tokens,layers,top_k"


@pytest.fixture
def replay(capsys):
    def run(line):
        name, *options = line.split()
        status = main(["replay", str(INPUTS / name), "--ranks", "2", "--json", *options])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) | {"printed": output.err}

    return run


@pytest.mark.parametrize(
    ("line", "shape", "imbalance", "printed"),
    [
        (f"ids-int32.npy {IDS}", (1, 3, 16), 1.375, "20 tokens a step"),
        (f"ids-list.json {IDS}", (1, 3, 16), 1.375, "20 tokens a step"),
        ("unknown-count-column.csv", (1, 2, 4), 1.75, "Read 1 steps of 2 MoE layers and 4 experts"),
        ("row-per-pick.csv --experts 16", (4, 2, 16), 1.25, "columns ['slot', 'weight']"),
        ("index-column.csv --axes layers,experts", (1, 2, 4), 1.75, "Did not use"),
        ("numbered-header.csv --axes layers,experts", (1, 2, 4), 1.75, "Took line 1"),
        ("labelled-rows.csv --axes layers,experts", (1, 2, 4), 1.75, "Did not use"),
        ("long-preamble.csv", (1, 2, 4), 1.75, "Copies are free"),
        ("time-column.csv --axes steps,experts", (2, 1, 4), 1.75, "columns ['time']"),
        ("sparse-columns.csv --experts 8", (1, 1, 8), 1.75, "4 of 8 experts have no load"),
        ("one-rank-only.json", (1, 2, 8), 2, "4 of 8 experts have no load in any layer"),
        ("tp-duplicates", (2, 2, 8), 5 / 3, "1,200 token-expert pairs"),
        ("cached-prefix.jsonl --ranks 4 --experts 64", (4, 2, 64), 1.726, "65 tokens a step"),
        ("comment-line.csv", (2, 2, 8), 1.014, "Read 2 steps"),
        ("zero-expert-ids.jsonl --experts 8", (1, 2, 8), 1.288, "zero experts"),
    ],
)
def test_read(replay, line, shape, imbalance, printed):
    result = replay(line)
    assert (result["steps"], result["layers"], result["experts"]) == shape
    assert result["policies"]["none"]["imbalance"] == pytest.approx(imbalance, abs=6e-4)
    assert printed in result["printed"] + " ".join(result["notes"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ids-int32.npy --experts 16", "give --axes tokens,layers,top_k for ids\n"),
        ("ids-list.json --experts 16", "give --axes tokens,layers,top_k for ids\n"),
        ("ids-int32.npy --experts 16 --axes steps,layers,experts", "4 experts a layer, but --experts says 16"),
        ("two-count-columns.csv", "'count' and 'tokens'"),
        ("surplus-cell.csv", "line 2 has 5 values"),
        ("long-preamble.csv --axes steps,experts", "not --axes steps,experts"),
        ("placement-mask.npy", "where the experts stand"),
        ("two-domains.npy --axes tokens,layers,top_k", "one expert twice"),
        ("sglang-reply.json --experts 16", "give --model"),
        ("sglang-reply.json --model granite-1b", "not 24 layers of top-8"),
        ("damaged-header.npy", "truncated or damaged"),
        ("huge-items.npz", "the limit"),
        ("token-rows.txt", "each token's expert ids"),
        ("token-rows.txt --axes steps,experts", "each token's expert ids"),
        ("ids-in-one-cell.csv", "each token's expert ids"),
        ("ids-in-one-cell.csv --axes steps,experts", "each token's expert ids"),
        ("ids-in-columns.csv", "each token's expert ids"),
        ("ids-in-columns.csv --experts 64", "each token's expert ids"),
    ],
)
def test_refused(replay, line, message):
    assert message in replay(line)


def test_ids_are_no_counts_under_the_header_of_counts(replay, tmp_path):
    (tmp_path / "ids.csv").write_text((INPUTS / "ids-in-columns.csv").read_text().replace("token", "step"))
    assert "each token's expert ids" in replay(str(tmp_path / "ids.csv"))


def test_sglangs_raw_ids_take_their_shape_from_the_model(replay, tmp_path):
    sizes = {
        "num_hidden_layers": 3,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "hidden_size": 8,
        "intermediate_size": 8,
    }
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    result = replay(f"sglang-reply.json --experts 16 --model {tmp_path}")
    assert (result["layers"], result["tokens_a_step"], result["policies"]["none"]["imbalance"]) == (3, 20, 1.375)


def test_ranks_that_saw_the_same_batch_give_one_ranks_figures(replay):
    whole, one = (
        replay(f"tp-duplicates{name} --copy-cost 800") for name in ("", "/expert_distribution_recorder_1.0_0.pt")
    )
    assert whole["policies"] == one["policies"]


def test_a_total_is_marked_as_fitted(replay):
    result = replay("one-step-total.pt --domain-size 1")
    assert np.round([policy["imbalance"] for policy in result["policies"].values()], 2).tolist() == [1.67, 1, 1, 1]
    assert (result["fitted"], "fitted to the same data" in result["printed"]) == (True, True)


def test_a_domain_that_is_not_the_bottleneck_costs_nothing(replay):
    policies = replay("two-domains.npy --ranks 4 --domain-size 2 --copy-cost 100")["policies"]
    assert policies["ultraep"]["modelled_expert_speedup"] >= 1
