"""The rules for setups that only a GPU can start, held against a real vLLM configuration."""

import copy
import functools
from typing import Literal

import pytest
from vllm.config import EPLBConfig, VllmConfig, WeightTransferConfig
from vllm.config.kernel import FLASHINFER_MOE_EP_BACKENDS
from vllm.engine.arg_utils import EngineArgs

from testbed.serving import needs, tiny
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.core.layout import RankCapacity
from ultraep_vllm.plugin import refusals, register
from ultraep_vllm.plugin.config import PluginConfig
from ultraep_vllm.plugin.layers import all2all


def configured(**keywords):
    register()
    return EngineArgs(
        tiny().path, tensor_parallel_size=2, enable_expert_parallel=True, **keywords
    ).create_engine_config()


@pytest.fixture(scope="module")
def usual():
    return configured(moe_balancer="ultraep")


def check_with(usual, changes):
    config = copy.deepcopy(usual)
    for path, value in changes.items():
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, config)
        assert hasattr(owner, name)
        setattr(owner, name, value)
    refusals.check(config, PluginConfig.read(config.additional_config))


DATA_PARALLEL = {"parallel_config.data_parallel_size": 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_config.checkpoint_prepare_on_startup": True}, "--checkpoint-prepare-on-startup"),
        ({"model_config.sleep_mode_backend": "other"}, "--sleep-mode-backend other"),
        ({"kernel_config.monokernel": True}, "monokernel"),
        ({"kernel_config.moe_backend": min(FLASHINFER_MOE_EP_BACKENDS)}, "drop --moe-backend"),
        ({"parallel_config.enable_elastic_ep": True}, "--enable-elastic-ep"),
        ({"parallel_config.enable_fault_tolerance": True}, "--enable-fault-tolerance"),
        ({"parallel_config.prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
        ({"parallel_config.distributed_executor_backend": "external_launcher"}, "the external_launcher executor"),
        ({"parallel_config.ubatch_size": 3}, "--ubatch-size above 2"),
        ({"load_config.load_format": "ipc_cache"}, "--load-format ipc_cache"),
        ({"load_config.load_format": "modelexpress"}, "--load-format modelexpress"),
        ({"weight_transfer_config": WeightTransferConfig(backend="connex")}, "backend connex would bypass it"),
        ({"lora_config": object()}, "--enable-lora"),
        (DATA_PARALLEL | {"parallel_config.all2all_backend": "nixl_ep"}, "nixl_ep is not supported"),
    ],
)
def test_refused(usual, changes, message):
    with pytest.raises(BalancerError, match=message):
        check_with(usual, changes)


@pytest.mark.parametrize(
    ("mode", "settings", "has_eplb", "message"),
    [
        ("ultraep", {"rehome": False}, True, "'rehome' is false, and --enable-eplb"),
        ("observe", {"waterfill": True}, False, "drop 'waterfill'"),
        ("observe", {"rehome": True}, True, "'rehome' cannot be true"),
        ("observe", {"route": "table"}, False, "'route' cannot be 'table'"),
    ],
)
def test_contradictions_are_refused(mode, settings, has_eplb, message):
    with pytest.raises(BalancerError, match=message):
        configured(moe_balancer=mode, moe_balancer_config=settings, enable_eplb=has_eplb)


@pytest.mark.parametrize(
    ("mode", "eplb", "is_unset"),
    [("ultraep", {}, True), ("ultraep", {"policy": "default"}, False), ("observe", {}, False)],
)
def test_the_workers_learn_whether_the_user_left_the_policy_unset(mode, eplb, is_unset):
    config = configured(moe_balancer=mode, enable_eplb=True, eplb_config=eplb)
    assert config.parallel_config.eplb_config.policy == "default"
    assert PluginConfig.read(config.additional_config).is_eplb_policy_unset == is_unset


@needs(VllmConfig, "model_share_config")
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model_share_config": {}}, "--model-share-config would copy slots"),
        ({"model_share_config": {"peers": ["127.0.0.1:1"], "export": False}}, "--load-format model_share"),
        ({"weight_transfer_config": {"backend": "inproc"}}, "backend inproc would bypass it"),
        ({"eplb_config": {"rebalance": False}, "moe_balancer_config": {"rehome": True}}, "rebalance is false"),
    ],
)
def test_new_ways_to_copy_or_place_weights_are_refused(keywords, message):
    with pytest.raises(BalancerError, match=message):
        configured(moe_balancer="ultraep", **keywords)


@needs(EPLBConfig, "initial_placement")
def test_kimis_hybrid_schedule_is_refused(usual, monkeypatch):
    monkeypatch.setenv("VLLM_KIMI_K3_HYBRID_EP_MOE", "1")
    with pytest.raises(BalancerError, match="unset VLLM_KIMI_K3_HYBRID_EP_MOE"):
        check_with(usual, {})


def test_a_loader_that_a_later_release_adds_is_refused_and_a_users_own_is_not(usual, monkeypatch):
    check_with(usual, {"load_config.load_format": "peer_copy"})
    monkeypatch.setattr(refusals, "LoadFormats", Literal["auto", "peer_copy"])
    with pytest.raises(BalancerError, match="--load-format peer_copy"):
        check_with(usual, {"load_config.load_format": "peer_copy"})


def test_the_flag_alone_builds_the_model_as_without_eplb(usual):
    assert not usual.parallel_config.enable_eplb


@pytest.mark.parametrize("backend", all2all.BACKENDS)
def test_allowed(usual, backend):
    check_with(usual, DATA_PARALLEL | {"parallel_config.all2all_backend": backend, "parallel_config.enable_dbo": True})


@pytest.mark.parametrize(
    ("backend", "experts", "ranks", "slots"),
    [
        ("deepep_high_throughput", 256, 8, 4),
        ("deepep_high_throughput", 252, 2, 2),
        ("deepep_high_throughput", 992, 16, 2),
        ("deepep_v2", 1792, 256, 1),
        ("flashinfer_nvlink_two_sided", 14, 2, 3),
    ],
)
def test_the_default_slots_fit_the_backend(backend, experts, ranks, slots):
    capacity = RankCapacity.for_experts(experts, ranks)
    assert all2all.fit_slots(capacity, backend, "TritonExperts", may_change_slots=True).num_slots == slots


def test_slots_past_a_backends_limit_are_refused():
    with pytest.raises(BalancerError, match=r"at most 128 experts a rank.*set 'slots' to 2"):
        all2all.fit_slots(
            RankCapacity.for_experts(252, 2, num_slots=4),
            "deepep_high_throughput",
            "TritonExperts",
            may_change_slots=False,
        )
    with pytest.raises(BalancerError, match="use more ranks"):
        all2all.fit_slots(
            RankCapacity.for_experts(256, 2), "deepep_high_throughput", "TritonExperts", may_change_slots=True
        )


def test_leaving_out_the_workers_plugin_is_refused(usual, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "ultraep_cpu,ultraep_keywords")
    with pytest.raises(BalancerError, match="add ultraep to VLLM_PLUGINS"):
        check_with(usual, {})


def test_a_direct_reload_is_refused(usual, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    with pytest.raises(BalancerError, match="unset VLLM_RELOAD_MODE"):
        check_with(usual, {})


def test_a_port_needs_an_engine_in_its_own_process_and_something_to_serve(monkeypatch):
    with pytest.raises(ValueError, match="none records nothing to serve"):
        configured(moe_balancer="none", moe_balancer_config={"port": 8001})
    with pytest.raises(ValueError, match="give 'port' too"):
        configured(moe_balancer="ultraep", moe_balancer_config={"host": "::1"})
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    with pytest.raises(BalancerError, match="unset VLLM_ENABLE_V1_MULTIPROCESSING"):
        configured(moe_balancer="ultraep", moe_balancer_config={"port": 8001})


def test_without_the_flag_nothing_changes():
    from vllm.model_executor.custom_op import op_registry_oot

    assert configured().additional_config == {}
    assert "RoutedExperts" not in op_registry_oot
