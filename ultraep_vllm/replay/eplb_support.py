"""The models whose experts vLLM's `--enable-eplb` moves. It passes over the others, mostly in silence.

Replay runs without vLLM, so the list is kept here. tests/replay/test_recommendation.py holds it to vLLM's source.
"""

from ultraep_vllm.core.hardware import ModelShape

# These classes implement vLLM's `MixtureOfExperts`, or wrap a language model that does.
ARCHITECTURES = frozenset(
    """
    AXK1ForCausalLM AfmoeForCausalLM AliceAIForCausalLM AriaForConditionalGeneration BeamForCausalLM
    DeepseekForCausalLM DeepseekV2ForCausalLM DeepseekV32ForCausalLM DeepseekV3ForCausalLM DeepseekV4ForCausalLM
    ErgoForCausalLM Ernie4_5_MoeForCausalLM FlexOlmoForCausalLM Gemma4ForCausalLM Glm4MoeForCausalLM
    Glm4MoeLiteForCausalLM Glm5NextForCausalLM Glm5NextForConditionalGeneration GlmMoeDsaForCausalLM
    HunYuanMoEV1ForCausalLM InternS1ProForConditionalGeneration InternS2MobiusForConditionalGeneration
    InternS2PreviewForConditionalGeneration K2HorizonForCausalLM KimiK25ForConditionalGeneration KimiLinearForCausalLM
    Kolibri1ForCausalLM Lfm2MoeForCausalLM Llama4ForCausalLM Llama4ForConditionalGeneration MellumForCausalLM
    MiMoV2FlashForCausalLM MiMoV2ForCausalLM MistralLarge3ForCausalLM MixtralForCausalLM
    MuseSparkForConditionalGeneration NemotronHForCausalLM NemotronHPuzzleForCausalLM OlmoeForCausalLM
    PanguProMoEV2ForCausalLM PanguUltraMoEForCausalLM Param2MoEForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM
    Qwen3NextForCausalLM Qwen3VLMoeForConditionalGeneration Qwen3_5MoeForCausalLM Qwen3_5MoeForConditionalGeneration
    Qwen4ExpForCausalLM Qwen4ExpForConditionalGeneration Qwen4MoeForConditionalGeneration SarvamMLAForCausalLM
    SarvamMoEForCausalLM Step3p5ForCausalLM Step5ForCausalLM
    """.split()  # noqa: SIM905
)
# vLLM refuses EPLB with the kernel that it chooses for these.
_UNSUPPORTED_TYPES = ("int4", "int8")


def why_eplb_cannot_serve(model: ModelShape) -> str | None:
    """None if it can, or if the config does not name its architecture."""
    if model.architecture is not None and model.architecture not in ARCHITECTURES:
        return f"vLLM's EPLB does not move the experts of {model.architecture}"
    if model.weight_type in _UNSUPPORTED_TYPES:
        return f"vLLM's EPLB does not move {model.weight_type} experts"
    return None
