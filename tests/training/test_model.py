"""A parallel transformers model beside an unbalanced copy that sees every rank's batches."""

import contextlib
import copy

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import tiny_checkpoint
from tests.support.ranks import run_ranks
from ultraep_vllm.training import own_experts, parallelize


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), experts=10, top_k=3)


def batch(rank, seed):
    """Each rank's has another length."""
    return torch.randint(256, (2, 9 + 20 * rank), generator=torch.Generator().manual_seed(100 * seed + rank))


def loss_of(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def assert_close(found, expected, name, tolerance=1e-5):
    assert (found - expected).norm() <= tolerance * expected.norm(), name


class Pair:
    def __init__(self, group, folder, **options):
        self.group = group
        self.plain = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").train()
        self.model = copy.deepcopy(self.plain)
        self.parallel = parallelize(self.model, copy_cost=1, **options)
        self.own = own_experts(self.parallel.experts.layout.experts, group.rank, group.size)

    def plain_backward(self, seeds):
        """Returns this rank's losses."""
        losses = [[loss_of(self.plain, batch(rank, seed)) for seed in seeds] for rank in range(self.group.size)]
        (sum(map(sum, losses)) / self.group.size).backward()
        return torch.stack(losses[self.group.rank]).detach()

    def assert_same_gradients(self, tolerance=1e-5):
        for (name, ours), theirs in zip(self.model.named_parameters(), self.plain.parameters(), strict=True):
            if theirs.grad is not None or ours.grad is not None:
                assert_close(ours.grad, theirs.grad[self.own if ".experts." in name else ...], name, tolerance)
        self.model.zero_grad()
        self.plain.zero_grad()

    def reading(self):
        return self.parallel.experts.recorder.report(None).totals


def run_schedule(pair, schedule, model=None):
    """F is the next microbatch's forward pass, B the oldest one's backward pass, and L the latest one's."""
    waiting, losses = [], []
    for step, letter in enumerate(schedule):
        if letter == "F":
            waiting.append(loss_of(model or pair.model, batch(pair.group.rank, len(losses))))
            losses.append(waiting[-1].detach())
        else:
            with pair.parallel.no_sync() if step == 1 and schedule[2:] else contextlib.nullcontext():
                waiting.pop(0 if letter == "B" else -1).backward()
    return torch.stack(losses)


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


def train(pair, steps, optimizer, first=0):
    losses = []
    for step in range(first, first + steps):
        losses.append(loss_of(pair.model, batch(pair.group.rank, step % 4)))
        losses[-1].backward()
        pair.parallel.clip_grad_norm_(1)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def fifty_steps(group, folder):
    pairs = [Pair(group, folder) for _ in range(2)]
    curves = [train(pair, 50, torch.optim.AdamW(pair.model.parameters(), 1e-3)) for pair in pairs]
    assert torch.equal(*curves)
    assert all(map(torch.equal, *(pair.model.parameters() for pair in pairs)))

    plain, expected = pairs[0].plain, []
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3)
    for step in range(50):
        expected.append(pairs[0].plain_backward([step % 4]))
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(curves[0], torch.cat(expected), rtol=1e-4, atol=0)
    assert curves[0][-1] < 0.8 * curves[0][0]


def test_loss_curves_agree_and_a_run_repeats_bit_for_bit(folder):
    run_ranks(2, fifty_steps, folder)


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


def misuse(group, folder):
    pair = Pair(group, folder, max_in_flight=2)
    optimizer = torch.optim.SGD(pair.model.parameters(), 0.1)
    with pytest.raises(ValueError, match="parallel already"):
        parallelize(pair.model)
    with pytest.raises(ValueError, match="has no experts"):
        parallelize(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'slots' must be"):
        parallelize(pair.plain, slots=0)
    pair.plain_backward([0])  # a refused model is whole

    run_schedule(pair, "FB")
    torch.nn.utils.clip_grad_norm_(pair.model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="dense gradients differ between ranks"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="2 microbatches are in flight"):
        run_schedule(pair, "FFF")

    pair = Pair(group, folder, max_in_flight=2)
    pair.model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(RuntimeError, match="Too many are in flight"):
        run_schedule(pair, "FFFB")
    with pytest.raises(RuntimeError, match="have left the memory"):
        loss_of(pair.model.bfloat16(), batch(0, 0))


def test_misuse_is_an_error(folder):
    run_ranks(2, misuse, folder)
