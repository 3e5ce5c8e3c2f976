"""Measure a recipe from Python. docs/python-api.md is the manual."""

import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic_core import to_jsonable_python

from harness.devices.inventory import detect_machine
from harness.engines.server_url import parse_server_url, set_server_url
from harness.errors import InputError
from harness.input_validation import validate_entries
from harness.printable import make_printable
from harness.results.progress import track_run
from harness.results.result import MetricValues, OutputStatus, Result, Status, Verdict
from harness.results.store import REQUESTS_FILE, Run
from harness.run_context import RunContext, RunOptions
from harness.runner import measure_case
from harness.spec.case import API_ARGUMENT, Case
from harness.spec.data_limits import check_expanded_size
from harness.spec.document import Node
from harness.spec.loading import load_case
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["CaseResult", "measure_recipe"]

PathArgument = str | os.PathLike[str]
RecipeArgument = PathArgument | Mapping[str, Any]

MEASUREMENT_LOCK = threading.Lock()
"""Concurrent clients in one process would delay each other's timestamps through the GIL."""


@dataclass(frozen=True)
class CaseResult:
    case: str
    status: Status
    verdict: Verdict
    failed: bool
    """Whether the case is invalid, in error, regressed or outside its SLO."""
    reason: str
    output_check: OutputStatus
    metrics: MetricValues
    """By column name of summary.csv. A metric without samples has no key."""
    notes: tuple[str, ...]
    run_directory: Path
    requests: "pd.DataFrame" = field(repr=False, compare=False)
    """One row per measured request; empty if no round was sent."""
    details: Result = field(repr=False)
    """Everything that result.json stores."""

    @classmethod
    def from_stored(cls, result: Result, run: Run) -> Self:
        import pandas as pd

        path = run.get_case_directory(result.case) / REQUESTS_FILE
        return cls(
            case=result.case,
            status=result.status,
            verdict=result.verdict,
            failed=result.failed,
            output_check=result.output_check.status,
            reason=make_printable(result.reason),
            metrics=result.metrics,
            notes=tuple(map(make_printable, result.notes)),
            run_directory=run.directory,
            requests=pd.read_parquet(path) if path.exists() else pd.DataFrame(),
            details=result,
        )


def measure_recipe(
    recipe: RecipeArgument,
    *,
    url: str | None = None,
    name: str | None = None,
    output_directory: PathArgument = DEFAULT_OUTPUT_DIRECTORY,
    history: PathArgument | Iterable[PathArgument] = (),
    strict: bool = False,
    **overrides: Any,
) -> CaseResult:
    """Measure `recipe`, compare it with earlier runs, and write a run directory with its reports.

    `recipe` is a name, a path or a mapping. `overrides` are recipe fields, short (`isl=128`) or
    nested (`benchmark={"repeats": 3}`). `name` replaces the case id. The other parameters are the
    command's `--url`, `--out`, `--history` and `--strict`.

    Invalid arguments raise `harness.errors.InputError`. Any later failure is returned as the
    result's `status` and `reason`.
    """
    settings = Settings.from_cwd()
    case = build_api_case(recipe, overrides, settings, url=url, name=name)
    directories = [history] if isinstance(history, str | os.PathLike) else history
    options = RunOptions(
        command="harness.api.measure_recipe",
        output_directory=Path(output_directory).expanduser().absolute(),
        history_directories=[Path(path).expanduser().absolute() for path in directories],
        is_strict=strict,
    )
    with MEASUREMENT_LOCK:
        for idle_context in RunContext.open_contexts:  # A pytest session's servers hold leases.
            idle_context.set_pending_cases(())
            idle_context.stop_unneeded_servers()
        context = RunContext(options, settings, detect_machine(settings.devices))
        with track_run(context.run, context.machine, [case.id]), context:
            result = measure_case(context, case)
        context.write_reports()
        return CaseResult.from_stored(result, context.run)


def build_api_case(
    recipe: RecipeArgument,
    overrides: Mapping[str, Any],
    settings: Settings,
    *,
    url: str | None,
    name: str | None,
    flags: Mapping[str, Node] | None = None,
) -> Case:
    """Return a validated case. `flags` from a command line take precedence over `overrides`."""
    if not isinstance(recipe, str | os.PathLike | Mapping):
        raise InputError(
            f"recipe must be a name, a path or a mapping, not {type(recipe).__name__}."
        )
    source = _to_node(recipe, "recipe") if isinstance(recipe, Mapping) else os.fspath(recipe)
    nodes = {key: _to_node(value, API_ARGUMENT) for key, value in overrides.items()}
    case = set_server_url(load_case(source, nodes | {**(flags or {})}, settings), url)
    validate_entries([case], settings)
    if url is not None:
        parse_server_url(url)
    return replace(case, id=name, unredacted_id="") if name else case


def _to_node(value: Any, source_location: str) -> Node:
    def convert_value(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):  # A NumPy scalar or array.
            return item.tolist()
        raise InputError(f"{source_location}: a {type(item).__name__} is not a valid recipe value.")

    check_expanded_size(value, source_location)
    return Node.from_data(to_jsonable_python(value, fallback=convert_value), source_location)
