import numpy as np
import torch

from ultraep_vllm.runtime.layout import Layout
from ultraep_vllm.runtime.recorder import RECENT_BYTES, Recorder
from ultraep_vllm.runtime.routing import Router
from ultraep_vllm.runtime.tuning import Tuning


def recording(layers, device):
    """A recorder of 4 experts on 2 ranks, and a function that records a batch's loads [layers, experts]."""
    layout = Layout.linear(4, 2, slots=1)
    recorder = Recorder(layout, layers, device, "triton")
    router = Router(layout, Tuning(1, 1, 1, 1, 2), rank=0, device=device, layers=layers, max_pairs=8)
    record = recorder.bind(router)
    return recorder, lambda loads: (router.load.copy_(torch.tensor(loads)), record())


def test_totals_stay_exact_while_only_the_latest_batches_are_kept(device):
    recorder, record = recording(2, device)
    batches = recorder.capacity + 10
    for batch in range(batches):
        record([[batch + 1, 0, 0, 1]] * 2)
    record([[0] * 4] * 2)  # all padding: not a batch

    reading = recorder.read(0, wait=True)
    assert reading["expert_load"][1].tolist() == [batches * (batches + 1) // 2, 0, 0, batches]
    assert reading["first"] == 10
    np.testing.assert_array_equal(reading["recent_load"][:, 1, 0], np.arange(10, batches) + 1)
    assert recorder.read(batches - 1, wait=True)["recent_load"].shape == (1, 2, 4)
    assert recorder.read(batches + 5, wait=True)["recent_slot_expert"].shape == (0, 2, 2, 1)


def test_a_layer_that_sees_fewer_batches_has_no_load_in_the_others(device):
    recorder, record = recording(3, device)
    for batch in range(1, 7):
        record([[batch] * 4, [batch * (batch % 3 == 0)] * 4, [0] * 4])
    reading = recorder.read(0, wait=True)
    assert reading["batches"].tolist() == [6, 2, 0]
    assert reading["recent_load"][..., 0].T.tolist() == [[1, 2, 3, 4, 5, 6], [0, 0, 3, 0, 0, 6], [0] * 6]


def test_a_large_model_keeps_fewer_batches():
    recorder = Recorder(Layout.linear(256, 64, slots=2), 60, torch.device("cpu"), None)
    assert 8 <= recorder.capacity <= RECENT_BYTES // (4 * 60 * (256 + 3 * 128))
