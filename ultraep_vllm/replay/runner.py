"""One replay, from the user's options to the result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ultraep_vllm.common.arrays import Int32Array
from ultraep_vllm.core.hardware import GPUS, ModelShape
from ultraep_vllm.core.kernel_times import assumptions, kernel_time
from ultraep_vllm.core.model_config import find_model
from ultraep_vllm.replay.caveats import add_caveats
from ultraep_vllm.replay.comparison import Comparison, PolicyTotals
from ultraep_vllm.replay.deployment import Deployment
from ultraep_vllm.replay.figures import FigureMaker, WholeStep
from ultraep_vllm.replay.inputs import (
    EarlierLoad,
    check_num_tokens,
    known_top_k,
    read_history,
    read_trace_and_model,
    scaled_chunks,
    summarize_history,
)
from ultraep_vllm.replay.made_up_traffic import CHANGING_SHARE, made_up_traffic
from ultraep_vllm.replay.options import (
    DEFAULT_DECODE_TOKENS_PER_RANK,
    DEFAULT_IMBALANCES,
    ReplayOptions,
)
from ultraep_vllm.replay.plans_file import PlansFile
from ultraep_vllm.replay.policies import EPLB_FIRST_STEP, BalancerPolicy, unbalanced_homes
from ultraep_vllm.replay.progress import step_bar
from ultraep_vllm.replay.recommendation import recommend
from ultraep_vllm.replay.result import ReplayResult, Scenario, warnings_and_notes
from ultraep_vllm.replay.sampling import Sample
from ultraep_vllm.replay.settings import model_behind_costs, replay_settings
from ultraep_vllm.replay.step_time import StepSizes, rest_of_step
from ultraep_vllm.traces import Trace

# These apply without a trace.
_DEFAULT_RANKS = 8
_DEFAULT_TOKENS_PER_RANK = 8192


@dataclass(frozen=True)
class Replay:
    """A finished replay: its result, and the detail that the charts need."""

    name: str  # The recorded model, or else the trace's file name.
    result: ReplayResult
    totals: dict[str, PolicyTotals]  # By policy.
    steps: Sequence[int]  # The numbers of the steps in `totals`.
    layers: Sequence[int]  # Each MoE layer's number in the model.


def replay_trace(options: ReplayOptions) -> Replay:
    """Compare the policies on a trace. This writes the file of plans, if the options name one."""
    if options.trace.path is None:
        return _replay_scenarios(options)
    if options.imbalances is not None:
        raise ValueError("--imbalance stands in for a trace, so give only one of them")
    trace, model = read_trace_and_model(options.trace)
    earlier = None
    if options.history_path is not None:
        earlier = read_history(options.history_path, options.trace.axes, trace, model)
    return _Replayer(trace, model, options).replay(earlier)


def _replay_scenarios(options: ReplayOptions) -> Replay:
    if options.trace.model is None:
        raise ValueError("give a trace, or --model to see the gain over a range of imbalance")
    if options.history_path or options.plans_path:
        raise ValueError("--history and --plans need a trace")
    model = find_model(options.trace.model)
    num_ranks = _DEFAULT_RANKS if options.trace.num_ranks is None else options.trace.num_ranks
    if not 1 <= num_ranks <= model.num_experts:
        raise ValueError(f"--ranks must be from 1 to the model's {model.num_experts} experts, got {num_ranks}")
    num_tokens = num_ranks * _DEFAULT_TOKENS_PER_RANK if options.num_tokens is None else options.num_tokens
    check_num_tokens(num_tokens, model.num_experts, model.top_k)
    options = replace(options, trace=replace(options.trace, num_ranks=num_ranks), num_tokens=None)

    replays = []
    for imbalance in sorted(options.imbalances or DEFAULT_IMBALANCES):
        if not 1 <= imbalance < np.inf:
            raise ValueError(f"--imbalance is the busiest rank's load over the mean, so 1 or more, got {imbalance}")
        trace, totals = made_up_traffic(model, num_ranks, num_tokens, imbalance)
        replays.append(_Replayer(trace, model, options).replay(EarlierLoad(totals)))
    results = [replay.result for replay in replays]
    scenarios = [Scenario(found.policies["none"].imbalance, found.recommendation, found.policies) for found in results]
    read = (
        f"With no trace, made up batches of {num_tokens:,} tokens with an imbalance from {scenarios[0].imbalance:.2f} "
        f"to {scenarios[-1].imbalance:.2f}. Assumed: {CHANGING_SHARE:.0%} of the loads' variance is new in each batch."
    )
    middle = replays[len(replays) // 2]
    return replace(middle, result=replace(middle.result, read=read, scenarios=scenarios))


class _Replayer:
    def __init__(self, trace: Trace, model: ModelShape | None, options: ReplayOptions) -> None:
        self._trace = trace
        self._model = model
        self._options = options
        self._top_k = known_top_k(trace, model)
        gpu = GPUS[options.trace.gpu_or_default]
        deployment = Deployment(model, gpu, replay_settings(trace, model, options), options.all2all_backend)
        self._settings = deployment.settings_for_small_batches(trace.num_experts)
        self._deployment = replace(deployment, settings=self._settings)

    def replay(self, earlier: EarlierLoad | None) -> Replay:
        trace = self._trace
        options = self._options
        settings = self._settings
        # Another program's trace of one step, such as a run's totals, has no past. So it serves as its own history.
        is_fitted = earlier is None and trace.num_steps == 1 and trace.recording.settings is None
        if is_fitted:
            earlier = EarlierLoad.of(trace.chunks(), 1)
        comparison = self._compare(self._chunks, trace.num_steps, earlier, saves_plans=True)

        # A server runs for far longer than any trace, so the recommendation leaves out the policies' starts.
        is_too_short = earlier is None and trace.num_steps < 2 * EPLB_FIRST_STEP
        settled = self._compare_second_half() if is_too_short and trace.num_steps > 1 else comparison
        has_start = earlier is None and settled is comparison
        settled_totals = settled.later_totals if has_start else settled.totals

        recommended_slots = comparison.recommended_slots()
        maker = self._figure_maker(comparison.totals["none"], settled)
        add_caveats(trace, self._deployment, comparison, is_fitted=is_fitted, is_too_short=is_too_short)
        result = ReplayResult(
            recommendation=recommend(
                maker.figures(settled_totals),
                self._deployment,
                num_experts=trace.num_experts,
                eplb_redundant=comparison.eplb.num_redundant,
                given_model=options.trace.model,
                recorded_model=trace.recording.model,
            ),
            read=trace.described(self._top_k),
            steps=trace.num_steps,
            simulated_steps=len(comparison.judged_steps),
            layers=len(trace.layers),
            experts=trace.num_experts,
            pairs_a_step=trace.pairs_a_step,
            tokens_a_step=trace.pairs_a_step / self._top_k if self._top_k else None,
            scaled_to_tokens=options.num_tokens,
            ranks=settings.num_ranks,
            domain_size=settings.domain_size,
            slots=settings.num_slots,
            redundant=settings.num_redundant,
            eplb_redundant=comparison.eplb.num_redundant,
            copy_cost=settings.costs.copy,
            free_copies=settings.costs.copy == 0,
            fitted=is_fitted,
            too_short=is_too_short,
            model=options.trace.model,
            gpu=options.trace.gpu if self._model is None else options.trace.gpu_or_default,
            step_model=None if maker.whole_step is None else maker.whole_step.rest.source,
            recommended_slots=recommended_slots,
            notes=warnings_and_notes(trace),
            policies=maker.figures(comparison.totals),
        )
        name = trace.recording.model or (options.trace.path and options.trace.path.name) or str(options.trace.model)
        return Replay(name, result, comparison.totals, comparison.judged_steps, trace.layers)

    def _chunks(self, steps: range | None = None) -> Iterator[Int32Array]:
        """The loads of these steps, or of all."""
        steps = range(self._trace.num_steps) if steps is None else steps
        first_step = 0
        for loads in scaled_chunks(self._trace, self._options.num_tokens, self._top_k):
            wanted = loads[max(steps.start - first_step, 0) : max(steps.stop - first_step, 0)]
            first_step += len(loads)
            if len(wanted):
                yield wanted

    def _compare_second_half(self) -> Comparison:
        """Every policy starts arranged for the first half."""
        num_steps = self._trace.num_steps
        first_half = range(num_steps // 2)
        second_half = range(num_steps // 2, num_steps)
        earlier = EarlierLoad.of(self._chunks(first_half), len(first_half))
        return self._compare(lambda: self._chunks(second_half), len(second_half), earlier, saves_plans=False)

    def _compare(
        self,
        chunks: Callable[[], Iterator[Int32Array]],
        num_steps: int,
        earlier: EarlierLoad | None,
        *,
        saves_plans: bool,
    ) -> Comparison:
        settings = self._settings
        options = self._options
        history = None if earlier is None else summarize_history(earlier, chunks())
        home_rank = unbalanced_homes(self._trace, settings.num_ranks)
        balancer = BalancerPolicy.for_trace(self._trace, settings, home_rank, history)
        num_layers, num_ranks, num_static = balancer.layout.shape
        plans_path = options.plans_path if saves_plans else None
        if plans_path is not None:
            balancer.plans_file = PlansFile(num_steps, num_layers, num_ranks, num_static, settings.num_slots)

        comparison = Comparison(
            self._deployment,
            balancer,
            home_rank,
            num_steps=num_steps,
            num_groups=options.trace.num_groups,
            history_load=None if earlier is None else earlier.totals,
        )
        sample = Sample() if options.all_steps or plans_path else Sample.of(num_steps, num_layers, num_ranks)
        with step_bar(num_steps) as bar:
            comparison.run(chunks(), sample, bar.update)
        if plans_path is not None and balancer.plans_file is not None:
            balancer.plans_file.save(plans_path)
            balancer.plans_file = None
        return comparison

    def _figure_maker(self, baseline: PolicyTotals, settled: Comparison) -> FigureMaker:
        trace = self._trace
        model = self._model
        options = self._options
        gpu = self._deployment.gpu
        whole_step = None
        if model is not None:
            sizes = StepSizes(
                prefill_tokens=max(round(baseline.mean_pairs / model.top_k), 1),
                decode_tokens=options.decode_tokens or DEFAULT_DECODE_TOKENS_PER_RANK * self._settings.num_ranks,
                prompt_tokens=options.prompt_tokens,
            )
            rest = rest_of_step(model, str(options.trace.model), self._deployment, sizes)
            whole_step = WholeStep(sizes, rest, settled.decode(sizes.decode_tokens, model.top_k))
            trace.notes.append(
                f"The whole model runs prompts of {sizes.prompt_tokens:,} tokens, in prefills of "
                f"{sizes.prefill_tokens:,} and decode steps of {sizes.decode_tokens:,}."
            )
            trace.notes += [*filter(None, [rest.note]), *assumptions(model, gpu)]
        shape = model_behind_costs(trace, model, options)
        return FigureMaker(
            self._deployment,
            num_layers=len(trace.layers) if model is None else model.num_moe_layers,
            num_experts=trace.num_experts,
            top_k=self._top_k,
            expert_bytes=trace.recording.expert_bytes if model is None else model.expert_bytes,
            kernel=None if shape is None else kernel_time(shape, gpu),
            whole_step=whole_step,
        )
