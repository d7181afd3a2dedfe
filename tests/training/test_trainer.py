"""Hugging Face's `Trainer`, against the stock one in one process."""

import os

import pytest
import torch
import transformers

from tests.support.ranks import run_ranks
from tests.training.pair import shard
from ultraep_vllm.training import parallelize
from ultraep_vllm.training.trainer import Trainer

STEPS = 20


def run(trainer_class, model, output, batch_size, resume=None):
    tokens = torch.randint(256, (64, 12), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": each, "labels": each} for each in tokens]
    arguments = transformers.TrainingArguments(
        output,
        use_cpu=True,
        max_steps=STEPS,
        learning_rate=1e-3,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_steps=12,
        disable_tqdm=True,
    )
    trainer = trainer_class(model, arguments, train_dataset=data, eval_dataset=data[:16])
    trainer.train(resume)
    steps = [each for each in trainer.state.log_history if "loss" in each]
    return [*(each["loss"] for each in steps), trainer.evaluate()["eval_loss"]], [each["grad_norm"] for each in steps]


def alone(group, folder, output):
    return run(transformers.Trainer, transformers.AutoModelForCausalLM.from_pretrained(folder), output, 4)


def together(group, folder, output):
    os.environ.update(RANK=str(group.rank), LOCAL_RANK=str(group.rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    plain, first, second = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(3))
    for model in (first, second):
        parallel = parallelize(model, copy_cost=1)
        shard(model)
    results = [run(Trainer, plain, output / "plain", 2), run(Trainer, first, output, 2)]
    results.append(run(Trainer, second, output / "resumed", 2, str(output / "checkpoint-12")))
    assert parallel.experts.recorder.report(None).totals.batches[0] == 2 * (STEPS - 12) + 1
    return results


def test_losses_and_clipped_norms_equal_one_process_also_under_fsdp_and_when_resumed(folder, tmp_path):
    ((losses, norms),) = run_ranks(1, alone, folder, tmp_path / "alone")
    assert min(norms) > 1, "the default clipping never acted"
    for found_losses, found_norms in run_ranks(2, together, folder, tmp_path / "together")[0]:
        assert found_losses == pytest.approx(losses, abs=1e-5)
        assert found_norms == pytest.approx(norms, rel=1e-4)
