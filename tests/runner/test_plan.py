"""Tests of the run plan, and of the recipe that a plan's trial runs."""

from dataclasses import FrozenInstanceError

import pytest

from bench.config.parsing import parse_options
from bench.device import CPU
from bench.recipes.resolution import RecipeOptions, resolve_recipe, scale_recipe
from bench.registry.lookup import get_model_registry
from bench.runner.planning import plan_run


@pytest.fixture
def plan(in_process_model_stats):
    return plan_run(parse_options(models="linear", dataset="digits", measure="accuracy", device=CPU.type), print)


def test_plan_is_immutable(plan):
    with pytest.raises(FrozenInstanceError):
        plan.trials = ()
    with pytest.raises(AttributeError):
        plan.trials.append(plan.trials[0])
    with pytest.raises(TypeError):
        plan.model_stats["other"] = None


@pytest.mark.parametrize("overrides", [{}, {"lr": 0.02}])
def test_resolved_and_scaled_recipe_equals_stored_recipe(run, no_html_report, overrides):
    results = run("mlp", epochs=1, set=overrides).results
    (record,), (stats,), info = results.trials.values(), results.sizes.values(), results.datasets["digits"]
    entry = get_model_registry()["mlp"]
    resolved = resolve_recipe(entry, stats.structure, info, RecipeOptions(epochs=1), overrides)
    model = entry.build(tuple(info.input_shape), info.outputs)
    assert scale_recipe(resolved.recipe, resolved.user_fields, info.counts["train"], model) == record.recipe
    assert record.recipe.batch_size < resolved.recipe.batch_size
