"""torchtitan's Qwen3 MoE, parallelized by torchtitan, against the same model in one process.

torchtitan's attention kernels need a GPU, so torch's own stands in, and the loop stands in for its trainer.
"""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from testbed.ranks import run_ranks
from ultraep_vllm.vllm_compat.patching import wrap

TOKENS, VOCABULARY, STEPS = 48, 64, 20
OVERRIDE = "ultraep_vllm.training.titan.balanced", {"copy_cost": 1}


def adapt_to_older_torch():
    """torchtitan is made for torch 2.15, and vLLM needs 2.14. None of these three is used here."""
    if torch.__version__ < "2.15":
        pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = object
        wrap(
            MixedPrecisionPolicy,
            "__init__",
            lambda init, *args, param_dtype_override_fn=None, **kwargs: init(*args, **kwargs),
        )


def model_config(parallelism):
    from torchtitan.models.common.attention import InnerAttention
    from torchtitan.models.qwen3 import flavors

    class PlainAttention(InnerAttention):
        @dataclass(kw_only=True, slots=True)
        class Config(InnerAttention.Config):
            pass

        def __init__(self, config):
            super().__init__()

        def forward(self, q_THK, k_THK, v_THV, *, scale, enable_gqa, **_):
            heads = (tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV))
            output = scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=enable_gqa)
            return output.transpose(0, 1)

    small = {"n_layers": 2, "n_heads": 2, "n_kv_heads": 1, "moe_hidden_dim": 16, "num_experts": 8, "top_k": 2}
    layers, moe = flavors._build_qwen3_moe_layers, flavors.make_moe_config
    with (
        mock.patch.object(flavors, "_build_qwen3_moe_layers", lambda **sizes: layers(**sizes | small)),
        mock.patch.object(flavors, "get_attention_config", return_value=PlainAttention.Config()),
        # One process would take that loss over both ranks' tokens together.
        mock.patch.object(flavors, "make_moe_config", lambda **parts: moe(**parts | {"aux_loss_coeff": None})),
    ):
        return flavors.build_model_config("debugmodel_moe", parallelism=parallelism, seq_len=TOKENS)


def losses(group, weights, overrides, dtype="float32", steps=STEPS):
    """Each step's loss on each of two batches. `weights` is a file, which one process writes."""
    adapt_to_older_torch()
    from torchtitan.config.configs import TrainingConfig
    from torchtitan.config.override import OverrideConfig, apply_overrides
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed import parallelism_context
    from torchtitan.distributed.activation_remat import DefaultActivationRematConfig
    from torchtitan.distributed.utils import clip_grad_norm_

    parallelism_context.device_type = group.device.type
    parallelism = ParallelismConfig(expert_parallel_degree=group.size, data_parallel_shard_degree=group.size)
    topology = mock.Mock(world_size=group.size, real_pp_group_for_fake_spmd=None)
    context = parallelism_context.ParallelismContext.from_config(parallelism, topology, dump_folder="")
    context.build_mesh()
    config = model_config(parallelism)
    apply_overrides(OverrideConfig(imports=overrides), config)
    with context.activate_spmd(), torch.device("meta"):
        model = config.build()
    if group.size > 1:
        model.parallelize(
            parallelism_context=context,
            training=TrainingConfig(mixed_precision_param=dtype),
            parallelism=parallelism,
            local_compile_regions=[],
            activation_remat=DefaultActivationRematConfig(),
            dump_folder="",
        )
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo lacks NCCL's scaled sum
    torch.manual_seed(0)
    with context.activate_spmd():
        with torch.no_grad():
            model.to_empty(device=group.device).init_weights(buffer_device=None)
        if group.size == 1:
            torch.save(model.state_dict(), weights)
        else:
            set_model_state_dict(model, torch.load(weights), options=StateDictOptions(full_state_dict=True))
        # At 1e-3 this model's loss spikes, which magnifies float32's own rounding past the tolerance.
        optimizer, found = torch.optim.AdamW(model.parameters(), 2e-4), []
        for step in range(steps):
            for part in range(2)[group.rank :: group.size]:
                tokens = torch.randint(
                    VOCABULARY, (TOKENS + 1,), generator=torch.Generator().manual_seed(step % 4 + 9 * part)
                )
                loss = cross_entropy(model(tokens[:-1]).float(), tokens[1:])
                loss.backward()
                found.append(loss.item())
            found.append(clip_grad_norm_(list(model.parameters()), 1).item())
            optimizer.step()
            optimizer.zero_grad()
    if overrides:
        assert model.layers["0"].feed_forward.routed_experts.experts.recorder.report(None).totals.borrowed.sum() > 0
    return torch.tensor(found).view(steps, -1).numpy()


def alone(group, weights):
    """torchtitan's own experts always round to bfloat16, which would hide an error of 1e-5."""
    with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor):
        found = losses(group, weights, [])
    with pytest.raises(ValueError, match="raise expert_parallel_degree"):
        losses(group, weights, [OVERRIDE])
    return found


@pytest.mark.slow
def test_twenty_steps_on_two_ranks_equal_one_process(tmp_path):
    (expected,) = run_ranks(1, alone, tmp_path / "weights")
    assert expected[-1, 0] < 0.9 * expected[0, 0]
    runs = (run_ranks(2, losses, tmp_path / "weights", [OVERRIDE], *options) for options in ((), ("bfloat16", 3)))
    for rank, (exact, in_bfloat16) in enumerate(zip(*runs, strict=True)):
        assert exact[:, 0] == pytest.approx(expected[:, rank], abs=1e-5)
        assert exact[:, 1] == pytest.approx(expected[:, 2], rel=1e-4)
        assert in_bfloat16 == pytest.approx(exact[:3], rel=0.03)
