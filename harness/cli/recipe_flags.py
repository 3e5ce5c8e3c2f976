"""The flags that select and override a recipe. They are the same in every command."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from harness.errors import InputError
from harness.spec.benchmark import Mode
from harness.spec.case import COMMAND_LINE, Case, SkippedCase
from harness.spec.database import find_list
from harness.spec.document import Node, read_yaml
from harness.spec.layers import parse_assignments
from harness.spec.lists import ListOptions, read_case, read_list
from harness.spec.loading import load_case
from harness.spec.settings import Settings

CommandFunction = Callable[..., None]

_OPTIONS_FLAG = "--extra_llm_api_options"
_FLAG_DEFINITIONS: tuple[tuple[Any, ...], ...] = (
    ("recipe", str, "RECIPE", "A recipe's name or path."),
    ("test_list", str, "LIST", "A test list instead of a recipe, whatever its conditions."),
    ("selector", str, "ID", "Only this case of --test-list.", "--case"),
    ("model", str, "MODEL", "A hub id, a local directory or an alias."),
    ("tokenizer", str, "MODEL", "Load the tokenizer from here instead."),
    ("isl", int, "N", "Input tokens of each request."),
    ("osl", int, "N", "Output tokens of each request."),
    ("concurrency", str, "N", "Requests in flight. 1,8,32 is a sweep, with a case for each."),
    ("num_requests", int, "N", "Requests to measure."),
    ("warmup", int, "N", "Requests to send first, unmeasured."),
    ("seed", int, "N", "Seed of lengths, prompts and arrivals."),
    (
        "engine",
        str,
        "NAME",
        "embedded, vllm, trtllm, sglang, llamacpp, transformers or a custom one.",
    ),
    ("assignments", list[str], "KEY=VALUE", "Any field, such as benchmark.rate=4.", "--set"),
    ("options_file", Path, "FILE", "A flat file of llm_api_options, not a recipe.", _OPTIONS_FLAG),
)
# Every default is None, so that a flag overrides a recipe even with the field's default value.
_RECIPE_FLAGS = [
    inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[
            value_type | None,
            Option(*flags, help=help_text, metavar=metavar, rich_help_panel="Recipe"),
        ],
    )
    for name, value_type, metavar, help_text, *flags in _FLAG_DEFINITIONS
]


def inject_case(
    command: CommandFunction, defaults: Mapping[str, Any] | None = None
) -> CommandFunction:
    """Replace a command's first two parameters, `case` and `settings`, by the recipe flags.

    `defaults` apply without a recipe, for flags that this command does not require.
    """

    def load_single_case(settings: Settings, **flags: Any) -> Case:
        case, *other_cases = _load_sweep(settings, defaults=defaults, **flags)
        if other_cases:
            raise InputError("--concurrency: this command takes one value, not a sweep.")
        return case

    return _add_recipe_flags(command, load_single_case)


def inject_sweep(command: CommandFunction, mode: Mode | None = None) -> CommandFunction:
    """Like `inject_case`, but pass a list with a case for each value of `--concurrency`."""
    return _add_recipe_flags(command, functools.partial(_load_sweep, mode=mode))


def inject_cases(command: CommandFunction) -> CommandFunction:
    """Like `inject_sweep`, but also accept a whole `--test-list`."""
    return _add_recipe_flags(command, _load_cases)


def _add_recipe_flags(command: CommandFunction, load: Callable[..., Any]) -> CommandFunction:
    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        settings = Settings.from_cwd()
        flags = {flag.name: values.pop(flag.name) for flag in _RECIPE_FLAGS}
        command(load(settings, **flags), settings, **values)

    parameters = [*list(inspect.signature(command).parameters.values())[2:], *_RECIPE_FLAGS]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _load_sweep(settings: Settings, concurrency: str | None, **flags: Any) -> list[Case]:
    values = _parse_concurrency(concurrency, flags["test_list"])
    return [_load_case(settings, concurrency=value, **flags) for value in values]


def _parse_concurrency(text: str | None, test_list: str | None) -> list[int | None]:
    if text is None:
        return [None]
    items = [item.strip() for item in text.split(",")]
    if not all(re.fullmatch(r"0|-?[1-9]\d{0,17}", item) for item in items):
        raise InputError(f"--concurrency {text}: should be plain digits, such as 1024 or 1,8,32.")
    if len(items) > 1 and test_list is not None:
        raise InputError("--test-list excludes a --concurrency sweep. Give the list a matrix.")
    return list(dict.fromkeys(map(int, items)))


def _load_case(
    settings: Settings,
    recipe: str | None,
    options_file: Path | None,
    test_list: str | None,
    selector: str | None,
    defaults: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Case:
    overrides = _parse_overrides(**flags)
    if test_list is not None and selector is not None:
        path = _resolve_list_path(test_list, settings, recipe, options_file)
        return read_case(path, selector, settings, overrides)
    if test_list is not None or selector is not None:
        raise InputError("--test-list and --case go together. Pass both, or --recipe.")
    default_nodes = {key: Node(value, COMMAND_LINE) for key, value in (defaults or {}).items()}
    if options_file is None:
        return load_case(recipe, overrides, settings, default_nodes)
    if recipe is not None:
        raise InputError(
            f"--recipe and {_OPTIONS_FLAG} exclude each other. "
            "Move the options into the recipe's llm_api_options."
        )
    default_nodes["llm_api_options"] = read_yaml(options_file)
    case = load_case(None, overrides, settings, default_nodes)
    return replace(case, source_arguments=(_OPTIONS_FLAG, str(options_file.absolute())))


def _load_cases(
    settings: Settings, test_list: str | None, selector: str | None, **flags: Any
) -> list[Case]:
    if test_list is None or selector is not None:
        return _load_sweep(settings, test_list=test_list, selector=selector, **flags)
    [flags["concurrency"]] = _parse_concurrency(flags["concurrency"], test_list)
    path = _resolve_list_path(test_list, settings, flags.pop("recipe"), flags.pop("options_file"))
    entries = read_list(path, settings, ListOptions(flags=_parse_overrides(**flags)))
    for entry in entries:
        if isinstance(entry, SkippedCase):
            print(f"Skipped {entry.id}: {entry.reason}", file=sys.stderr)
    return [entry for entry in entries if isinstance(entry, Case)]


def _resolve_list_path(
    name: str, settings: Settings, recipe: str | None, options_file: Path | None
) -> Path:
    if recipe or options_file:
        raise InputError(f"--test-list excludes --recipe and {_OPTIONS_FLAG}.")
    return find_list(name, settings)


def _parse_overrides(assignments: list[str] | None, **flags: Any) -> dict[str, Node]:
    nodes = {name: Node(value, COMMAND_LINE) for name, value in flags.items() if value is not None}
    return parse_assignments(assignments or [], "--set") | nodes
