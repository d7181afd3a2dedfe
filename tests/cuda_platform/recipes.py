"""The expert-parallel commands of vllm-project/recipes at 8959cf6 and of llm-d's guide `wide-ep-lws`.

Each model is one MoE layer of its real shape, in a class of vLLM's that routes as the model does.
"""

import json
from dataclasses import dataclass, field, replace

from testbed.cuda_platform.models import QUANTIZATIONS, tiny_model
from ultraep_vllm.core.hardware import MODELS, ModelShape

_GROUPED = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
}
_V4 = {"topk_method": "noaux_tc", "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
_MINIMAX_ROUTER = {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 64}
# For each model type: its class, what its config calls the number of experts and their width, and other settings.
_FAMILIES = {
    "deepseek_v3": ("DeepseekV3", "n_routed_experts", "moe_intermediate_size", _GROUPED),
    "deepseek_v4": ("DeepseekV4", "n_routed_experts", "moe_intermediate_size", _V4),
    "qwen3_moe": ("Qwen3Moe", "num_experts", "moe_intermediate_size", {"norm_topk_prob": True}),
    "qwen3_next": ("Qwen3Next", "num_experts", "moe_intermediate_size", {"layer_types": ["full_attention"]}),
    "minimax_m2": ("MiniMaxM2", "num_local_experts", "intermediate_size", _MINIMAX_ROUTER),
    "llama4_text": ("Llama4", "num_local_experts", "intermediate_size", {}),
    "nemotron_h": (
        "NemotronH",
        "n_routed_experts",
        "moe_intermediate_size",
        {"hybrid_override_pattern": "E", "n_shared_experts": 0},
    ),
    "gpt_oss": ("GptOss", "num_local_experts", "intermediate_size", {}),
}
# The weight type, the bytes of a weight, and the speed of the arithmetic.
_FORMS = {"bf16": ("bf16", 2, 1), "fp8 block": ("fp8_block", 1, 2), "fp8 modelopt": ("fp8", 1, 2)}
_FORMS |= {"nvfp4": ("nvfp4", 4.5 / 8, 4), "int4 ct": ("int4", 4.5 / 8, 1)}
_FORMS |= {"gpt-oss": ("mxfp4", 4.25 / 8, 1), "fp4 experts": ("mxfp4", 4.25 / 8, 1)}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    family: str
    shape: ModelShape
    form: str = "fp8 block"
    settings: dict = field(default_factory=dict)

    def quantized(self):
        weight_type, nbytes, speed = _FORMS[self.form]
        return replace(self.shape, weight_type=weight_type, bytes_per_weight=nbytes, speed=speed)

    def shrunk(self):
        attention = {"num_attention_heads": 16, "num_key_value_heads": 2, "q_lora_rank": 256, "o_lora_rank": 128}
        shape = replace(self.shape, num_experts=32, hidden_size=512, intermediate_size=256)
        return replace(self, shape=shape, settings=self.settings | (attention if "deepseek" in self.family else {}))

    def write(self, folder):
        architecture, experts, width, settings = _FAMILIES[self.family]
        config = {"architectures": [f"{architecture}ForCausalLM"], "model_type": self.family, "dtype": "bfloat16"}
        config |= {"num_hidden_layers": 1, "vocab_size": 256, "hidden_size": self.shape.hidden_size}
        config |= {
            experts: self.shape.num_experts,
            width: self.shape.intermediate_size,
            "num_experts_per_tok": self.shape.top_k,
        }
        config |= {"max_position_embeddings": 4096} | settings | self.settings
        if quantization := QUANTIZATIONS["fp8 block" if self.form == "fp4 experts" else self.form]:
            config["quantization_config"] = quantization
        folder.mkdir()
        if self.family == "gpt_oss":
            return tiny_model(folder, "gpt-oss", **config, num_attention_heads=8, num_key_value_heads=8)
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)


def _shape(experts, top_k, hidden, inner):
    return ModelShape(1, experts, top_k, hidden, inner, active_parameters=0)


_R1 = Checkpoint("DeepSeek-R1", "deepseek_v3", MODELS["deepseek-v3"], settings={"n_group": 8, "topk_group": 4})
_V4_FLASH = Checkpoint("DeepSeek-V4-Flash", "deepseek_v4", _shape(256, 6, 4096, 2048), "fp4 experts")
_KIMI = Checkpoint("Kimi-K2", "deepseek_v3", _shape(384, 8, 7168, 2048))
_KIMI_INT4 = replace(_KIMI, name="Kimi-K2.5", form="int4 ct")
_GLM = Checkpoint("GLM-5.2", "deepseek_v3", _shape(256, 8, 6144, 2048), "nvfp4")
_CODER = Checkpoint("Qwen3-Coder-480B", "qwen3_moe", _shape(160, 8, 6144, 2560))
_QWEN = Checkpoint("Qwen3-235B", "qwen3_moe", MODELS["qwen3-235b"], "bf16")
_NEXT = Checkpoint("Qwen3-Next", "qwen3_next", _shape(512, 10, 2048, 512), "bf16")
_QWEN_35 = Checkpoint("Qwen3.5-397B", "qwen3_next", _shape(512, 10, 4096, 1024), "nvfp4")
_MINIMAX = Checkpoint("MiniMax-M2.7", "minimax_m2", _shape(256, 8, 3072, 1536))
_SCOUT = Checkpoint("Llama-4-Scout", "llama4_text", _shape(16, 1, 5120, 8192), "fp8 modelopt")
_NEMOTRON = Checkpoint("Nemotron-3-Super", "nemotron_h", _shape(512, 22, 1024, 2688), "nvfp4")
_GPT_OSS = Checkpoint("gpt-oss-120b", "gpt_oss", MODELS["gpt-oss-120b"], "gpt-oss")
_DEEP_GEMM = "--moe-backend deep_gemm --all2all-backend"
_SPECULATING = "-dp 4 --speculative-config.num_speculative_tokens 1 --speculative-config.method"
_MEGA = "-dp 8 --moe-backend deep_gemm_mega_moe"


@dataclass(frozen=True)
class Recipe:
    number: int  # commands with one number are forms of one recipe
    checkpoint: Checkpoint
    gpu: str
    flags: str  # the first two words give the ranks; capitals set a variable

    @property
    def name(self):
        """A name that no other command has, for test ids."""
        words = self.flags.split()
        # The forms of one recipe differ in their model, in their parallelism, or in their last word.
        ending = words[2:][-1:]
        return "-".join([str(self.number), self.checkpoint.name, words[0].lstrip("-") + words[1], *ending])

    @property
    def ranks(self):
        return int(self.flags.split()[1])

    @property
    def machine(self):
        return {"h200": "sm_90", "b200": "sm_100"}[self.gpu]


RECIPES = [
    Recipe(1, _R1, "h200", "-tp 8"),
    Recipe(1, _R1, "h200", "-dp 8"),
    Recipe(2, _CODER, "h200", "-dp 8"),
    Recipe(2, replace(_QWEN_35, form="fp8 block"), "h200", "-dp 8"),
    Recipe(2, _MINIMAX, "h200", "-dp 8"),
    Recipe(3, _QWEN, "h200", "-tp 8"),
    Recipe(4, _KIMI, "h200", "-dp 16 --data-parallel-size-local 8 --max-num-batched-tokens 8192"),
    Recipe(5, _R1, "h200", f"-dp 16 {_DEEP_GEMM} deepep_high_throughput"),
    Recipe(6, _V4_FLASH, "h200", "-dp 4 --max-num-batched-tokens 16384"),
    Recipe(6, _KIMI_INT4, "h200", "-tp 8"),
    Recipe(7, replace(_R1, form="nvfp4"), "b200", "-dp 4"),
    Recipe(7, _QWEN_35, "b200", "-dp 4"),
    Recipe(7, replace(_KIMI_INT4, form="nvfp4"), "b200", "-dp 4"),
    Recipe(8, replace(_R1, form="nvfp4"), "b200", "-tp 4"),
    Recipe(8, _GLM, "b200", "-tp 8"),
    Recipe(9, _GPT_OSS, "b200", "-tp 8"),
    Recipe(9, _NEMOTRON, "b200", "-tp 8"),
    Recipe(10, _QWEN, "b200", "-tp 8"),
    Recipe(11, _SCOUT, "b200", "-tp 8 --max-num-batched-tokens 8192"),
    Recipe(12, _KIMI_INT4, "b200", "-tp 8 VLLM_USE_FLASHINFER_MOE_INT4=1"),
    Recipe(13, _NEXT, "h200", "-tp 4"),
    Recipe(14, _R1, "h200", f"-dp 16 --max-num-batched-tokens 256 --enable-dbo {_DEEP_GEMM} deepep_low_latency"),
    Recipe(15, _GPT_OSS, "h200", "-tp 8"),
    Recipe(15, _GPT_OSS, "h200", "-dp 8"),
    Recipe(16, _V4_FLASH, "b200", _MEGA),
    Recipe(17, _V4_FLASH, "h200", "-dp 8 --enable-sleep-mode --max-num-batched-tokens 16384"),
    Recipe(18, _V4_FLASH, "b200", f"{_MEGA} VLLM_USE_RUST_FRONTEND=1"),
    Recipe(19, _QWEN_35, "b200", f"{_SPECULATING} mtp"),
    Recipe(19, _QWEN_35, "b200", f"{_SPECULATING} ngram"),
    Recipe(
        20,
        _R1,
        "h200",
        f"-dp 16 --enable-dbo --enable-eplb --eplb-config.num_redundant_experts 32 {_DEEP_GEMM} deepep_high_throughput",
    ),
]
