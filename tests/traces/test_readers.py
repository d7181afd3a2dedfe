"""Each program's files are written here as that program writes them."""

import base64
import io
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch

from testbed.fake_engine import Engine
from ultraep_server.trace import encode_trace
from ultraep_vllm.traces import TraceError, read_trace, reading, source

LOADS = np.random.default_rng(0).integers(1, 3000, (3, 2, 4)).astype(np.int32)
LONG = [("step", "layer", "expert", "count"), *((*at, count) for at, count in np.ndenumerate(LOADS))]
WIDE = [("step", "layer", "e0", "e1", "e2", "e3"), *((*at, *LOADS[at]) for at in np.ndindex(3, 2))]


@pytest.fixture
def path(tmp_path):
    """Formats are found from the content, so most files here have no suffix."""
    return tmp_path / "trace"


def loads_of(path, **hints):
    return np.concatenate(list(read_trace(path, **hints).chunks())).tolist()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def pt(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def csv(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def own_trace():
    engine = Engine(experts=4, layers=(1, 3))
    for load in LOADS:
        engine.add(load)
    report = engine.report()
    return encode_trace(report, [report.batches], range(len(LOADS)))


FILES = {
    "npy": npy(LOADS),
    "npy of floats in column order": npy(np.asfortranarray(LOADS, ">f8")),
    "npz": npz(load=LOADS, other=np.ones(2)),
    "ours": own_trace(),
    "sglang": pt({"rank": 0, "logical_count": torch.tensor(LOADS), "average_utilization_rate_over_window": None}),
    "json": json.dumps({"logical_count": (LOADS * 1.0).tolist()}).encode(),
    "json from windows": json.dumps({"Logical_Count": LOADS.tolist()}, indent=1).replace("\n", "\r\n").encode("utf-16"),
    "json lines": "\n\n".join(json.dumps({"logical_count": step}) for step in LOADS.tolist()).encode("utf-8-sig"),
    "csv": csv(LONG).encode(),
    "csv from a spreadsheet": ("Loads, Dec;;;\r\n;;;\r\n" + csv(LONG, ";", ";\r\n").upper() + "\r\n").encode(
        "utf-8-sig"
    ),
    "csv with tabs, reordered": csv([row[::-1] for row in (LONG[0], *LONG[:0:-1])], "\t").encode("utf-16"),
    "csv with thousands": csv([LONG[0], *((*row[:3], f'"{row[3]:,}"') for row in LONG[1:])], ", ").encode(),
    "csv with decimal commas": csv([LONG[0], *((*row[:3], f"{row[3]},0") for row in LONG[1:])], ";").encode(),
    "csv with comments": csv([("# run 1", 2), *WIDE[:3], ("# sum", 9), *WIDE[3:], ("#total", 1)])[:-1].encode(),
    "csv with its header in a comment": ("# " + csv(WIDE, " ")).encode(),
    "json lines with comments": "".join(f'# next\n{{"load": {step}}}\n' for step in LOADS.tolist()).encode(),
    "wide csv": ("Größe\n" + csv(WIDE)).encode("cp1252"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_its_loads(path, name):
    path.write_bytes(FILES[name])
    assert loads_of(path) == LOADS.tolist()


@pytest.mark.parametrize("name", ["npy", "npz", "ours", "sglang", "json", "wide csv"])
def test_a_truncated_file_is_named_as_such(path, name):
    path.write_bytes(FILES[name][:-12])
    with pytest.raises(TraceError, match=r"truncated|cut short"):
        read_trace(path)


@pytest.mark.parametrize("name", ["npz", "sglang"])
def test_damage_to_an_archives_directory_is_a_trace_error(path, name):
    whole = FILES[name]
    messages = set()
    for offset in range(len(whole) - 100, len(whole)):
        path.write_bytes(whole[:offset] + b"\x7f" + whole[offset + 1 :])
        try:
            read_trace(path)
        except TraceError as error:
            messages.add(str(error))
    assert any("damaged" in message for message in messages)


def test_dense_layers_and_unused_steps_are_skipped_and_reported(path):
    path.write_bytes(pt({"logical_count": torch.tensor(np.pad(LOADS, [(0, 5), (1, 0), (0, 0)]))}))
    trace = read_trace(path)
    assert (loads_of(path), trace.layers) == (LOADS.tolist(), [1, 2])
    assert trace.notes == ["Skipped the dense or unused layers [0].", "Skipped 5 unused steps."]


@pytest.mark.parametrize("scale", [1e-6, 1e9])
def test_tiny_and_huge_counts_keep_their_proportions(path, scale):
    path.write_bytes(npy(LOADS * scale))
    found = np.array(loads_of(path))
    np.testing.assert_allclose(found / found.sum(), LOADS / LOADS.sum(), atol=1e-4)


def test_sglangs_passes_add_up_over_ranks_and_replicas(tmp_path):
    logical = torch.tensor([[3, 2, 1, 0, 0]] * 2)
    physical = torch.tensor(np.dstack([LOADS[..., ::-1], np.zeros((3, 2))])).int() + torch.tensor([0, 0, 0, -1, 1])
    for rank, part in enumerate((physical // 2, physical - physical // 2)):
        records = [{"forward_pass_id": n, "rank": rank, "global_physical_count": step} for n, step in enumerate(part)]
        torch.save({"records": records, "last_physical_to_logical_map": logical}, tmp_path / f"dump_{rank}.pt")
    assert loads_of(tmp_path) == LOADS.tolist()


def test_tensorrt(tmp_path):
    (tmp_path / "meta_info.json").write_text('{"num_experts": 4, "num_experts_per_token": 2}')
    for rank, part in enumerate((LOADS // 2, LOADS - LOADS // 2)):
        tensors = {f"{step + 9}_{layer + 9}": part[step, layer] for step, layer in np.ndindex(3, 2)}
        safetensors.numpy.save_file(tensors, tmp_path / f"rank{rank}.safetensors")
    assert (loads_of(tmp_path), read_trace(tmp_path).layers) == (LOADS.tolist(), [9, 10])
    (tmp_path / "rank0.safetensors").unlink()
    with pytest.raises(TraceError, match=r"rank0\.safetensors is missing"):
        read_trace(tmp_path)


def test_ultraep(tmp_path):
    manifest = tmp_path / "epg0_gr0_r0_1.manifest.json"
    manifest.write_text('{"chunks": 2}')
    steps, layers = np.indices((3, 2)).reshape(2, -1)
    for chunk, at in enumerate((slice(3), slice(3, 6))):
        with pytest.raises(TraceError, match="lists 2 chunks"):
            read_trace(tmp_path)
        arrays = {"layers": layers[at], "microbatches": steps[at], "pre_logical_loads": LOADS.reshape(6, 4)[at]}
        np.savez(tmp_path / f"epg0_gr0_r0_1.chunk{chunk:06d}.npz", metadata=np.asarray("{}"), **arrays)
    assert loads_of(tmp_path) == loads_of(manifest) == LOADS.tolist()


IDS = np.array([[[0, 0], [0, 1], [2, 1]], [[0, 0], [1, 2], [2, 0]]], np.uint8)


def test_vllms_replies(path):
    encoded = base64.b64encode(npy(IDS)).decode()
    replies = [json.dumps({"choices": [{"text": "", "routed_experts": ids}]}) for ids in (encoded, None, encoded)]
    for text in ("\n".join(replies), f"[{','.join(replies)}]", f"{encoded}\r\n{encoded}"):
        path.write_text(text)
        assert loads_of(path, experts=4) == [[[1, 2, 1, 0], [1, 1, 2, 0]]] * 2


def reply(*choices, cached):
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": cached}}
    return {"choices": [{"routed_experts": ids} for ids in choices], "usage": usage}


PICKS = [[[0, 1]], [[0, 2]], [[1, 2]], [[2, 3]]]  # Three tokens of a prompt, and a generated one.


@pytest.mark.parametrize(
    ("document", "loads", "warning"),
    [
        (reply(PICKS, cached=2), [[[0, 1, 2, 1]]], "Left out"),
        (reply(PICKS[1:], cached=2), [[[0, 1, 2, 1]]], "Left out"),
        ({"meta_info": {"routed_experts": PICKS, "cached_tokens": 2}}, [[[0, 1, 2, 1]]], "Left out"),
        (reply(PICKS, PICKS, cached=2), [[[2, 2, 3, 1]]] * 2, "several choices"),
    ],
)
def test_tokens_from_the_prefix_cache_are_no_load(path, document, loads, warning):
    path.write_text(json.dumps(document))
    assert loads_of(path, experts=4) == loads
    assert warning in read_trace(path, experts=4).warnings[0]


def test_counts_that_repeat_no_number_are_not_taken_for_ids(path):
    """Their totals differ from step to step, but each is a multiple of the top-k."""
    counts = np.array([1, 3, 10, 20]) + np.arange(16)[:, None] * [2, 4, 6, 8]
    path.write_text(csv(counts))
    assert loads_of(path, axes="steps,experts") == counts[:, None].tolist()


def test_a_shape_that_reads_two_ways_needs_its_axes(path):
    path.write_bytes(npy(LOADS[0]))
    with pytest.raises(TraceError, match="can be layers or steps"):
        read_trace(path)
    assert loads_of(path, axes="steps,experts") == LOADS[0, :, None].tolist()
    path.write_bytes(npy(IDS))
    with pytest.raises(TraceError, match="can be counts or vLLM's expert ids"):
        read_trace(path)
    assert loads_of(path, axes="tokens,layers,top_k") == [[[1, 2, 1], [1, 1, 2]]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(LOADS * [[1], [-1]]), "step 0, layer 1 has the count -"),
        (b'{"logical_count": [[1, NaN]]}', "has the count nan"),
        (b'{"logical_count": [[1, 2], [3]]}', "lists of equal length"),
        (b'{"other": 1}', "expected SGLang's"),
        (npy(LOADS * 0), "all its counts are 0"),
        (npy(np.ones((1, 1, 5000))), "5,000 experts"),
        (npy(np.ones((1, 1, 1, 2))), r"is not \[steps, layers, experts\]"),
        (npz(a=LOADS, b=LOADS), "holds the arrays"),
        (b"layer,expert,count\n0,0,-3\n", "line 2 has '-3'"),
        (b"layer;expert;count\n0;0;1.234\n", "a fraction or a thousand"),
        (b"layer,expert,count\n0,0,3\n0,0,4\n", "line 3 repeats"),
        (b"layer,expert,count\n#REF!,0,3\n0,1,4\n", "line 2 has .#REF!. where a number belongs"),
        (b"layer,expert,count\n0,99999999999,3\n", "may be only 2048 experts"),
        (b" \n", "it is empty"),
        (b"hello", "in no format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(TraceError, match=message):
        read_trace(path)


@pytest.mark.parametrize("name", ["npz", "sglang", "csv"])
def test_a_size_past_the_limit_is_refused(path, monkeypatch, name):
    monkeypatch.setattr(source, "MAX_COUNTS_IN_MEMORY", LOADS.size - 1)
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 100)
    path.write_bytes(FILES[name])
    with pytest.raises(TraceError, match="the limit"):
        read_trace(path)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(
    "save", [pickle.dumps, pt, lambda trap: npy(np.array([trap])), lambda trap: npz(load=np.array([trap]))]
)
def test_nothing_is_unpickled(path, save):
    path.write_bytes(save(Trap(path.with_name("sprung"))))
    with pytest.raises(TraceError, match="could run code"):
        read_trace(path)
    assert not path.with_name("sprung").exists()
