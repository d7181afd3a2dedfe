"""The override around vLLM's real Triton expert kernel, which runs in the interpreter."""

from unittest import mock

import torch

from tests.executor.layers import EXPERTS, HIDDEN, SETTINGS, TOP_K, build, loading_for, vllm_rank
from tests.runtime.model import skewed_ids
from tests.support.ranks import run_ranks
from tests.support.serving import tiny
from ultraep_vllm.runtime.start import start_balancers

TOKENS = 24


def triton_experts(group, model):
    with vllm_rank(group, model) as config:
        from vllm.forward_context import set_forward_context

        from ultraep_vllm.executor import experts, weights

        loading = loading_for(config, group, banks=2)
        target = build(config, "layers.0.mlp", dtype=torch.float32)
        assert loading.layout.rows == 8
        draft = build(config, "layers.1.mlp", dtype=torch.float32)
        whole = {
            layer: [torch.cat(group.gather(each.data.clone())) for each in (layer.w13_weight, layer.w2_weight)]
            for layer in (target, draft)
        }
        for layer in whole:
            layer.quant_method.process_weights_after_loading(layer)
        assert type(target.quant_method.moe_kernel.fused_experts).__name__ == "TritonExperts"
        assert (len(target.w2_weight), len(draft.w2_weight)) == (8, 4)
        banks = start_balancers(loading.store, weights.expert_shape(target), SETTINGS, max_tokens=TOKENS)
        target.bind(banks, 0)

        def check(layer, seed, tokens):
            generator = torch.Generator().manual_seed(seed)
            x, scores = (torch.randn(tokens, width, generator=generator) for width in (HIDDEN, TOP_K))
            ids = skewed_ids(seed, tokens, EXPERTS)
            with set_forward_context(None, config):
                output = layer.forward_modular(x.clone(), scores, ids)
            gate, up = torch.einsum("tkoi,ti->tko", whole[layer][0][ids], x).chunk(2, 2)
            expected = torch.einsum(
                "tkoi,tki,tk->to", whole[layer][1][ids], torch.nn.functional.silu(gate) * up, scores
            )
            torch.testing.assert_close(sum(group.gather(output.clone())), expected, atol=1e-4, rtol=1e-4)

        check(draft, 0, TOKENS)
        check(target, 0, 3)
        for bank in range(2):
            with mock.patch.object(experts, "dbo_current_ubatch_id", return_value=bank):
                check(target, bank + 1, TOKENS)
            assert banks[bank].router.plans.slot_quota.sum() > 0


def test_the_triton_kernel_on_two_banks_beside_a_draft_layer():
    run_ranks(2, triton_experts, tiny().path, triton="interpreted")
