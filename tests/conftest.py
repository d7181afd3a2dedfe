import pytest
import torch

from tests.support import gpu


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the soak tests at full length")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("slow") and not config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="slow: `make test ARGS=--slow` runs it"))


@pytest.fixture
def device():
    """Where the compiled kernels run: a GPU if there is one, else the stand-in, whose tensors are on the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    gpu.install()
    return torch.device("cpu")
