"""The official recipes with our flag added. `python -m scripts.recipes_table` writes their table in docs/recipes.md."""

import contextlib
import logging
import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from scripts import recipes_table
from tests.cuda_platform.kernels import BALANCED
from tests.cuda_platform.recipes import RECIPES
from ultraep_vllm.core.cost_model import modelled_costs, reachable_min_tokens
from ultraep_vllm.core.hardware import GPUS

TOKENS = 64
GIVEN = ("--moe-balancer-config", f'{{"copy_cost": 1, "overlap": 1, "min_tokens": {TOKENS}, "route": "plan"}}')
_ASSIGNMENT = re.compile(r"[A-Z]\w+=")


def run_commands(function, commands):
    """Calls `function` with each command's arguments, in the environment that the command's assignments give."""
    results = []
    for words in commands:
        variables = dict(word.split("=") for word in words if _ASSIGNMENT.match(word))
        arguments = [word for word in words if not _ASSIGNMENT.match(word)]
        try:
            with mock.patch.dict(os.environ, variables):
                results.append(function(arguments))
        except Exception as error:
            raise AssertionError(" ".join(words)) from error
    return results


def build(arguments):
    """With the recipe's own ranks and shape, but no weights: first stock vLLM, and then with the flag."""
    from vllm import logger

    from testbed.cuda_platform import layers
    from ultraep_vllm.plugin.layers.batch import batch_limits
    from ultraep_vllm.plugin.loading.load_hooks import LoadHooks

    with layers.built(arguments, "meta") as (_, (layer, *_)):
        stock = layers.kernel_name(layer)
    logger._print_info_once.cache_clear()
    logging.getLogger("vllm.ultraep").setLevel(logging.INFO)
    with (
        mock.patch.object(LoadHooks, "_share"),
        mock.patch.object(logging.getLogger("vllm.ultraep"), "handle") as handle,
        layers.built([*arguments, *BALANCED], "meta") as (worker, (layer, *_)),
    ):
        log = [call.args[0].getMessage() for call in handle.call_args_list]
        moves = worker.ultraep.eplb.policy_name == "ultraep"
        _, largest = batch_limits(worker.vllm_config)
        return SimpleNamespace(stock=stock, choice=layer.kernel_choice, log=log, moves=moves, largest=largest)


@torch.inference_mode()
def start(arguments):
    """On two ranks and a narrow model: load, pass the self-check, and plan a batch that all goes to the first rank."""
    from testbed.cuda_platform import layers, workers

    with workers.started(workers.engine_config([*arguments, *BALANCED, *GIVEN])) as worker:
        torch.compiler.set_stance("force_eager")  # or a conversion of the dense weights is compiled first
        worker.load_model()
    (layer,), router = worker.ultraep.loading.layers, worker.ultraep.balancers[0].remapper
    top_k = layer.moe_config.experts_per_token
    ids = torch.arange(top_k, dtype=torch.int32).repeat(TOKENS, 1) + router.recorder.layout_state.capacity.num_redundant
    router.choose_route(0, TOKENS)
    layer.plan_only(ids, torch.zeros(ids.shape))
    worker.ultraep.balancers[0].wait_for_slots()
    assert router.quota.sum() > 0
    return layers.kernel_name(layer)


def process_settings(recipe, flags):
    """The settings that last for the life of a rank's process. Recipes that agree in these can share their ranks."""
    words = flags.split()
    parallelism, num_ranks = words[:2]
    lasting = [
        word
        for word in words
        if word.startswith(("deepep", "VLLM_USE_FLASH")) or word in ("--enable-eplb", "mtp", "ngram")
    ]
    has_flashinfer_buffer = recipe.gpu == "b200" and parallelism == "-dp"
    buffer_top_k = recipe.checkpoint.shape.top_k if has_flashinfer_buffer else None
    return recipe.machine, parallelism, num_ranks, buffer_top_k, lasting


class SharedRuns:
    """The first rank's result of `function` for each recipe, computed when a test first asks for it.

    Starting the ranks takes longer than running a recipe, so one run serves all recipes that can share their ranks.
    `models` and `flags` map each recipe's name to its model's folder and to its flags.
    """

    def __init__(self, machines, function, models, flags):
        self._machines = machines
        self._function = function
        self._models = models
        self._flags = flags
        self._results = {}
        self._tried = set()

    def result(self, recipe):
        if recipe.name not in self._tried:
            known = [other for other in RECIPES if other.name in self._models]
            sharing = [other for other in known if self._settings(other) == self._settings(recipe)]
            self._tried.update(other.name for other in sharing)
            # If the shared run fails, each of its recipes runs alone below, so that only the broken ones fail.
            with contextlib.suppress(AssertionError):
                self._run(sharing)
        if recipe.name not in self._results:
            self._run([recipe])
        return self._results[recipe.name]

    def _settings(self, recipe):
        return process_settings(recipe, self._flags[recipe.name])

    def _run(self, recipes):
        names = [recipe.name for recipe in recipes]
        commands = [[self._models[name], "-ep", *self._flags[name].split()] for name in names]
        machine, _, num_ranks, *_ = self._settings(recipes[0])
        by_rank = self._machines[machine].run(run_commands, self._function, commands, ranks=int(num_ranks))
        self._results.update(zip(names, by_rank[0], strict=True))


ALWAYS_RUN = RECIPES[::8]  # The others are built and started only under --slow.
for_each_recipe = pytest.mark.parametrize(
    "recipe",
    [pytest.param(recipe, marks=() if recipe in ALWAYS_RUN else pytest.mark.slow) for recipe in RECIPES],
    ids=lambda recipe: recipe.name,
)


def on_two_ranks(flags):
    flags = re.sub(r"^(-.p) \d+", r"\1 2", flags)
    return flags.replace("size-local 8", "size-local 2").replace("redundant_experts 32", "redundant_experts 4")


@pytest.fixture(scope="module")
def builds(request, machines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    recipes = RECIPES if request.config.getoption("slow") else ALWAYS_RUN
    models = {recipe.name: recipe.checkpoint.write(folder / str(n)) for n, recipe in enumerate(recipes)}
    return SharedRuns(machines, build, models, {recipe.name: recipe.flags for recipe in RECIPES})


@pytest.fixture(scope="module")
def starts(request, machines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    recipes = RECIPES if request.config.getoption("slow") else ALWAYS_RUN
    models = {recipe.name: recipe.checkpoint.shrunk().write(folder / str(n)) for n, recipe in enumerate(recipes)}
    return SharedRuns(machines, start, models, {recipe.name: on_two_ranks(recipe.flags) for recipe in RECIPES})


def modelled_min_tokens(recipe, max_batch_tokens):
    model = recipe.checkpoint.quantized()
    costs = modelled_costs(model, GPUS[recipe.gpu])
    return reachable_min_tokens(costs, recipe.ranks, model.num_experts, model.top_k, max_batch_tokens)


def table_row(recipe, built):
    stock = built.stock.replace("Experts", "")
    with_replicas = (built.choice.with_replicas or "").replace("Experts", "")
    ours = "same" if with_replicas == stock else f"same, and {with_replicas} for replicas"
    if "could not be timed" in built.choice.reason:  # A model without weights is not timed.
        ours = "same, **unless a swap is timed to pay**"
    cells = [
        str(recipe.number),
        f"{recipe.checkpoint.name}, {recipe.checkpoint.form.removesuffix(' ct')}",
        recipe.gpu.upper(),
        f"`{recipe.flags}`",
        stock,
        ours,
        f"{modelled_min_tokens(recipe, built.largest):,} of {built.largest:,}",
        "yes" if built.moves else "no",
    ]
    return f"| {' | '.join(cells)} |\n"


def test_all_twenty_recipes_are_listed():
    assert {recipe.number for recipe in RECIPES} == set(range(1, 21))
    assert len({recipe.name for recipe in RECIPES}) == len(RECIPES)


@for_each_recipe
def test_the_recipe_keeps_vllms_kernel_until_it_is_timed_and_its_experts_move(recipe, builds):
    built = builds.result(recipe)
    assert built.choice.vllm == built.choice.without_replicas == built.stock
    assert sum(f"keeps vLLM's {built.stock}" in line for line in built.log) == (
        built.choice.with_replicas != built.stock
    )
    assert built.moves
    min_tokens = modelled_min_tokens(recipe, built.largest)
    assert min_tokens <= 0.75 * built.largest, "few batches or none would reach the threshold"


@for_each_recipe
def test_the_recipe_starts_and_balances(recipe, builds, starts):
    choice = builds.result(recipe).choice
    assert starts.result(recipe) == choice.vllm or choice.with_replicas is None  # A forced plan needs ids.


@pytest.mark.slow
def test_the_table_in_the_docs_is_current(builds, record_property):
    rows = "".join(table_row(recipe, builds.result(recipe)) for recipe in RECIPES)
    record_property(recipes_table.ROWS_PROPERTY, rows)
    page = recipes_table.PAGE.read_text()
    assert page == recipes_table.with_rows(page, rows), "run `python -m scripts.recipes_table`"
