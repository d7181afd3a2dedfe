"""Any model's config, on each GPU."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig

from testbed.cuda_platform.models import QUANTIZATIONS
from testbed.serving import granite
from tests.replay.test_commands import GRANITE
from ultraep_vllm.cli.main import main
from ultraep_vllm.core.cost_model import modelled_costs
from ultraep_vllm.core.hardware import GPUS, MODELS
from ultraep_vllm.core.model_config import find_model

RELEASED = GRANITE.parents[3] / "tests/released/0.1/trace.safetensors"
CONFIGS = Path(__file__).with_name("configs")  # They are made after public ones, and have 8 experts.
PLAIN = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "vocab_size": 100,
    "num_hidden_layers": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
INT4 = {"num_bits": 4, "type": "int", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}


@pytest.fixture
def find(tmp_path):
    def write_and_find(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return find_model(str(tmp_path))

    return write_and_find


def groups(*targets_and_weights, **fields):
    schemes = [{"targets": [target], "weights": weights} for target, weights in targets_and_weights]
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(schemes))} | fields


def mixed(layer_to_algorithm):
    layers = {f"model.layers.{layer}": {"quant_algo": algorithm} for layer, algorithm in layer_to_algorithm.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def from_config(folder, model_type, **settings):
    (folder / "config.json").write_text(json.dumps(AutoConfig.for_model(model_type).to_dict() | settings), "utf-8-sig")
    return find_model(str(folder))


def assert_same_shape(found, name):
    """The published counts of active parameters are rounded, and some leave out the head."""
    assert found.active_parameters == pytest.approx(MODELS[name].active_parameters, rel=0.06)
    assert replace(found, active_parameters=0) == replace(MODELS[name], active_parameters=0)


@pytest.mark.parametrize(
    ("model_type", "form", "name"),
    [
        ("deepseek_v3", "fp8 block", "deepseek-v3"),
        ("mixtral", "bf16", "mixtral-8x7b"),
        ("gpt_oss", "gpt-oss", "gpt-oss-120b"),
    ],
)
def test_transformers_default_configs_give_the_published_shapes(tmp_path, model_type, form, name):
    assert_same_shape(from_config(tmp_path, model_type, quantization_config=QUANTIZATIONS[form]), name)


def test_a_name_on_the_hub():
    assert_same_shape(find_model(granite()), "granite-1b")


def test_each_quantization_has_its_bytes_and_its_speed(tmp_path):
    forms = {"fp8 channel": (1, 2), "fp8 modelopt": (1, 2), "nvfp4": (0.5625, 4), "int4 ct": (0.5625, 1)}
    for form, expected in (forms | {"awq": (0.515625, 1)}).items():
        model = from_config(tmp_path, "qwen3_moe", quantization_config=QUANTIZATIONS[form])
        assert (model.bytes_per_weight, model.speed) == expected


def test_a_multimodal_config_with_dense_layers_between(tmp_path):
    text = AutoConfig.for_model("llama4_text", num_hidden_layers=4, interleave_moe_layer_step=2).to_dict()
    (tmp_path / "other.json").write_text(json.dumps({"text_config": text}))
    assert find_model(str(tmp_path / "other.json")).dense_layers == (0, 2)


def test_a_model_that_cannot_be_used_says_why(tmp_path):
    with pytest.raises(ValueError, match=r"found no config\.json"):
        find_model(str(tmp_path))
    with pytest.raises(ValueError, match="Is it a Mixture-of-Experts model"):
        from_config(tmp_path, "llama")
    with pytest.raises(ValueError, match="'gguf' is not known"):
        from_config(tmp_path, "mixtral", quantization_config={"quant_method": "gguf"})


@pytest.mark.parametrize(
    ("name", "expert_bytes", "weight_type", "dense_layers"),
    [
        ("latent-experts", 6_291_456, "bf16", ()),
        ("nvfp4-over-fp4", 3_538_944, "nvfp4", ()),
        ("two-quantization-groups", 3_538_944, "nvfp4", ()),
        ("mixed-precision", 3_538_944, "nvfp4", ()),
        ("block-types", pytest.approx(8_388_608, rel=1e-3), "bf16", (0, 2, 3)),
        ("block-types-no-count", pytest.approx(8_388_608, rel=1e-3), "bf16", (0, 2, 3)),
        ("listed-layers", 12_582_912, "bf16", (0, 1)),
        ("zero-experts", 12_582_912, "bf16", ()),
        ("no-rotary-part", 12_582_912, "bf16", ()),
        ("thinker", 12_582_912, "bf16", ()),
    ],
)
def test_each_familys_experts(name, expert_bytes, weight_type, dense_layers):
    model = find_model(str(CONFIGS / f"{name}.json"))
    assert (model.num_moe_layers, model.num_experts, model.top_k, model.dense_layers) == (2, 8, 2, dense_layers)
    assert (model.expert_bytes, model.weight_type) == (expert_bytes, weight_type)


@pytest.mark.parametrize(("name", "share"), [("implied-shared-expert", 0.425), ("low-rank-attention", 0.197)])
def test_the_experts_share_counts_the_whole_model(name, share):
    assert round(find_model(str(CONFIGS / f"{name}.json")).expert_share, 3) == share


def test_a_placement_has_a_hybrid_models_layer_numbers(capsys):
    options = ["--ranks", "2", "--model", str(CONFIGS / "block-types.json"), "--format", "tensorrt"]
    assert main(["place", str(CONFIGS / "loads.csv"), *options]) == 0
    assert list(yaml.safe_load(capsys.readouterr().out)["initial_global_assignments"]) == [1, 4]


@pytest.mark.parametrize("attention", [{"num_key_value_heads": 2}, {"kv_lora_rank": 8, "q_lora_rank": 12}])
def test_the_keys_alone_agree_with_the_built_model(find, attention):
    is_latent = "kv_lora_rank" in attention
    config = PLAIN | attention | {"first_k_dense_replace": 1, "intermediate_size": 96, "n_shared_experts": 2}
    config |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 4, "v_head_dim": 16, "n_group": 2, "topk_group": 1}
    built = find(config | {"model_type": "deepseek_v3" if is_latent else "glm4_moe"})
    routers = 3 * 8 * 64
    assert find(config) == replace(built, architecture=None, active_parameters=built.active_parameters - routers)
    assert built.architecture == ("DeepseekV3ForCausalLM" if is_latent else "Glm4MoeForCausalLM")


def test_an_unknown_type_is_built_by_its_architecture_and_no_code_is_fetched(find, tmp_path):
    (tmp_path / "remote.py").write_text("raise SystemExit")
    remote = {"auto_map": {"AutoConfig": "remote.Config"}, "attn_implementation": "someone/kernel"}
    config = json.loads((CONFIGS / "implied-shared-expert.json").read_text()) | remote
    model = find(config | {"model_type": "new", "architectures": ["Llama4ForCausalLM"], "num_key_value_heads": 16})
    assert (round(model.expert_share, 3), model.config_path) == (0.425, str(tmp_path / "config.json"))


def test_gemmas_dense_mlp_runs_beside_its_experts(tmp_path):
    sizes = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
    narrow, wide = (from_config(tmp_path, "gemma4_text", intermediate_size=size, **sizes) for size in (100, 101))
    assert wide.active_parameters - narrow.active_parameters == wide.num_moe_layers * 3 * wide.hidden_size


def test_only_attention_layers_have_a_cache():
    assert find_model(str(CONFIGS / "block-types.json")).kv_bytes_per_token == 2 * 16 * 128 * 2
    assert find_model(str(CONFIGS / "low-rank-attention.json")).kv_bytes_per_token is None


@pytest.mark.parametrize(
    ("quantization", "weight_type"),
    [
        (QUANTIZATIONS["fp8 channel"], "fp8"),
        (QUANTIZATIONS["mxfp8"], "mxfp8"),
        (QUANTIZATIONS["nvfp4 ct"], "nvfp4"),
        (QUANTIZATIONS["mxfp4 ct"], "mxfp4"),
        (QUANTIZATIONS["gptq int8"], "int8"),
        (groups(("re:.*shared_experts.*", FP8), ("Linear", INT4)), "int4"),
        (groups(("re:.*mlp.*", FP8), ("re:.*block_sparse_moe.experts.*", INT4)), "int4"),
        (groups(("Linear", FP8), ignore=["re:.*experts.*"]), "bf16"),
        (groups(("Linear", FP8), ignore=["re:.*shared_experts.*", "model.layers.0.mlp.experts"]), "fp8"),
        (mixed({"1.mlp.shared_experts.up_proj": "FP8", "1.mlp.experts.0.up_proj": "W4A16_NVFP4"}), "nvfp4"),
        (mixed({"1.self_attn.o_proj": "FP8"}), "bf16"),
    ],
)
def test_the_format_is_the_routed_experts(find, quantization, weight_type):
    assert find(PLAIN | {"quantization_config": quantization}).weight_type == weight_type


def test_modelopts_own_file_is_read(find, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert find(PLAIN).weight_type == "nvfp4"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": None}, "no num_experts_per_tok"),
        ({"first_k_dense_replace": 1, "intermediate_size": 96, "moe_intermediate_size": None}, "no moe_inter"),
        ({"model_type": "qwen3_moe", "intermediate_size": 96, "moe_intermediate_size": None}, "no moe_inter"),
        ({"o_lora_rank": 8}, "its o_lora_rank is not certain"),
        ({"moe_layer_interval": 2}, "its moe_layer_interval is not certain"),
        ({"hidden_size": "64"}, "its hidden_size is '64'"),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 10**9}, "past the limit of 512"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "with top-9"),
        ({"quantization_config": mixed({"0.mlp.experts": "FP8", "1.mlp.experts": "NVFP4"})}, "several formats"),
    ],
)
def test_what_is_not_certain_is_refused(find, changes, message):
    with pytest.raises(ValueError, match=message):
        find({key: value for key, value in (PLAIN | changes).items() if value is not None})


def test_a_built_in_name_imports_no_transformers():
    code = "from ultraep_vllm.core.model_config import find_model; find_model('glm-4.5')"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['transformers'] = None; {code}"], check=True)


def test_the_domain_follows_the_gpu(replay):
    sizes = [replay(GRANITE, "--ranks", 16, *gpu)["domain_size"] for gpu in ([], ["--gpu", "b300"], ["--gpu", "gb200"])]
    assert sizes == [8, 8, 16]
    assert "No domain of h100" in replay(GRANITE, "--ranks", 16, "--domain-size", 16, "--gpu", "h100")["notes"][0]


def test_our_own_trace_needs_no_model_on_another_gpu(replay):
    result = replay(RELEASED, "--gpu", "h800")
    assert (result["copy_cost"], result["free_copies"]) == (
        modelled_costs(MODELS["granite-1b"], GPUS["h800"]).copy,
        False,
    )
