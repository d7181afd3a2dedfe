"""The life of a rearrangement, which moves static experts between ranks.

vLLM's EPLB does the moving. `BalancedEplbState` decides when and where to, and keeps the balancer in step:

    1. history   `LoadRecorder` adds every batch's load to a history, in the background
    2. check     every so many steps, each rank starts a rebalance check for its share of the layers
    3. policy    `RebalancePolicy` chooses their layout in a thread, while the steps go on
    4. agree     once every rank is done, all get the same new layout. If nothing has changed, that is the end
    5. move      vLLM moves the weights, while the copies that read them are paused
    6. publish   the new layout is published, and the next batch is remapped by it

vLLM would ask its policy in the middle of a rearrangement, and then go through every layer whatever the answer. That is
why we choose first. Stages 2 to 4 are in `balancer/rebalance_check.py`. If the user names one of vLLM's policies, it
gets our load counts and replaces those stages.

Every rank goes through each stage between the same two batches. `driver.py` sets all this up.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.config import EPLBConfig, ModelConfig, ParallelConfig
from vllm.distributed.eplb.eplb_state import EplbModelState, EplbState
from vllm.distributed.eplb.policy.abstract import AbstractEplbPolicy, EplbStats
from vllm.v1.worker.gpu.eplb_utils import EPLBController

from ultraep_vllm.balancer.rebalance_check import RebalanceChecker
from ultraep_vllm.balancer.recorder import LoadRecorder
from ultraep_vllm.common.report import RebalanceStatus
from ultraep_vllm.core.layout import upload
from ultraep_vllm.distributed.expert_store import ExpertStore
from ultraep_vllm.placement.rebalance_policy import CHECK_INTERVAL, FIRST_CHECK_STEP
from ultraep_vllm.plugin.eplb.movable_experts import MovableExperts
from ultraep_vllm.plugin.loading.load_hooks import LoadHooks
from ultraep_vllm.plugin.patch_points import PATCH_POINTS


class BalancedEplbState(EplbState):
    """vLLM's EPLB beside the balancer. It behaves as vLLM's own until `connect` is called."""

    def __init__(self, parallel_config: ParallelConfig, device: torch.device) -> None:
        super().__init__(parallel_config, device)
        self.model_state_cls = BalancedEplbModelState
        self._feeds_load = False
        self._moves_experts = False
        self._num_vllm_checks = 0
        self._checker: RebalanceChecker | None = None  # It stays None under one of vLLM's policies.
        self.is_observing = False  # Our policy then starts no move. One that is under way goes on.

    @property
    def status(self) -> RebalanceStatus:
        if not self._moves_experts:
            return RebalanceStatus()
        status = RebalanceStatus("waiting", self._steps_until_rearrangement, self._num_vllm_checks)
        if self._checker is not None:
            status = replace(self._checker.status, stage="off") if self.is_observing else self._checker.status
        return replace(status, stage="moving") if self.target.rebalanced else status

    @property
    def target(self) -> "BalancedEplbModelState":
        """The state of the model that is served. A draft model's comes before it."""
        target = list(self.model_states.values())[-1]
        assert isinstance(target, BalancedEplbModelState)
        return target

    def connect(self, store: ExpertStore, recorder: LoadRecorder, *, feeds_load: bool, moves_experts: bool) -> None:
        self._group = store.group
        self._recorder = recorder
        self._feeds_load = feeds_load
        self._moves_experts = moves_experts
        if moves_experts:
            self.target.store = store

    def start_checks(self, move_seconds: float | None) -> None:
        """From now on our policy chooses the layouts. Call this after `connect`."""
        # Our policy checks sooner and more often than vLLM's, unless the user chose an interval.
        if self.parallel_config.eplb_config.step_interval == EPLBConfig().step_interval:
            self.expert_rearrangement_step_interval = CHECK_INTERVAL
            self.expert_rearrangement_step = CHECK_INTERVAL - FIRST_CHECK_STEP
        self._checker = RebalanceChecker(
            self._group,
            self._recorder,
            move_seconds,
            is_async=self.is_async,
            first_check_step=self._steps_until_rearrangement,
            interval=self.expert_rearrangement_step_interval,
        )

    @override
    def step(self, is_dummy: bool = False, is_profile: bool = False, log_stats: bool = False) -> None:
        """vLLM calls this after every batch."""
        if self._checker is None or is_profile or self.target.rebalanced:
            # While `rebalanced` is set, vLLM commits a layer whenever one has arrived, through `_move_to_workspace`.
            self._run_vllm_step(is_dummy, is_profile, log_stats)
            return
        if log_stats:
            self._run_vllm_step(is_dummy, is_profile, log_stats)
        new_layout = None if self.is_observing else self._checker.step(is_dummy)  # Stages 2 to 4.
        if new_layout is not None:
            assert isinstance(self.policy, PrecomputedPolicy)
            self.policy.physical_to_logical = torch.from_numpy(new_layout).flatten(1).long()
            self.expert_rearrangement_step = 0  # vLLM warns of a rearrangement that lasts a whole interval.
            self._run_vllm_rearrange()

    @override
    def rearrange(self, is_profile: bool = False, *args: Any, **kwargs: Any) -> torch.Tensor | None:
        """vLLM's interval is over. Under our policy that means nothing, because `step` starts the moves."""
        if self._checker is None or is_profile:
            self._num_vllm_checks += not is_profile
            return self._run_vllm_rearrange(is_profile, *args, **kwargs)
        return None

    @property
    def _steps_until_rearrangement(self) -> int:
        return self.expert_rearrangement_step_interval - self.expert_rearrangement_step

    def _run_vllm_step(self, is_dummy: bool, is_profile: bool, log_stats: bool) -> None:
        if self._feeds_load:
            self._feed_load(is_dummy, log_stats)
            is_dummy = False  # vLLM would drop a dummy step's counts, but ours hold the other engines' tokens.
        super().step(is_dummy, is_profile, log_stats=log_stats)

    def _run_vllm_rearrange(self, *args: Any, **kwargs: Any) -> torch.Tensor | None:
        """Stage 5. In asynchronous mode this only wakes vLLM's thread, which brings one layer at a time."""
        if not self._moves_experts:
            return super().rearrange(*args, **kwargs)
        self._recorder.begin_rearrangement()
        with PATCH_POINTS.wrapped("rearrange_expert_weights_inplace", self.target.overwrite_all_layers):
            return super().rearrange(*args, **kwargs)

    def _feed_load(self, is_dummy: bool, log_stats: bool) -> None:
        """Give vLLM the recorder's counts. vLLM counts load in the router's EPLB mapping, which we turn off.

        A replica's load counts for its source. vLLM adds up the ranks' counts, so only the first rank gives any.
        """
        if is_dummy:
            for model_state in self.model_states.values():
                model_state.expert_load_pass.zero_()
        if self._group.rank != 0:
            return
        # vLLM's policy reads only the sum of its window, so the load of many steps can go into one of its rows.
        ends_window = self._steps_until_rearrangement == 1
        precedes_window = self._steps_until_rearrangement == self.expert_load_window_size + 1
        # vLLM logs the load of one step, so the earlier steps' load must be taken before that step.
        steps_until_log = -self.expert_rearrangement_step % self.parallel_config.eplb_config.log_balancedness_interval
        is_for_log = log_stats and steps_until_log <= 1
        if ends_window or precedes_window or is_for_log:
            static_load = self._recorder.take_static_load()
            if ends_window or is_for_log:
                upload(static_load, self.target.expert_load_pass)

    @override
    def _allreduce_list(self, tensor_list: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._checker is not None and not self.parallel_config.eplb_config.log_balancedness:
            # Nothing reads the sum, and on a GPU it would open another NCCL communicator in the middle of serving.
            return tensor_list
        return super()._allreduce_list(tensor_list)


class PrecomputedPolicy(AbstractEplbPolicy):
    """Answers vLLM with the layout that the ranks have agreed on. It also serves as its own `EplbPolicyProcess`."""

    physical_to_logical: torch.Tensor | None = None  # int64 [layers, ranks * static]

    @override
    def rebalance_experts(
        self, stats: EplbStats, old_global_expert_indices: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self.physical_to_logical is not None:
            return self.physical_to_logical
        assert old_global_expert_indices is not None  # vLLM's memory profile rearranges before any check has run.
        return old_global_expert_indices

    def close(self) -> None:
        """vLLM calls this to end the policy's process."""


class BalancedEplbModelState(EplbModelState):
    """Stages 5 and 6: the two places where vLLM overwrites static experts, which the other ranks may be copying."""

    store: ExpertStore | None = None  # It stays None for a draft model, whose weights no other rank reads.

    def overwrite_all_layers(
        self,
        rearrange_inplace: Callable[..., None],
        old_layout: torch.Tensor,
        new_layout: torch.Tensor,
        expert_weights: Sequence[Sequence[torch.Tensor]],
        *args: Any,
    ) -> None:
        """In synchronous mode this wraps `rearrange_expert_weights_inplace`, which vLLM calls for each model."""
        *_, is_profile, _rank_mapping = args
        overwrites_target = expert_weights is self.model.expert_weights and not is_profile
        with self._rewriting(0, new_layout) if overwrites_target else nullcontext():
            rearrange_inplace(old_layout, new_layout, expert_weights, *args)

    @override
    def _move_to_workspace(self, ep_rank: int) -> None:
        """In asynchronous mode vLLM calls this for each layer, once the layer has arrived in its buffer."""
        result = self.pending_result
        assert result is not None
        with self._rewriting(result.layer_idx, result.new_physical_to_logical_map):
            super()._move_to_workspace(ep_rank)

    def _rewriting(self, first_layer: int, new_layout: torch.Tensor) -> AbstractContextManager[None]:
        """A block in which no rank copies experts. At its end, `ExpertStore.rewriting` publishes the new layout."""
        if self.store is None:
            return nullcontext()
        current = self.store.layout_state.layout.physical_to_logical
        layers = new_layout.numpy().reshape(-1, *current.shape[1:]).astype(np.int32)
        if np.array_equal(layers, current[first_layer : first_layer + len(layers)]):
            return nullcontext()
        return self.store.rewriting(layers, first_layer)


class BalancedEplbController(EPLBController):
    """Takes the place of the model runner's `eplb`, and makes it use the classes above."""

    # Set these two before the model is registered. In mode `observe`, EPLB works on the model itself.
    balanced_layers: LoadHooks | None = None
    uses_our_policy = False
    is_paused = False  # It is true while the weights are asleep or being replaced.

    @override
    def prepare_load(self) -> None:
        super().prepare_load()
        if self.state is not None:
            self.state = BalancedEplbState(self.parallel_config, self.device)

    @override
    def maybe_register_model(self, model: torch.nn.Module, model_config: ModelConfig) -> bool:
        if self.state is None or self.balanced_layers is None:
            return super().maybe_register_model(model, model_config)
        if self.uses_our_policy:
            self.state.policy = PrecomputedPolicy()
            self.state.model_states.clear()  # A draft model is registered first. Its experts stay where they are.
        is_registered = super().maybe_register_model(MovableExperts(model, self.balanced_layers), model_config)
        first_layout = self.balanced_layers.layout_state.layout.static_to_logical
        self.state.update_mapping(model_config, torch.from_numpy(first_layout))
        return is_registered

    @override
    def maybe_start_async_loop(self, eplb_models_added: bool, load_dummy_weights: bool = False) -> None:
        with PATCH_POINTS.wrapped("EplbPolicyProcess", _start_policy_process):
            super().maybe_start_async_loop(eplb_models_added, load_dummy_weights)

    @override
    def step(self, is_dummy: bool = False, is_profile: bool = False) -> None:
        if not self.is_paused:
            super().step(is_dummy, is_profile)

    def is_reading_weights(self) -> bool:
        """vLLM's thread reads the weights until it has a layer ready. It then waits for the next step."""
        if self.state is None or not self.state.is_async:
            return False
        model_states = self.state.model_states.values()
        is_under_way = any(model_state.rebalanced for model_state in model_states)
        return is_under_way and not any(model_state.pending_result for model_state in model_states)


def _start_policy_process(start_process: Callable[[AbstractEplbPolicy], object], policy: AbstractEplbPolicy) -> object:
    return policy if isinstance(policy, PrecomputedPolicy) else start_process(policy)
