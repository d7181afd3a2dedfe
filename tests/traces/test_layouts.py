"""A random trace, written in each supported file layout, reads back as the same counts."""

import base64
import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

from tests.traces.test_readers import loads_of, npy, npz, pt
from ultraep_vllm.core.hardware import ModelShape
from ultraep_vllm.traces import TraceError, read_trace


class RandomTrace:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        num_steps = int(self.random.integers(2, 5))
        num_layers = int(self.random.integers(3, 5))
        self.num_experts = int(self.random.integers(6, 40))
        self.top_k = int(self.random.integers(2, 5))
        scores = self.random.gumbel(size=(num_steps, 8 * self.num_experts, num_layers, self.num_experts))
        scores += self.random.normal(0, 0.3, self.num_experts)
        self.ids = scores.argsort()[..., -self.top_k :].astype(np.int32)
        self.counts = np.eye(self.num_experts, dtype=int)[self.ids].sum((1, 3))
        self.long = pd.DataFrame(
            [(*at, n) for at, n in np.ndenumerate(self.counts)], columns=["step", "layer", "expert", "count"]
        )
        self.wide = self.long.pivot(index=["step", "layer"], columns="expert", values="count")
        self.picks = pd.DataFrame(
            [(*at, e) for at, e in np.ndenumerate(self.ids)], columns=["step", "token", "layer", "k", "expert"]
        )

    def csv(self, frame, index=False):
        separator = self.random.choice([*",;\t|"])
        end = self.random.choice(["\n", "\r\n"])
        title = self.random.choice(["", f"Loads of run 7, 2026{end}{end}", f"# a note{end}" * 70])
        text = title + frame.to_csv(sep=separator, lineterminator=end, index=index)
        return text.encode(self.random.choice(["utf-8", "utf-8-sig", "utf-16"]))

    def token_rows(self, names="e{}"):
        """The first step's ids, with a row for each token and layer."""
        picks = self.picks[self.picks["step"] == 0]
        return picks.pivot(index=["token", "layer"], columns="k", values="expert").rename(columns=names.format)

    def id_lists(self):
        return self.token_rows().apply(list, axis=1).rename("topk_ids").reset_index()

    def halves(self):
        part = self.random.binomial(self.long["count"], 0.5)
        return [self.long.assign(count=half) for half in (part, self.long["count"] - part)]


def lines(documents):
    return "\n".join(map(json.dumps, documents)).encode()


def encoded(content):
    return base64.b64encode(content).decode()


LAYOUTS = {
    "npy": lambda it: npy(it.counts),
    "npz": lambda it: npz(load=it.counts.astype(np.float32)),
    "pt": lambda it: pt({"logical_count": torch.tensor(it.counts)}),
    "json list": lambda it: lines([it.counts.tolist()]),
    "json steps": lambda it: lines({"logical_count": step} for step in it.counts.tolist()),
    "json numbered steps": lambda it: lines(
        {"step": n, "load": step} for n, step in [*enumerate(it.counts.tolist())][::-1]
    ),
    "json layers": lambda it: lines(
        {"step": s, "layer": n, "counts": row.tolist()} for (s, n), row in it.wide.iterrows()
    ),
    "json records": lambda it: it.long.to_json(orient="records").encode(),
    "long": lambda it: it.csv(it.long.sample(frac=1, random_state=0)[it.random.permutation(it.long.columns)]),
    "long with an index": lambda it: it.csv(it.long, index=True),
    "long from 1": lambda it: it.csv(it.long + np.array([1, 1, 1, 0])),
    "long with labels": lambda it: it.csv(it.long.assign(layer="layer_" + it.long["layer"].astype(str), host="a")),
    "long by rank": lambda it: it.csv(pd.concat([half.assign(rank=n) for n, half in enumerate(it.halves() * 2)])),
    "wide": lambda it: it.csv(it.wide, index=True),
    "wide, named and reversed": lambda it: it.csv(it.wide.add_prefix("Expert ").iloc[:, ::-1], index=True),
    "wide with a total": lambda it: it.csv(it.wide.assign(total=it.wide.sum(axis=1)), index=True),
    "picks": lambda it: it.csv(it.picks),
    "vllm": lambda it: lines({"choices": [{"routed_experts": encoded(npy(ids))}]} for ids in it.ids),
    "ids as lists": lambda it: lines({"routed_experts": ids.tolist()} for ids in it.ids),
    "sglang": lambda it: lines({"meta_info": {"routed_experts": encoded(ids.tobytes())}} for ids in it.ids),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file(tmp_path, layout):
    for drawn in map(RandomTrace, range(5)):
        (tmp_path / "trace").write_bytes(LAYOUTS[layout](drawn))
        model = ModelShape(drawn.counts.shape[1], drawn.num_experts, drawn.top_k, 1, 1, 1)
        assert loads_of(tmp_path / "trace", model=model) == drawn.counts.tolist()
        assert read_trace(tmp_path / "trace", model=model).warnings == []


@pytest.mark.parametrize("seed", range(3))
def test_tensorrts_folder_of_two_groups_of_tensor_parallel_ranks(tmp_path, seed):
    drawn = RandomTrace(seed)
    (tmp_path / "meta_info.json").write_text(json.dumps({"num_experts": drawn.num_experts}))
    for rank, part in enumerate(drawn.halves() * 2):
        tensors = {
            f"{step}_{layer}": rows["count"].to_numpy() for (step, layer), rows in part.groupby(["step", "layer"])
        }
        safetensors.numpy.save_file(tensors, tmp_path / f"rank{rank}.safetensors")
    assert loads_of(tmp_path) == drawn.counts.tolist()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda it: it.long.assign(count=it.long["count"] * 10).to_csv(index=False)[:-2], "cut short"),
        (lambda it: it.long.to_csv(index=False, header=False), "like a time or an index"),
        (lambda it: pd.DataFrame(it.counts[0]).to_csv(header=False), "like a time or an index"),
        (lambda it: it.long.assign(expert=it.long["expert"] + 1).to_csv(), "may start at 0 or 1"),
        (lambda it: it.long.rename(columns={"count": "seen"}).to_csv(), "rename the one .*'seen'"),
        (lambda it: it.long.rename(columns={"count": "weight"}).to_csv(), "rename the one .*'weight'"),
        (lambda it: it.long.rename(columns={"step": "tick"}).to_csv(index=False), r"rename one of \['tick'\]"),
        (lambda it: it.long.set_axis([*"abcd"], axis=1).to_csv(index=False), "what the columns"),
        (lambda it: json.dumps(it.ids[0].tolist()), "expert ids: give --axes"),
        (lambda it: json.dumps(it.ids[0, :, 0].tolist()), "one layer's expert ids"),
        (lambda it: it.token_rows("expert_{}").to_csv(sep=";"), "each token's expert ids"),
        (lambda it: it.token_rows().head(4).to_csv(), "each token's expert ids"),
        (lambda it: it.token_rows("top{}").to_csv(), "each token's expert ids"),
        (lambda it: it.token_rows().to_csv(header=False, sep="\t"), "each token's expert ids"),
        (lambda it: it.token_rows().droplevel("token").to_csv(), "each token's expert ids"),
        (lambda it: it.id_lists().to_csv(index=False), "each token's expert ids"),
        (lambda it: it.id_lists().to_json(orient="records", lines=True), "each token's expert ids"),
        (lambda it: it.wide.to_csv(header=False), "like a time or an index"),
        (lambda it: json.dumps(it.counts[0].argsort().tolist()), "where the experts stand"),
        (lambda it: json.dumps({"load": it.counts.tolist(), "counts": [1]}), "keep one"),
        (lambda it: lines({"load": row} for row in it.counts[0].tolist()).decode(), "layers or steps"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, write, message):
    for drawn in map(RandomTrace, range(3)):
        (tmp_path / "trace").write_text(write(drawn))
        with pytest.raises(TraceError, match=message):
            read_trace(tmp_path / "trace")
