"""FSDP2, a device mesh, and loading from the meta device."""

import ctypes
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

from testbed.checkpoints import tiny_checkpoint
from testbed.ranks import run_ranks
from tests.training.pair import Pair, assert_close, batch, loss_of, run_schedule, shard, train
from ultraep_vllm.training import parallelize

MMAP_THRESHOLD = -3  # glibc's M_MMAP_THRESHOLD


def on_meta(folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def orders_of_calls(group, folder):
    for ignoring in (False, True):
        pair = Pair(group, folder)
        experts = {weight for name, weight in pair.model.named_parameters() if ".experts." in name}
        shard(pair.model, ignored_params=experts if ignoring else None)
        assert_close(run_schedule(pair, "FBFB"), pair.plain_backward([0, 1]), "loss")
        norms = pair.parallel.clip_grad_norm_(0.1), torch.nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.1)
        assert_close(*norms, "norm")
        pair.assert_same_gradients()

    pair = Pair(group, folder)
    pair.model.gradient_checkpointing_enable()
    shard(pair.model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_close(run_schedule(pair, "FB"), pair.plain_backward([0]), "loss", tolerance=0.02)
    with pytest.raises(ValueError, match="call parallelize, and then fully_shard"):
        parallelize(fully_shard(pair.plain))


def test_fully_shard_after_parallelize_works_and_before_it_is_refused(folder):
    run_ranks(2, orders_of_calls, folder)


def two_by_two(group, folder, saved):
    mesh = init_device_mesh(group.device.type, (2, 2), mesh_dim_names=("dp", "ep"))
    pair = Pair(group, folder, mesh=mesh)
    assert_close(run_schedule(pair, "FBFB"), pair.plain_backward([0, 1]), "loss")
    pair.assert_same_gradients()
    shard(pair.model, mesh=mesh["dp"])
    run_schedule(pair, "FB")
    with pytest.raises(RuntimeError, match="give fully_shard a mesh of all ranks"):
        torch.optim.SGD(pair.model.parameters()).step()
    expected = pair.plain_curve(20)

    def loaded(**optimizer):
        model = on_meta(folder)
        parallel = parallelize(model, mesh=mesh, copy_cost=1)
        with pytest.raises(RuntimeError, match="call load_pretrained"):
            parallel.experts  # noqa: B018
        shard(model, **optimizer.pop("fsdp", {}))
        parallel.load_pretrained(folder)
        run = SimpleNamespace(model=model, parallel=parallel, group=group)
        return run, torch.optim.AdamW(model.parameters(), 1e-3, **optimizer)

    # A GPU takes one of these two forms of the optimizer by itself.
    (first, optimizer), (second, resumed) = loaded(foreach=True), loaded(fused=True, fsdp={"mesh": mesh})
    losses = train(first, 12, optimizer)
    state = {"model": first.model.state_dict(), "optimizer": first.parallel.optimizer_state_dict(optimizer)}
    checkpoint.save(state, checkpoint_id=saved)
    state = {"model": second.model.state_dict(), "optimizer": second.parallel.optimizer_state_dict(resumed)}
    checkpoint.load(state, checkpoint_id=saved)
    second.model.load_state_dict(state["model"])
    second.parallel.load_optimizer_state_dict(resumed, state["optimizer"])
    resumed.param_groups[0].update(foreach=None, fused=True)
    torch.testing.assert_close(torch.cat([losses, train(second, 8, resumed, first=12)]), expected, atol=1e-5, rtol=0)
    assert second.parallel.experts.recorder.report(None).totals.borrowed.sum() > 0


@pytest.mark.slow
def test_twenty_steps_on_two_groups_of_two_equal_one_process(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", experts=9, top_k=3, layers=2, tie_word_embeddings=False)
    run_ranks(4, two_by_two, model, tmp_path / "saved")


def save_and_load(group, folders, saved):
    for folder in folders:
        plain, model = AutoModelForCausalLM.from_pretrained(folder), on_meta(folder)
        parallel = parallelize(model)
        parallel.load_pretrained(folder)
        assert_close(loss_of(model, batch(1, 0)), loss_of(plain, batch(1, 0)), folder)
        model.save_pretrained(saved / folder.name)
        again = AutoModelForCausalLM.from_pretrained(saved / folder.name).state_dict()
        assert all(torch.equal(tensor, again[name]) for name, tensor in plain.state_dict().items())
    with pytest.raises(RuntimeError, match="lacks"):
        parallel.load_pretrained(folders[0])
    with pytest.raises(RuntimeError, match=r"rank 0: .*Not a directory"):
        model.save_pretrained(folder / "config.json" / "model")


def test_other_families_load_from_the_meta_device_and_save_what_they_loaded(tmp_path):
    families = {"granitemoe": {"tie_word_embeddings": True}, "gpt_oss": {}, "deepseek_v3": {}}
    folders = [tiny_checkpoint(tmp_path / name, name, **settings) for name, settings in families.items()]
    run_ranks(2, save_and_load, folders, tmp_path / "saved")


def own_bytes():
    """Shared pages count once over the ranks. The checkpoint's own, which are the host's cache of a file, do not."""
    _, *lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))


def peak_of_loading(group, small, large):
    # With this threshold, freed tensors return to the system at once, as a real model's large ones do.
    ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 2**17)
    parallelize(on_meta(small)).load_pretrained(small)  # imports, and compiled kernels
    readings, done = [own_bytes()], threading.Event()

    def watch():
        while not done.wait(0.02):
            readings.append(own_bytes())

    threading.Thread(target=watch, daemon=True).start()
    parallelize(on_meta(large), slots=1).load_pretrained(large)
    done.set()
    return max(readings) - readings[0]


@pytest.mark.slow
def test_a_ranks_peak_memory_while_loading_stays_near_its_share(tmp_path):
    small = tiny_checkpoint(tmp_path / "small", "qwen3_moe")
    large = tiny_checkpoint(tmp_path / "large", "qwen3_moe", experts=64, layers=12, moe_intermediate_size=1024)
    share = (large / "model.safetensors").stat().st_size / 4
    peaks = run_ranks(4, peak_of_loading, small, large)
    print(f"peaks over a rank's share of {share / 2**20:.0f} MiB: {[round(peak / share, 2) for peak in peaks]}")
    assert 0.9 * share < min(peaks) <= max(peaks) < 1.4 * share
