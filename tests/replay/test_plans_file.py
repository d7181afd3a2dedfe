"""The file of `--plans` is replaced only by a whole one."""

import errno
import os

import numpy as np
import pytest

from ultraep_vllm.replay.plans_file import PlansFile


@pytest.mark.parametrize(("module", "function"), [(np, "savez_compressed"), (os, "fsync")])
def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, module, function):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "plans.npz"
    path.write_bytes(b"old")
    monkeypatch.setattr(module, function, fail)
    with pytest.raises(OSError, match="No space"):
        PlansFile(num_steps=1, num_layers=1, num_ranks=2, num_static=2, num_slots=1).save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
