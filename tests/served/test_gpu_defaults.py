"""Each default that the CPU platform or the other tests change, served at the value that it has on a GPU."""

from tests.support.answers import assert_same_answers
from tests.support.server import Server
from tests.support.serving import SMALL, assert_balanced_answers, balanced, tiny

SPAWN = {"fresh": True, "env": {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}}


def test_plain_vllm():
    with Server(tiny().path, *SMALL, **SPAWN) as server:
        assert_same_answers(server, tiny().references)


def test_tensor_parallel():
    with balanced(tiny().path, "-tp", 2, **SPAWN) as server:
        assert_balanced_answers(server, tiny().references)
