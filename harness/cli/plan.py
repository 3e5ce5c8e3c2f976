"""`recipebench plan`: the dry run."""

import json
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer
import yaml

from harness.cli.recipe_flags import inject_cases
from harness.errors import HubUnreachableError, InputError, RecipeBenchError
from harness.redaction.values import AllowList, iterate_leaves, redact_recipe
from harness.spec.case import Case
from harness.spec.document import join_key
from harness.spec.settings import Settings

if TYPE_CHECKING:
    from harness.planning.plan import Plan

_ASSUMED_ISL, _ASSUMED_OSL = 1024, 128


class Accelerator(StrEnum):
    cuda = "cuda"
    hpu = "hpu"
    cpu = "cpu"


@inject_cases
def run_command(
    cases: list[Case],
    settings: Settings,
    context: typer.Context,
    device: Annotated[
        Accelerator | None,
        typer.Option(help="Plan for this kind of device. Default: scenario.gpu, or this machine."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a run would do: its options, engine command, graph sizes and buckets.

    It needs no GPU, engine or model. The exit status is 1 if a run would be refused.

    Example: recipebench plan --recipe tinyllama-1b --engine vllm
    """
    from harness.cli.plan_text import format_plan_errors, format_plans
    from harness.devices.inventory import detect_machine
    from harness.input_validation import validate_entries
    from harness.preparation import select_accelerator

    validate_entries(cases, settings)
    needs_machine = not device and not all(case.recipe.scenario.gpu for case in cases)
    local_accelerator = detect_machine(settings.devices).accelerator if needs_machine else None
    reports = []
    for case in cases:
        accelerator = device or select_accelerator(case.recipe, settings, local_accelerator)
        reports.append(_build_report(case, settings, str(accelerator or "cpu")))
    is_list = context.params["test_list"] is not None or len(cases) > 1
    if not is_list and "command" not in reports[0]:
        raise InputError(reports[0]["error"])
    print(
        json.dumps(reports if is_list else reports[0], indent=2)
        if as_json
        else format_plans(reports)
    )
    if errors := [line for report in reports for line in format_plan_errors(report)]:
        print(*errors, sep="\n", file=sys.stderr)
        raise typer.Exit(1)


def _build_report(case: Case, settings: Settings, device: str) -> dict[str, Any]:
    """Report an error instead of raising it, so that one invalid case hides no other."""
    from harness.preparation import collect_notes, plan_case, prepare_case_offline

    recipe, accelerator = case.recipe, None if device == "cpu" else device
    report: dict[str, Any] = {"case": case.id, "engine": recipe.engine, "accelerator": device}
    allow_list, redact = AllowList(recipe.public_names), recipe.build_redactor().redact
    try:
        prepared_case = prepare_case_offline(case, settings, accelerator)
    except RecipeBenchError as error:
        if isinstance(error, HubUnreachableError) and recipe.benchmark.dataset:
            return _build_report_without_dataset(case, settings, device, str(error))
        with suppress(RecipeBenchError):  # The plan exists if only option translation failed.
            report |= _serialize_plan(plan_case(case, settings, accelerator), case)
        report["error"] = redact(case.add_source_location(error))
    else:
        config = prepared_case.launch_config
        report |= _serialize_plan(prepared_case.plan, case) | {
            "command": shlex.join(config.redact_command(recipe)),
            "env": allow_list.redact(("env",), config.env),
            "files": {
                name: _redact_file(name, config.files[name], allow_list) for name in config.files
            },
            "notes": [redact(note) for note in collect_notes(prepared_case)],
            "error": None,
        }
    return report | {"options": _list_options(case)}


def _build_report_without_dataset(
    case: Case, settings: Settings, device: str, cause: str
) -> dict[str, Any]:
    """Plan for assumed lengths, because a plan must not need the network."""
    recipe, scenario = case.recipe, case.recipe.scenario
    isl, osl = scenario.target_isl or _ASSUMED_ISL, scenario.target_osl or _ASSUMED_OSL
    sections = {
        "scenario": scenario.model_copy(update={"target_isl": isl, "target_osl": osl}),
        "benchmark": recipe.benchmark.model_copy(update={"dataset": None}),
    }
    report = _build_report(
        replace(case, recipe=recipe.model_copy(update=sections)), settings, device
    )
    note = f"The dataset was not read, so this plan assumes ISL {isl} and OSL {osl}. {cause}"
    return report | {"notes": [note, *report.get("notes", ())], "options": _list_options(case)}


def _list_options(case: Case) -> dict[str, Any]:
    resolved = case.recipe.model_dump(mode="json", exclude={"description", "evidence"})
    values = {join_key(path): value for path, value in iterate_leaves(redact_recipe(resolved))}
    return {
        key: {"value": value, "origin": case.source_locations.get(key, "default")}
        for key, value in values.items()
    }


def _serialize_plan(plan: "Plan", case: Case) -> dict[str, Any]:
    errors = [case.add_source_location(error) for error in plan.coverage_errors]
    return plan.to_dict() | {"command": None, "uncovered": errors}


def _redact_file(name: str, text: str, allow_list: AllowList) -> str:
    """A launch config's YAML or JSON file has engine options. Any other comes from the plan."""
    if not name.endswith((".yaml", ".yml", ".json")):
        return text
    redacted = allow_list.redact(("engine_options",), options := yaml.safe_load(text))
    return text if redacted == options else yaml.safe_dump(redacted)
