"""Fine-tune, `save_pretrained`, `vllm serve`."""

import pytest
import torch
from transformers import AutoTokenizer

from testbed.checkpoints import answer
from testbed.ranks import run_ranks
from testbed.serving import assert_balanced_answers, balanced, tiny
from tests.training.pair import Pair, shard, train


def fine_tune(group, folder, prompts, saved):
    """Returns the answers of the model that is still spread over the ranks."""
    pair = Pair(group, folder)
    shard(pair.model)
    train(pair, 4, torch.optim.AdamW(pair.model.parameters(), 1e-2))
    pair.model.save_pretrained(saved)
    answers = [answer(pair.model.eval(), prompt, 8) for prompt in prompts]
    return [each._replace(logprobs=each.logprobs.numpy()) for each in answers]


@pytest.mark.slow
def test_a_fine_tuned_model_is_served_with_the_trainers_answers(tmp_path):
    model = tiny("qwen3_moe", experts=16, top_k=4)
    answers, _ = run_ranks(2, fine_tune, model.path, [each.prompt_ids for each in model.references], tmp_path)
    assert [each.tokens for each in answers] != [each.tokens for each in model.references]
    AutoTokenizer.from_pretrained(model.path).save_pretrained(tmp_path)
    with balanced(tmp_path, "-tp", 2) as server:
        assert_balanced_answers(server, [each._replace(logprobs=torch.tensor(each.logprobs)) for each in answers])
