"""Tiny checkpoints of real architectures, and what transformers answers with them."""

from pathlib import Path
from typing import NamedTuple

import torch

CONTEXT = 4096
FAMILIES = ["granitemoe", "qwen3_moe", "qwen2_moe", "mixtral", "deepseek_v3", "glm4_moe", "gpt_oss"]
_HIDDEN, _INTERMEDIATE = 64, 32
_END = "<|end|>"
_SPECIAL_TOKENS = [_END, "<|system|>", "<|user|>", "<|assistant|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


class Reference(NamedTuple):
    prompt_ids: list[int]
    tokens: list[int]
    """The greedy continuation. It runs past an end token, as vLLM's does with `ignore_eos`."""
    prompt_logprobs: list[float]
    """Of each prompt token but the first."""
    logprobs: torch.Tensor
    """[len(tokens), vocabulary]: the distribution that each of `tokens` was picked from."""


def tiny_checkpoint(folder, family="granitemoe", *, experts=8, top_k=2, layers=3, seed=0, **overrides) -> Path:
    """Write a float32 model with a byte-level tokenizer to `folder`. `overrides` go into its config.

    vLLM serves it in bfloat16 unless it is given `--dtype float32`. In deepseek_v3 and glm4_moe the first of the
    `layers` is dense, and a multi-token-prediction layer follows the last.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = _byte_tokenizer()
    routing = {"num_experts_per_tok": top_k}
    qwen = {**routing, "num_experts": experts, "moe_intermediate_size": _INTERMEDIATE}
    grouped = {
        **routing,
        "n_routed_experts": experts,
        "moe_intermediate_size": _INTERMEDIATE,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 1.5,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
    }
    llama4 = {"num_experts_per_tok": 1, "num_local_experts": experts, "intermediate_size_mlp": _INTERMEDIATE}
    latent = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    # transformers implies these two; vLLM reads them from the published config.
    scoring = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    minimax = {"scoring_func": "sigmoid", "use_routing_bias": True, "head_dim": 16, "rotary_dim": 16}
    model_type, settings = {
        "granitemoe": ("granitemoe", {**routing, "num_local_experts": experts, "attention_multiplier": 0.25}),
        "qwen3_moe": ("qwen3_moe", {**qwen, "norm_topk_prob": True}),
        "qwen2_moe": ("qwen2_moe", {**qwen, "shared_expert_intermediate_size": _INTERMEDIATE}),
        "mixtral": ("mixtral", {**routing, "num_local_experts": experts}),
        "deepseek_v3": ("deepseek_v3", {**grouped, **latent, **scoring, "num_key_value_heads": 4}),
        "glm4_moe": ("glm4_moe", {**grouped, "head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
        "gpt_oss": ("gpt_oss", {**routing, "num_local_experts": experts, "head_dim": 16, "sliding_window": 32}),
        "minimax_m2": ("minimax_m2", {**routing, **minimax, "num_local_experts": experts}),
        "llama4": ("llama4_text", {**llama4, "head_dim": 16, "pad_token_id": None}),
        "dense": ("llama", {}),
    }[family]
    common = {
        "vocab_size": len(tokenizer),
        "hidden_size": _HIDDEN,
        "intermediate_size": _INTERMEDIATE,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = AutoConfig.for_model(model_type, **(common | settings | overrides))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    _randomize(model, generator)
    model.save_pretrained(folder)
    if getattr(config, "num_nextn_predict_layers", 0):
        _add_prediction_layer(Path(folder) / "model.safetensors", config.num_hidden_layers, generator)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def reference(model, prompts, new_tokens=8) -> list[Reference]:
    """transformers' answer in float32 to each prompt (a text or token ids). `model` is a folder or a hub name."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    return [
        answer(network, tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt), new_tokens)
        for prompt in prompts
    ]


@torch.no_grad()
def answer(network, prompt_ids, new_tokens):
    prompt = torch.tensor([prompt_ids])
    prompt_logprobs = network(prompt).logits[0, :-1].log_softmax(-1).gather(1, prompt[0, 1:, None])[:, 0].tolist()
    generated = network.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=new_tokens,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = generated.sequences[0, len(prompt_ids) :].tolist()
    return Reference(prompt_ids, tokens, prompt_logprobs, torch.cat(generated.logits).log_softmax(-1))


@torch.no_grad()
def _randomize(model, generator):
    def noise(*shape):
        return torch.randn(shape, generator=generator)

    # Every token carries this direction, and each router likes it for its low-numbered experts: rank 0 runs hot.
    shared = noise(_HIDDEN).sign()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.copy_(1 + 0.1 * noise(*weight.shape))
        elif "embed_tokens" in name:
            weight.copy_(noise(*weight.shape) + 0.7 * shared)
        elif name.endswith(("bias", "sinks")):
            weight.copy_(noise(*weight.shape) * (1 if name.endswith("sinks") else 0.2))
        elif ".router." in name or name.endswith(".gate.weight"):
            liking = torch.linspace(1.5, -1.5, len(weight))[:, None]
            weight.copy_(noise(*weight.shape) / _HIDDEN**0.5 + liking * shared / _HIDDEN)
        else:
            weight.copy_(noise(*weight.shape) / weight.shape[-1] ** 0.5)
            if weight.shape[-1] == _HIDDEN:
                # Only the routers may see the shared direction, or every prompt would get the same answer.
                weight.sub_((weight @ shared)[..., None] * shared / _HIDDEN)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.copy_(0.05 * noise(*bias.shape))


def _add_prediction_layer(file, index, generator):
    """transformers neither builds nor reads this layer: a decoder layer like the last, between an input and a head."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(file)
    last, norm = f"model.layers.{index - 1}.", tensors["model.norm.weight"]
    layer = {name.removeprefix(last): tensor for name, tensor in tensors.items() if name.startswith(last)}
    layer |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
    layer = {name: _shuffled(tensor, generator) for name, tensor in layer.items()} | {
        "eh_proj.weight": torch.randn(_HIDDEN, 2 * _HIDDEN, generator=generator) / _HIDDEN**0.5,
        "embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
        "shared_head.head.weight": tensors["lm_head.weight"].clone(),
    }
    tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})


def _shuffled(tensor, generator):
    return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view_as(tensor)


def _byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, chat_template=_CHAT_TEMPLATE)
