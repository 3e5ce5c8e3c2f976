"""Factories for recipes, plans and launch configs."""

from harness.engines.launch import build_launch_config
from harness.engines.registry import get_adapter
from harness.planning.planner import build_plan
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings
from harness.workload.lengths import compute_length_distributions


def make_recipe(
    isl=128, osl=32, concurrency=8, options=None, model="org/model", scenario=None, **sections
):
    targets = {"target_isl": isl, "target_osl": osl, "target_concurrency": concurrency}
    scenario = {"model": model, **targets, **(scenario or {})}
    return Recipe.model_validate(
        {"scenario": scenario, "llm_api_options": options or {}, **sections}
    )


def make_test_plan(accelerator="cuda", context_limit=None, **fields):
    recipe = make_recipe(**fields)
    return build_plan(
        recipe,
        compute_length_distributions(recipe),
        get_adapter(recipe.engine, Settings()).capabilities,
        accelerator,
        context_limit=context_limit,
    )


def join_notes(plan):
    return " ".join(plan.notes)


def make_engine_plan(
    engine, options=None, native_flags=None, scenario=None, accelerator="cuda", **sections
):
    """`native_flags` become the `engine_options` of `engine`."""
    sections |= {"engine": engine, "engine_options": {engine: native_flags} if native_flags else {}}
    return make_test_plan(
        accelerator, isl=512, osl=128, options=options, scenario=scenario, **sections
    )


def make_launch_config(engine, *arguments, accelerator="cuda", **sections):
    plan = make_engine_plan(engine, *arguments, accelerator=accelerator, **sections)
    return build_launch_config(plan, Settings(), accelerator, probe=False)


def parse_flags(launch_config):
    """Return each flag's values, joined by spaces. Fail if a flag occurs twice."""
    flags, values = {}, []
    for argument in launch_config.command:
        if argument.startswith("--"):
            assert argument not in flags
            values = flags[argument] = []
        else:
            values.append(argument)
    return {flag: " ".join(values) for flag, values in flags.items()}
