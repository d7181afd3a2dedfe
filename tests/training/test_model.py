"""`parallelize` in a plain training loop."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import tiny_checkpoint
from tests.support.ranks import run_ranks
from tests.training.pair import Pair, assert_close, batch, loss_of, run_schedule, train
from ultraep_vllm.training import parallelize


def what_trainers_do(group, folder):
    pair = Pair(group, folder)
    for reentrant in (None, False, True):
        if reentrant is not None:
            pair.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for schedule in ("FB", "FBFB", "FFFBFBBB", "FFLB"):
            plans = pair.reading().batches
            assert_close(run_schedule(pair, schedule), pair.plain_backward(range(schedule.count("F"))), "loss")
            pair.assert_same_gradients()
            assert (pair.reading().batches - plans).tolist() == [schedule.count("F")] * 3  # none for a recomputation

    run_schedule(pair, "FB")
    pair.plain_backward([0])
    assert_close(
        pair.parallel.clip_grad_norm_(0.1), torch.nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.1), "norm"
    )
    pair.assert_same_gradients()
    assert pair.reading().borrowed.sum(1).min() > 0

    pair = Pair(group, folder, average_dense=False)
    run_schedule(pair, "FB", DistributedDataParallel(pair.model))
    pair.plain_backward([0])
    pair.assert_same_gradients()


@pytest.mark.parametrize("ranks", [2, 4])
def test_outputs_and_gradients_under_every_schedule(folder, ranks):
    run_ranks(ranks, what_trainers_do, folder)


def other_families(group, folders):
    for folder in folders:
        pair = Pair(group, folder)
        assert_close(run_schedule(pair, "FB"), pair.plain_backward([0]), "loss")
        pair.assert_same_gradients()
        assert pair.reading().borrowed.sum() > 0


def test_biases_transposed_matrices_and_shared_experts(tmp_path):
    run_ranks(
        2, other_families, [tiny_checkpoint(tmp_path / name, name) for name in ("gpt_oss", "deepseek_v3", "qwen3_moe")]
    )


def twenty_steps(group, folder):
    pairs = [Pair(group, folder) for _ in range(2)]
    curves = [train(pair, 20, torch.optim.AdamW(pair.model.parameters(), 1e-3)) for pair in pairs]
    assert torch.equal(*curves)
    assert all(map(torch.equal, *(pair.model.parameters() for pair in pairs)))

    torch.testing.assert_close(curves[0], pairs[0].plain_curve(20), rtol=1e-5, atol=0)
    assert curves[0][-1] < 0.95 * curves[0][0]


def test_loss_curves_agree_and_a_run_repeats_bit_for_bit(folder):
    run_ranks(2, twenty_steps, folder)


def save_or_load(group, folder, saved):
    pair = Pair(group, folder)
    optimizer, is_loading = torch.optim.AdamW(pair.model.parameters(), 1e-2), saved.exists()
    if not is_loading:
        train(pair, 2, optimizer)
    state = {"model": pair.model.state_dict(), "optimizer": pair.parallel.optimizer_state_dict(optimizer)}
    if is_loading:
        checkpoint.load(state, checkpoint_id=saved)
        pair.model.load_state_dict(state["model"])
        pair.parallel.load_optimizer_state_dict(optimizer, state["optimizer"])
    else:
        checkpoint.save(state, checkpoint_id=saved)
    experts = pair.model.model.layers[1].block_sparse_moe.experts.down_proj
    assert experts.untyped_storage().nbytes() == experts.nbytes  # no slot comes along in a `torch.save`
    with torch.no_grad():
        return loss_of(pair.model, batch(1, 7)).item(), optimizer.state[experts]["exp_avg"].numpy()


def test_a_checkpoint_loads_on_other_ranks_and_without_balancing(folder, tmp_path):
    saved, loaded = (run_ranks(ranks, save_or_load, folder, tmp_path / "saved") for ranks in (2, 4))
    plain = AutoModelForCausalLM.from_pretrained(folder)
    untrained, optimizer = loss_of(plain, batch(1, 7)).item(), torch.optim.AdamW(plain.parameters())
    state = {"model": plain.state_dict(), "optimizer": get_optimizer_state_dict(plain, optimizer)}
    checkpoint.load(state, checkpoint_id=tmp_path / "saved", no_dist=True)
    expected = loss_of(plain, batch(1, 7)).item()
    assert abs(expected - untrained) > 1e-2
    for results in (saved, loaded):
        assert [loss for loss, _ in results] == pytest.approx([expected] * len(results), rel=1e-5)
        moments = torch.cat([torch.from_numpy(moment) for _, moment in results])
        assert torch.equal(
            moments, state["optimizer"]["state"]["model.layers.1.block_sparse_moe.experts.down_proj"]["exp_avg"]
        )


def load_the_released_checkpoint(group):
    """Release 0.1 saved it on 2 ranks, after one step."""
    folder = Path(__file__).parents[1] / "released/0.1/checkpoint"
    plain, model = (AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)) for _ in range(2))
    whole = {
        "model": plain.state_dict(),
        "optimizer": get_optimizer_state_dict(plain, torch.optim.AdamW(plain.parameters())),
    }
    checkpoint.load(whole, checkpoint_id=folder, no_dist=True)
    parallel = parallelize(model)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model.state_dict(), "optimizer": parallel.optimizer_state_dict(optimizer)}
    checkpoint.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    parallel.load_optimizer_state_dict(optimizer, state["optimizer"])
    for name, parameter in model.named_parameters():
        own = slice(2 * group.rank, 2 * group.rank + 2) if ".experts." in name else ...
        assert torch.equal(parameter, plain.get_parameter(name)[own])
        assert torch.equal(optimizer.state[parameter]["exp_avg"], whole["optimizer"]["state"][name]["exp_avg"][own])
        assert optimizer.state[parameter]["exp_avg"].any()
    assert_close(loss_of(model, batch(1, 0) % 16), loss_of(plain, batch(1, 0) % 16), "loss")


def test_a_checkpoint_of_the_first_release_loads():
    run_ranks(3, load_the_released_checkpoint)
