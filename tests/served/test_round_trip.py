"""Serve, download the trace, replay it, place, and serve again."""

import json

import pytest

from tests.support.answers import assert_same_answers
from tests.support.serving import STRICT, assert_balanced_answers, balanced, refusal, tiny
from ultraep_vllm.cli import main


def test_the_round_trip(tmp_path, capsys):
    model, trace, placement = (
        tiny("qwen3_moe", experts=16, top_k=4),
        str(tmp_path / "trace"),
        str(tmp_path / "placement"),
    )
    settings = STRICT | {"domain_size": 2, "copy_cost": 20, "rehome": False}

    def serve_and_replay(settings):
        with balanced(model.path, "-tp", 4, settings=settings) as server:
            for expected in model.references * 2:
                assert_same_answers(server, [expected])
            stats, advice = server.stats(), server.get("placement").json()
            (tmp_path / "trace").write_bytes(server.get("trace").content)
        capsys.readouterr()
        assert main(["replay", trace, "--json"]) == 0
        policies = json.loads(capsys.readouterr().out)["policies"]
        assert policies["none"]["imbalance"] == pytest.approx(stats["imbalance_before"], abs=1e-5)
        assert policies["ultraep"]["imbalance"] == pytest.approx(stats["imbalance_after"], abs=1e-5)
        assert policies["ultraep"]["copies"] * stats["batches"] * 3 == pytest.approx(stats["copies"])
        return stats, advice

    stats, advice = serve_and_replay(settings)
    assert advice["pays"]
    assert main(["place", trace, "-o", placement]) == 0
    placed, _ = serve_and_replay(settings | {"placement": placement})
    assert placed["imbalance_between_domains"] < 1.1 < stats["imbalance_between_domains"]
    assert "the placement is for 4 ranks, not 2" in refusal(
        balanced(model.path, "-tp", 2, settings={"placement": placement})
    )


def test_a_placement_reaches_every_pipeline_stage(tmp_path):
    """gpt-oss loads its experts by slices, whatever vLLM's expert map says."""
    model, home = tiny("gpt_oss"), [[1, 1, 1, 0, 1, 0, 0, 0], [0, 0, 1, 0, 0, 1, 1, 1], [1, 0, 1, 1, 1, 0, 0, 0]]
    (tmp_path / "placement").write_text(json.dumps({"home": home}))
    with balanced(
        model.path, "-tp", 2, "-pp", 2, settings=STRICT | {"placement": str(tmp_path / "placement")}
    ) as server:
        assert_balanced_answers(server, model.references)
        assert [server.get(f"layers/{layer}").json()["expert_home"] for layer in range(3)] == home
