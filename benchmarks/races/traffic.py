"""The list of races, and the loads that each is run on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ultraep_vllm.common.arrays import FloatArray, Int32Array
from ultraep_vllm.core.hardware import MODELS
from ultraep_vllm.core.history import NUM_KEPT_BATCHES
from ultraep_vllm.replay.inputs import EarlierLoad

NUM_BATCHES = 20
# Of a recording of totals, only one layer in this many is used, to keep the races short.
_LAYER_STRIDE = 3
# In a recording of requests, the mix of tasks is drawn anew after this many batches.
_BATCHES_PER_MIX = 4
# This parameter of the Dirichlet distribution gives mixes that are mostly one or two tasks.
_MIX_CONCENTRATION = 0.3
# A history is scaled to this many pairs in a layer, so that it amounts to many batches.
_HISTORY_PAIRS = 2**24
_HISTORY_PAIRS_PER_TASK = 2**22


class _Recording(NamedTuple):
    model: str
    file_names: list[str]


# docs/performance.md says where these files come from.
_TRAFFIC_TO_RECORDING = {
    "steady": _Recording("deepseek-v3", ["deepseek-v3.npy"]),
    "shifted": _Recording("deepseek-v3", ["deepseek-v3.npy", "deepseek-r1.npy"]),
    "decoding": _Recording("deepseek-v3", ["sglang-decode.json"]),
    "deepseek-v2-lite": _Recording("deepseek-v2-lite", ["deepseek-v2-lite"]),
    "granite": _Recording("granite-1b", ["granite"]),
}


@dataclass(frozen=True)
class Race:
    """One kind of traffic on one cluster, at one batch size."""

    traffic: str
    ranks: int
    domain_size: int
    redundant: int
    tokens: int  # In a batch, over all ranks.
    is_decode: bool = False  # The server can schedule no larger batch, as in llm-d's decode instance.
    is_thinned: bool = False  # A batch takes only as much of its last request as fits, so it stays a small batch.
    # By default the ranks gather their ids. In the other cases they need an all-reduce to choose a batch's copies.
    parallelism: Literal["", "-tp", "all-to-all"] = ""
    seed: int = 0
    is_held_out: bool = False  # The history has half of the recorded requests, and the batches have the others.

    @property
    def setup(self) -> str:
        domains = f" in domains of {self.domain_size}" if self.domain_size < self.ranks else ""
        decode = ", decode" if self.is_decode else ""
        parallelism = f", {self.parallelism}" if self.parallelism else ""
        return f"{self.traffic}, {self.ranks} ranks{domains}, +{self.redundant}{decode}{parallelism}"

    @property
    def top_k(self) -> int:
        return MODELS[_TRAFFIC_TO_RECORDING[self.traffic].model].top_k

    def files(self, folder: Path) -> list[Path]:
        return [folder / name for name in _TRAFFIC_TO_RECORDING[self.traffic].file_names]

    def loads(self, folder: Path) -> tuple[EarlierLoad, Int32Array]:
        """The history, and the batches [batches, layers, experts] that follow it."""
        path, *other_paths = self.files(folder)
        if path.is_dir():
            return self._loads_from_requests(path)
        return self._loads_from_totals(path, other_paths)

    def _loads_from_totals(self, path: Path, other_paths: list[Path]) -> tuple[EarlierLoad, Int32Array]:
        """`path` has the totals of two runs. The first is the history, and the batches are drawn from the second.

        Each of `other_paths` has the totals of other traffic, which gets an equal part of each batch.
        """
        history, later_run = _read_two_runs(path)[:, ::_LAYER_STRIDE]
        other_runs = [np.load(other_path)[::_LAYER_STRIDE] for other_path in other_paths]
        chances = np.mean([_shares(run) for run in [later_run, *other_runs]], 0)
        random = np.random.default_rng(self.seed)
        batches = random.multinomial(self.tokens * self.top_k, chances, (NUM_BATCHES, len(chances)))
        # A token picks an expert at most once.
        batches = batches.clip(max=self.tokens)
        return EarlierLoad(np.rint(_shares(history) * _HISTORY_PAIRS)), batches.astype(np.int32)

    def _loads_from_requests(self, folder: Path) -> tuple[EarlierLoad, Int32Array]:
        """`folder` has a file [requests, layers, experts] for each task. The history has all tasks in equal parts."""
        tasks = [np.load(file).astype(np.int32) for file in sorted(folder.glob("*.npy"))]
        earlier_tasks = tasks
        if self.is_held_out:
            earlier_tasks = [requests[::2] for requests in tasks]
            tasks = [requests[1::2] for requests in tasks]
        batches = self._draw_batches(tasks, NUM_BATCHES, _BATCHES_PER_MIX, np.random.default_rng(self.seed))
        # The batches that a server keeps are so far apart that each has another mix.
        kept_batches = self._draw_batches(earlier_tasks, NUM_KEPT_BATCHES, 1, np.random.default_rng([self.seed, 1]))
        totals = sum(_shares(requests.sum(0)) for requests in earlier_tasks)
        return EarlierLoad(np.rint(totals * _HISTORY_PAIRS_PER_TASK), tuple(kept_batches.astype(np.int64))), batches

    def _draw_batches(
        self, tasks: list[Int32Array], num_batches: int, batches_per_mix: int, random: np.random.Generator
    ) -> Int32Array:
        batches = np.zeros((num_batches, *tasks[0].shape[1:]), np.int32)
        for period in np.split(batches, num_batches // batches_per_mix):
            mix = random.dirichlet([_MIX_CONCENTRATION] * len(tasks))
            for batch in period:
                while (room := self.tokens * self.top_k - batch[0].sum()) > 0:
                    requests = tasks[random.choice(len(tasks), p=mix)]
                    request = requests[random.integers(len(requests))]
                    batch += _thinned(request, room, random) if self.is_thinned else request
        return batches


def _read_two_runs(path: Path) -> FloatArray:
    """[2, layers, experts]. SGLang's file has one run, which stands for both, and zeros for the dense layers."""
    if path.suffix != ".json":
        return np.load(path)
    totals = np.array(json.loads(path.read_text())["logical_count"])
    return np.stack([totals[totals.any(1)]] * 2)


def _thinned(request: Int32Array, max_pairs: int, random: np.random.Generator) -> Int32Array:
    """At most so many of the pairs of `request` [layers, experts] in each layer, drawn at random."""
    return np.array([random.multivariate_hypergeometric(load, min(max_pairs, load.sum())) for load in request])


def _shares(load: np.ndarray) -> FloatArray:
    return load / load.sum(1, keepdims=True)


# Each race, with the least share of the bound that we should reach in it, if it has such a target.
RACE_TO_TARGET: dict[Race, float | None] = {
    Race("decoding", ranks=8, domain_size=8, redundant=8, tokens=16): None,
    Race("decoding", ranks=8, domain_size=8, redundant=8, tokens=32): 0.873,  # 8% under EPLB's time.
    Race("decoding", ranks=8, domain_size=8, redundant=8, tokens=64): None,
    Race("decoding", ranks=8, domain_size=8, redundant=8, tokens=128): None,
    Race("decoding", ranks=8, domain_size=8, redundant=16, tokens=32): None,
    Race("decoding", ranks=8, domain_size=8, redundant=32, tokens=32): None,
    Race("decoding", ranks=8, domain_size=8, redundant=8, tokens=16, parallelism="-tp"): None,
    Race("decoding", ranks=8, domain_size=8, redundant=8, tokens=32, parallelism="-tp"): None,
    Race("decoding", ranks=8, domain_size=8, redundant=8, tokens=64, parallelism="-tp"): None,
    Race("decoding", ranks=8, domain_size=8, redundant=8, tokens=128, parallelism="-tp"): None,
    Race("decoding", ranks=8, domain_size=8, redundant=32, tokens=32, parallelism="-tp"): None,
    Race("decoding", ranks=8, domain_size=8, redundant=8, tokens=32, parallelism="all-to-all"): None,
    Race("decoding", ranks=8, domain_size=8, redundant=32, tokens=32, parallelism="all-to-all"): None,
    Race("steady", ranks=8, domain_size=8, redundant=8, tokens=32): None,
    Race("steady", ranks=8, domain_size=8, redundant=8, tokens=256): 0.95,
    Race("steady", ranks=8, domain_size=8, redundant=8, tokens=4096): 0.965,
    Race("steady", ranks=8, domain_size=8, redundant=8, tokens=8192): 0.96,
    Race("steady", ranks=8, domain_size=8, redundant=8, tokens=16384): 0.96,
    Race("steady", ranks=8, domain_size=8, redundant=8, tokens=65536): 0.985,
    Race("steady", ranks=8, domain_size=8, redundant=0, tokens=8192): 0.945,
    Race("steady", ranks=8, domain_size=8, redundant=0, tokens=16384): 0.955,
    Race("steady", ranks=32, domain_size=8, redundant=32, tokens=256): None,
    Race("steady", ranks=32, domain_size=8, redundant=32, tokens=1024): None,
    Race("steady", ranks=32, domain_size=8, redundant=32, tokens=2048): 0.9,
    Race("steady", ranks=32, domain_size=8, redundant=32, tokens=16384): 0.88,
    Race("steady", ranks=32, domain_size=8, redundant=32, tokens=65536): 0.94,
    Race("steady", ranks=32, domain_size=8, redundant=32, tokens=262144): 0.975,
    Race("steady", ranks=64, domain_size=64, redundant=64, tokens=262144): 0.975,
    Race("shifted", ranks=8, domain_size=8, redundant=8, tokens=8192): 0.925,
    Race("shifted", ranks=8, domain_size=8, redundant=8, tokens=65536): 0.985,
    Race("shifted", ranks=32, domain_size=8, redundant=32, tokens=262144): 0.88,
    Race("deepseek-v2-lite", ranks=8, domain_size=8, redundant=8, tokens=32, is_thinned=True): None,
    Race("deepseek-v2-lite", ranks=8, domain_size=8, redundant=8, tokens=256, is_thinned=True): None,
    Race("deepseek-v2-lite", ranks=8, domain_size=8, redundant=8, tokens=1024, is_thinned=True): None,
    Race("deepseek-v2-lite", ranks=8, domain_size=8, redundant=8, tokens=2048, is_thinned=True): None,
    Race("deepseek-v2-lite", ranks=8, domain_size=8, redundant=0, tokens=2048, is_thinned=True): None,
    Race("deepseek-v2-lite", ranks=16, domain_size=8, redundant=16, tokens=2048, is_thinned=True): None,
    Race("deepseek-v2-lite", ranks=8, domain_size=8, redundant=8, tokens=8192): 0.86,
    Race("deepseek-v2-lite", ranks=8, domain_size=8, redundant=8, tokens=65536): 0.975,
    # Granite's recordings are in the repository, so these races need no download.
    Race("granite", ranks=8, domain_size=8, redundant=8, tokens=256, is_thinned=True): None,
    Race("granite", ranks=8, domain_size=8, redundant=8, tokens=1024, is_thinned=True): None,
    Race("granite", ranks=8, domain_size=8, redundant=8, tokens=2048, is_thinned=True): None,
    Race("granite", ranks=8, domain_size=8, redundant=8, tokens=8192): None,
    Race("granite", ranks=8, domain_size=8, redundant=8, tokens=65536): None,
    Race("steady", ranks=16, domain_size=8, redundant=0, tokens=2048, is_decode=True): None,
    Race("shifted", ranks=16, domain_size=8, redundant=0, tokens=2048, is_decode=True): None,
    Race("deepseek-v2-lite", ranks=16, domain_size=8, redundant=0, tokens=2048, is_decode=True): None,
    Race("granite", ranks=16, domain_size=8, redundant=0, tokens=2048, is_decode=True): None,
}
