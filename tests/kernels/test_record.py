import numpy as np
import pytest
import torch

from tests.kernels.batches import moved, on_each_backend
from ultraep_kernels import Plan, plan
from ultraep_kernels.record import FIELDS, IMBALANCE_UNIT, Ledger, bind_record


def test_a_worked_example(device):
    """Layer 2 does not run, so nothing was prefetched for layer 3, and nothing is to be."""
    for backend, place in on_each_backend(device):

        def layers(rows, place=place):
            return torch.tensor([rows] * 4, dtype=torch.int32, device=place)

        ledger, load = Ledger((4, 2, 2, 2), 4, place), layers([50, 20, 20, 10])
        load[2] = 0
        plans = Plan(layers([[-1, -1], [0, 1]]), layers([[0, 0], [15, 5]]))
        bind_record(load, plans, layers([[3, -1], [0, -1]]), ledger, backend)()

        fields = dict(zip(FIELDS, ledger.sums[1].tolist(), strict=False))
        assert fields.pop("imbalance_before") / IMBALANCE_UNIT == pytest.approx(1.4)
        assert fields.pop("imbalance_planned") == IMBALANCE_UNIT
        assert list(fields.values()) == [1, 70, 50, 0, 1, 2, 1]
        assert ledger.sums[1, len(FIELDS) :].tolist() == [50, 20, 20, 10, 15, 5, 0, 0, 0, 20]
        assert ledger.sums[:, FIELDS.index("copies")].tolist() == [2, 1, 0, 2]
        assert ledger.outlook.tolist() == [[0] * 4, [25, 10, 10, 5], [0] * 4, [0] * 4]
        assert (ledger.progress.tolist(), load.max()) == ([1, 0, 0], 0)


@pytest.mark.parametrize(("ranks", "homes", "slots"), [(2, 4, 2), (3, 5, 3), (8, 32, 4), (64, 4, 1)])
def test_kernel_equals_twin(device, ranks, homes, slots):
    random, layers = np.random.default_rng(ranks), 5
    twin, kernel = (Ledger((layers, ranks, homes, slots), 3, place) for place in ("cpu", device))
    predicted, plans = Plan.empty(ranks, slots, "cpu", layers).slot_expert, Plan.empty(ranks, slots, "cpu", layers)
    for scale in (100, 0, 10_000, 1, 1_000_000, 50):
        loads = torch.tensor(random.random((layers, ranks * homes)) ** 4 * scale, dtype=torch.int32)
        loads[random.integers(layers)] = 0
        for layer, load in enumerate(loads):
            plan(load, ranks=ranks, slots=slots, copy_cost=20, resident=predicted[layer], out=plans.of_layer(layer))
        following = torch.stack([plan(load, ranks=ranks, slots=slots).slot_expert for load in loads])
        bind_record(loads.to(device, copy=True), moved(plans, device), predicted.to(device), kernel, "triton")()
        bind_record(loads, plans, predicted, twin)()
        predicted = following
        for name, table in vars(twin).items():
            assert torch.equal(table, getattr(kernel, name).cpu()), name
    assert twin.progress[0] == 4
