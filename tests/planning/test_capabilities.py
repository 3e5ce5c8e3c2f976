"""Planning and sizing depend on an engine's capabilities, never on its name."""

import re
from pathlib import Path

import pytest
from planned import make_recipe

from harness import planning
from harness.devices.inventory import detect_machine
from harness.engines.registry import get_adapter
from harness.engines.translation import format_arguments, parse_native_flags
from harness.errors import InputError
from harness.planning.capabilities import EngineCapabilities
from harness.planning.engine_flags import make_reader
from harness.planning.planner import build_plan
from harness.sizing.prediction import convert_memory_fraction, predict_memory_size
from harness.spec.recipe import BUILTIN_ENGINES
from harness.spec.settings import Settings
from harness.workload.lengths import compute_length_distributions


def make_plan(capabilities, engine="custom", **fields):
    recipe = make_recipe(engine=engine, **fields)
    return build_plan(recipe, compute_length_distributions(recipe), capabilities)


def test_the_planning_package_names_no_engine():
    pattern = re.compile("|".join((*BUILTIN_ENGINES, "tensorrt", r"llama\.cpp")), re.IGNORECASE)
    paths = Path(planning.__file__).parent.glob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text())] == []


@pytest.mark.parametrize("engine", BUILTIN_ENGINES)
@pytest.mark.parametrize(
    "options", [{}, {"pipeline_parallel_size": 2, "max_num_seqs": 300, "max_num_tokens": 200}]
)
def test_equal_capabilities_give_an_equal_plan_under_another_name(engine, options):
    capabilities = get_adapter(engine, Settings()).capabilities
    expected = str(make_plan(capabilities, engine, options=options).to_dict())
    assert str(make_plan(capabilities, options=options).to_dict()) == expected.replace(
        engine, "custom"
    )


def test_default_capabilities_cover_any_workload_without_notes():
    plan = make_plan(EngineCapabilities(), isl=50000, concurrency=3000)
    assert (plan.coverage_errors, plan.notes, plan.graphs.is_explicit) == ((), (), False)


def test_default_capabilities_pass_only_configured_limits():
    plan = make_plan(EngineCapabilities(), benchmark={"rate": 5}, options={"max_seq_len": 900})
    assert (plan.explicit_limits, plan.notes) == ({"max_seq_len": 900}, ())


def test_default_capabilities_disable_memory_prediction(monkeypatch):
    monkeypatch.setattr("harness.sizing.prediction.estimate_model_size", pytest.fail)
    plan = make_plan(EngineCapabilities(), options={"gpu_memory_utilization": 0.5})
    settings = Settings(devices=("NVIDIA L4",))
    assert predict_memory_size(plan, detect_machine(settings.devices), settings) is None
    assert convert_memory_fraction(plan, settings) is None


@pytest.mark.parametrize(
    ("is_negatable", "negated_arguments"), [(True, ["--no-cache"]), (False, [])]
)
def test_declared_flags_reach_the_plan_and_the_arguments(is_negatable, negated_arguments):
    capabilities = EngineCapabilities(
        flag_aliases={"b": "batch"},
        flag_readers={"batch": make_reader("max_batch_size")},
        supports_negated_flags=is_negatable,
    )
    plan = make_plan(capabilities, engine_options={"custom": {"-b": 12, "cache": False}})
    assert plan.max_batch_size == 12
    assert format_arguments(plan, parse_native_flags(plan)) == ["--batch", "12", *negated_arguments]
    with pytest.raises(InputError, match="cannot be set") as raised:
        parse_native_flags(plan, reserved_flags=("batch",))
    assert raised.value.field_path == "engine_options.custom.-b"


def test_a_coverage_error_has_the_field_path_of_its_remedy():
    plan = make_plan(EngineCapabilities(), options={"max_seq_len": 100})
    with pytest.raises(InputError) as raised:
        plan.check_coverage()
    assert raised.value.field_path == "llm_api_options.max_seq_len"
