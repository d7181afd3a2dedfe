"""Expert loads to plan for: a synthetic skew, and batches drawn from recordings of real models. Needs only numpy."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"


def zipf_loads(ranks: int, experts: int, imbalance: float, seed: int, tokens: int = 8192, top_k: int = 8) -> np.ndarray:
    """The load that each rank's tokens put on each expert, [ranks, experts], as in UltraEP's benchmark.

    Popularity falls by Zipf's law from rank to rank, steeply enough to give `imbalance`, and with exponent 4 among the
    experts of one rank.
    """
    rank, index = np.divmod(np.arange(experts), experts // ranks)

    def pick_chance(steepness: float) -> np.ndarray:
        popularity = 1 / ((rank + 1.0) ** steepness * (index + 1.0) ** 4)

        # A token picks an expert once at most, so the chances saturate; together they make top_k picks.
        def saturated(log_draws: float) -> np.ndarray:
            return np.asarray(-np.expm1(-np.exp(log_draws) * popularity))

        return saturated(_bisect(lambda log_draws: saturated(log_draws).sum() >= top_k, -20, 60))

    def skewed_enough(steepness: float) -> bool:
        return bool(np.bincount(rank, pick_chance(steepness)).max() >= imbalance * top_k / ranks)

    chance = pick_chance(_bisect(skewed_enough, 0, 8))
    return np.random.default_rng(seed).binomial(tokens, chance, (ranks, experts))


def drifting_loads(texts: Sequence[np.ndarray], requests: int, batches: int, seed: int) -> np.ndarray:
    """Loads [batches, layers, experts] of traffic whose mix of texts changes abruptly every eighth batch.

    `texts` holds one recording [requests, layers, experts] for each kind of text.
    """
    rng = np.random.default_rng(seed)
    loads = np.zeros((batches, *texts[0].shape[1:]), np.int64)
    for first in range(0, batches, 8):
        shares = rng.dirichlet([0.3] * len(texts))
        for load in loads[first : first + 8]:
            for kind in rng.choice(len(texts), requests, p=shares):
                load += texts[kind][rng.integers(len(texts[kind]))].astype(np.int64)
    return loads


def _bisect(reached: Callable[[float], bool], low: float, high: float) -> float:
    """The least value in [low, high] that is `reached`."""
    for _ in range(50):
        if reached(middle := (low + high) / 2):
            high = middle
        else:
            low = middle
    return high
