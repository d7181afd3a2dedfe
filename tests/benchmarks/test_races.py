import numpy as np
import pytest

from benchmarks.races import shared_expert
from benchmarks.races.runners import rivals_ahead, shares_of_bound
from benchmarks.races.traffic import Race
from benchmarks.workloads import DATA


def test_on_even_loads_only_a_needless_plan_loses(tmp_path):
    (tmp_path / "granite").mkdir()
    np.save(tmp_path / "granite/even.npy", np.full((1, 2, 32), 1000))
    shares = shares_of_bound(Race("granite", 8, 4, 0, 4000), tmp_path)
    assert [shares[name] for name in ("no balancing", "EPLB", "ours")] == [1] * 3
    assert shares["UltraEP"] == pytest.approx(4000 / (4000 + 681))


@pytest.mark.parametrize("tokens", [8192, 65536])
def test_we_beat_vllms_eplb_on_granites_requests(tokens):
    shares = shares_of_bound(Race("granite", 8, 8, 8, tokens), DATA)
    assert shares["no balancing"] < shares["EPLB"] < shares["ours"] <= 1
    assert shares["EPLB"] < shares["ours, no prefetch"] != shares["ours"]
    # At 8,192 tokens, the layout from the kept batches leaves the prefetch nothing to gain.
    assert shares["ours, no prefetch"] < shares["ours"] + (0.002 if tokens == 8192 else 0)


@pytest.mark.parametrize("tokens", [16, 256, 512])
def test_redundant_experts_do_not_slow_granites_small_batches(tokens):
    race = Race("granite", 8, 8, 8, tokens, is_thinned=True)
    assert (race.loads(DATA)[1].sum(2) == tokens * race.top_k).all()
    shares = shares_of_bound(race, DATA)
    assert rivals_ahead(shares) == []
    assert rivals_ahead(shares | {"ours": 0.5}) == ["no balancing", "EPLB"]


def test_kept_batches_help_on_requests_that_the_history_has_not_seen():
    shares = shares_of_bound(Race("granite", 8, 8, 8, 2048, is_thinned=True, is_held_out=True), DATA)
    assert shares["ours"] > 1.02 * max(shares["ours, totals only"], shares["EPLB"])


def test_a_decode_instance_gains_from_its_lower_threshold():
    usual, decode = (shares_of_bound(Race("granite", 16, 8, 0, 2048, is_decode), DATA) for is_decode in (False, True))
    assert decode["ours"] > 1.05 * max(usual["ours"], decode["EPLB"])


def test_with_a_shared_expert_we_beat_eplb_with_waterfill():
    shares = shared_expert.shares_of_bound(Race("granite", 8, 8, 0, 8192), DATA)
    assert shares["EPLB"] < shares["EPLB with Waterfill"] < shares["ours with Waterfill"] <= 1
