import json
import socket
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from vllm.config import KVTransferConfig

from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.placement.history_file import SavedHistory
from ultraep_vllm.plugin.loading import saved_history
from ultraep_vllm.plugin.loading.saved_history import HistoryKeeper

SAMPLE = Path(__file__).parents[1] / "released" / "history-1.json"
SAMPLE_WITH_BATCHES = SAMPLE.with_name("history-1-kept-batches.json")
KEPT = np.array([[[4, 0, 0, 4], [0, 3, 5, 0]], [[70000, 2, 0, 0], [0, 5, 2, 1]]])
LOAD = np.array([[5.0, 1, 0, 2], [0, 4, 3.5, 0.5]])
ALONE = SimpleNamespace(rank=0, gather=lambda value: [value])


def keeper(folder, model="owner/name", kv_role=None, backend="deepep_high_throughput", group=ALONE):
    config = SimpleNamespace(
        model_config=SimpleNamespace(model=model, architectures=["Qwen3MoeForCausalLM"]),
        kv_transfer_config=kv_role and KVTransferConfig(kv_connector="NixlConnector", kv_role=kv_role),
        parallel_config=SimpleNamespace(all2all_backend=backend),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=512),
    )
    return HistoryKeeper(config, str(folder), group, [1, 2], 4)


def save(history_keeper, batches=7.5):
    summary = Future()
    summary.set_result(LoadSummary(LOAD, batches, tuple(KEPT)))
    settings = SimpleNamespace(costs=SimpleNamespace(read=222))
    recorder = SimpleNamespace(request_load_summary=lambda: summary, settings=settings)
    history_keeper.end_step(recorder)
    history_keeper.close(recorder)
    return history_keeper.path


def test_a_server_writes_the_newest_sample(tmp_path):
    assert json.loads(save(keeper(tmp_path)).read_text()) == json.loads(SAMPLE_WITH_BATCHES.read_text())


@pytest.mark.parametrize(("sample", "kept"), [(SAMPLE, []), (SAMPLE_WITH_BATCHES, KEPT)])
def test_each_stored_sample_opens_whole(sample, kept):
    history = SavedHistory.read(sample)
    np.testing.assert_array_equal(history.summary.kept_batches, kept)
    np.testing.assert_array_equal(history.summary.load, LOAD)
    assert (history.summary.batches, history.read_cost, history.layers) == (7.5, 222, [1, 2])


def test_models_and_roles_do_not_mix(tmp_path):
    kinds = [{}, {"model": "other/name"}, {"kv_role": "kv_producer"}, {"kv_role": "kv_consumer"}]
    kinds += [{"kv_role": "kv_both"}, {"kv_role": "kv_both", "backend": "deepep_low_latency"}]
    for kind in kinds:
        assert keeper(tmp_path, **kind).found is None
        save(keeper(tmp_path, **kind))
        assert keeper(tmp_path, **kind).found
    assert keeper(tmp_path, model="/hub/models--owner--name/snapshots/0a1b").found


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "",
        lambda text: "[" * 100_000,
        lambda text: '{"home": [[0, 1]]}',
        lambda text: text.replace('"version":1', '"version":2'),
        lambda text: text.replace("owner/name", "other/name"),
        lambda text: text.replace("5.0,", "-5.0,"),
        lambda text: text.replace("5.0,", "1e999,"),
        lambda text: text.replace("5.0,", ""),
        lambda text: text.replace("7.5", "0"),
        lambda text: text.replace('"kept_batches":"', '"kept_batches":"AAAA'),
        lambda text: text.replace('"kept_batches":"', '"kept_batches":"?'),
    ],
)
def test_a_damaged_or_foreign_file_costs_one_line(tmp_path, damage):
    path = save(keeper(tmp_path))
    path.write_text(damage(path.read_text()))
    with mock.patch.object(saved_history.logger, "warning") as warning:
        assert keeper(tmp_path).found is None
    assert warning.call_count == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_hosts_with_different_files_take_the_longest_history(tmp_path, rank):
    found = [SavedHistory.read(save(keeper(tmp_path / str(host)), batches)) for host, batches in enumerate((3, 9))]

    def gather(value):
        if value == socket.gethostname():
            return ["first", "second"]
        assert value == (found[rank], None)
        return [(history, None) for history in found]

    assert keeper(tmp_path / str(rank), group=SimpleNamespace(rank=rank, gather=gather)).found.batches == 9
