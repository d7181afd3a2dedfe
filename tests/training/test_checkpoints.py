"""No way of saving or loading loses a rank's experts, or hands them to another rank."""

import io
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

from testbed.ranks import run_ranks
from tests.training.pair import (
    Pair,
    WithValueHead,
    assert_close,
    assert_same_weights,
    batch,
    loss_of,
    train,
    unchanged,
    whole,
)
from ultraep_vllm.training import checkpoints, parallelize

RELEASED = Path(__file__).parents[1] / "released"
ADVICE = "torch.distributed.checkpoint.save on every rank"


def load_by_torchs_recipe(model, optimizer, folder, **options):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder, **options)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def moments(model, optimizer):
    return [whole(optimizer.state[weight][name]) for weight in model.parameters() for name in ("exp_avg", "exp_avg_sq")]


def assert_same_moments(found, expected):
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(found, expected, strict=True))
    assert all(moment.any() for moment in found)


def trained_pair(group, folder):
    pair = Pair(group, folder)
    optimizer = torch.optim.AdamW(pair.model.parameters(), 1e-2)
    train(pair, 2, optimizer)
    return pair, optimizer


def save_or_load(group, folder, saved):
    if saved.exists():
        pair = Pair(group, folder)
        optimizer = torch.optim.AdamW(pair.model.parameters())
        load_by_torchs_recipe(pair.model, optimizer, saved)
    else:
        pair, optimizer = trained_pair(group, folder)
        state = dict(zip(("model", "optimizer"), get_state_dict(pair.model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=saved)
    with torch.no_grad():
        loss = loss_of(pair.model, batch(1, 7)).item()
    found = [moment.clone().numpy() for moment in moments(pair.model, optimizer)]
    assert train(pair, 1, optimizer).isfinite()
    return loss, found


@pytest.mark.slow
def test_torchs_recipe_loads_on_other_ranks_and_without_balancing(folder, tmp_path):
    results = [result for ranks in (2, 4) for result in run_ranks(ranks, save_or_load, folder, tmp_path / "saved")]
    plain = AutoModelForCausalLM.from_pretrained(folder)
    untrained = loss_of(plain, batch(1, 7)).item()
    optimizer = torch.optim.AdamW(plain.parameters())
    load_by_torchs_recipe(plain, optimizer, tmp_path / "saved", no_dist=True)
    expected = loss_of(plain, batch(1, 7)).item()
    assert abs(expected - untrained) > 1e-2
    for loss, found in results:
        assert loss == pytest.approx(expected, rel=1e-5)
        assert_same_moments([torch.from_numpy(moment) for moment in found], moments(plain, optimizer))


def load_released_checkpoints(group):
    """Each was saved on 2 ranks, after one step."""
    for folder in (RELEASED / "0.1/checkpoint", RELEASED / "60df0e6/checkpoint"):
        for as_the_docs_show in (True, False):
            plain, model = (AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)) for _ in range(2))
            parallel = parallelize(model)
            plain_optimizer, optimizer = (torch.optim.AdamW(module.parameters()) for module in (plain, model))
            load_by_torchs_recipe(plain, plain_optimizer, folder, no_dist=True)
            if as_the_docs_show:
                state = {"model": model.state_dict(), "optimizer": parallel.optimizer_state_dict(optimizer)}
                dcp.load(state, checkpoint_id=folder)
                model.load_state_dict(state["model"])
                parallel.load_optimizer_state_dict(optimizer, state["optimizer"])
            else:
                load_by_torchs_recipe(model, optimizer, folder)
            assert_same_weights(model, plain, tolerance=0)
            assert_same_moments(moments(model, optimizer), moments(plain, plain_optimizer))
            assert_close(loss_of(model, batch(1, 0) % 16), loss_of(plain, batch(1, 0) % 16), "loss")


def test_the_checkpoints_of_earlier_releases_load():
    run_ranks(3, load_released_checkpoints)


def saving_one_ranks_part(group, folder, saved):
    checkpoints.FIRST_SAVE_WAIT = timedelta(seconds=0.5)
    pair, optimizer = trained_pair(group, folder)
    states = [
        pair.model.state_dict(),
        {"epoch": 1, "optimizers": [optimizer.state_dict()]},
        SimpleNamespace(weights=pair.model.state_dict()),
        optimizer,
    ]
    for state in states:
        for target in (saved, io.BytesIO()) if group.rank == 0 else ():
            with pytest.raises(RuntimeError, match=f"not every rank is saving its own.*{ADVICE}"):
                torch.save(state, target)
    with pytest.raises(RuntimeError, match=ADVICE):
        safetensors.torch.save_file(pair.model.model.state_dict(), saved)
    for target in (saved, io.BytesIO()):
        with pytest.raises(TypeError, match=ADVICE):
            torch.save(pair.model, target)
    checkpoints.FIRST_SAVE_WAIT = timedelta(seconds=60)
    group.barrier()
    with pytest.raises(RuntimeError, match="would overwrite each other's experts"):
        torch.save(pair.model.state_dict(), saved)


def test_saving_one_ranks_part_raises_and_leaves_the_last_checkpoint(folder, tmp_path):
    saved = tmp_path / "model.pt"
    saved.write_text("the last checkpoint")
    run_ranks(2, saving_one_ranks_part, folder, saved)
    assert saved.read_text() == "the last checkpoint"


def a_file_for_each_rank(group, folder, saved):
    trained, trained_optimizer = trained_pair(group, folder)
    torch.save([trained.model.state_dict(), trained_optimizer.state_dict()], saved / f"{group.rank}.pt")
    group.barrier()
    own, foreign = (torch.load(saved / f"{rank}.pt") for rank in (group.rank, 1 - group.rank))
    shards = [tensor.to_local() for name, tensor in own[0].items() if ".experts." in name]
    assert all(shard.untyped_storage().nbytes() == shard.nbytes for shard in shards), "a replica was saved"

    model = Pair(group, folder).model
    optimizer = torch.optim.AdamW(model.parameters())
    unmarked = torch.utils._pytree.tree_map_only(DTensor, DTensor.to_local, own)
    for (weights, state), error in ((foreign, "another rank's shard"), (unmarked, "does not say which")):
        with unchanged(model):
            for assign in (False, True):
                with pytest.raises(RuntimeError, match=f"{error}.*{ADVICE}"):
                    model.load_state_dict(weights, assign=assign)
            with pytest.raises(RuntimeError, match=f"{error}.*{ADVICE}"):
                optimizer.load_state_dict(state)
        assert not optimizer.state
    model.load_state_dict(own[0])
    optimizer.load_state_dict(own[1])
    assert_same_weights(model, trained.model, tolerance=0)
    assert_same_moments(moments(model, optimizer), moments(trained.model, trained_optimizer))


def test_a_rank_loads_its_own_shard_and_never_another_ranks(folder, tmp_path):
    run_ranks(2, a_file_for_each_rank, folder, tmp_path)


def loading_into_a_wrapper(group, folder, saved):
    torch.manual_seed(0)
    trained = WithValueHead(trained_pair(group, folder)[0].model)
    torch.save(trained.state_dict(), saved / f"{group.rank}.pt")
    group.barrier()
    torch.manual_seed(1)
    wrapper = WithValueHead(Pair(group, folder).model)
    for assign in (False, True):
        with unchanged(wrapper), pytest.raises(RuntimeError, match="another rank's shard"):
            wrapper.load_state_dict(torch.load(saved / f"{1 - group.rank}.pt"), assign=assign)
    wrapper.load_state_dict(state_dict=torch.load(saved / f"{group.rank}.pt"))
    assert_same_weights(wrapper, trained, tolerance=0)


def test_a_wrapper_refuses_another_ranks_shard_before_its_own_weights_change(folder, tmp_path):
    run_ranks(2, loading_into_a_wrapper, folder, tmp_path)


def one_whole_file(group, folder, saved):
    trained, trained_optimizer = trained_pair(group, folder)
    options = StateDictOptions(full_state_dict=True)
    state = get_state_dict(trained.model, trained_optimizer, options=options)
    if group.rank == 0:
        torch.save(state, saved)
    group.barrier()
    weights, state = torch.load(saved)
    for by_torchs_recipe in (True, False):
        model = Pair(group, folder).model
        optimizer = torch.optim.AdamW(model.parameters())
        if by_torchs_recipe:
            copies = torch.load(saved)
            set_state_dict(model, optimizer, model_state_dict=copies[0], optim_state_dict=copies[1], options=options)
        else:
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        assert_same_weights(model, trained.model, tolerance=0)
        assert_same_moments(moments(model, optimizer), moments(trained.model, trained_optimizer))


def test_a_whole_state_dict_saves_on_one_rank_and_loads_on_all(folder, tmp_path):
    run_ranks(3, one_whole_file, folder, tmp_path / "whole.pt")
