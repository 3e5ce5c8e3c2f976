"""Format the output of `recipebench plan --json` for a terminal."""

import json
import shlex
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.planning.plan import LIMIT_NAMES
from harness.reporting.formatting import to_single_line

JsonMapping = Mapping[str, Any]
LabeledLines = tuple[str, Iterable[str]]

_LABEL_WIDTH = len("  decode buckets  ")


def format_plans(plans: Sequence[JsonMapping]) -> str:
    blocks = ["\n".join(_format_plan(plan)) for plan in plans]
    if len(plans) != 1:
        error_count = sum(bool(format_plan_errors(plan)) for plan in plans)
        blocks.append(f"{len(plans)} cases, {error_count} refused.")
    return "\n\n".join(blocks)


def format_plan_errors(plan: JsonMapping) -> list[str]:
    """Return the errors that would stop this case before its server starts."""
    reasons = filter(None, [*plan.get("uncovered", ()), plan["error"]])
    return [to_single_line(f"Refused: {plan['case']}: {reason}") for reason in reasons]


def _format_plan(plan: JsonMapping) -> Iterator[str]:
    yield to_single_line(f"{plan['case']}: {plan['engine']} on {plan['accelerator']}")
    for label, lines in _build_rows(plan):
        for index, line in enumerate(lines):
            yield f"  {'' if index else label}".ljust(_LABEL_WIDTH) + line


def _build_rows(plan: JsonMapping) -> Iterator[LabeledLines]:
    yield from _build_option_rows(plan["options"])
    if "imposed" in plan:
        yield "limits", _align_columns([_format_limit(plan, name) for name in LIMIT_NAMES])
        yield "graph sizes", _wrap_paragraphs([_format_graph_sizes(plan)])
        for phase in ("prompt", "decode"):
            yield f"{phase} buckets", _wrap_paragraphs(_format_buckets(plan[f"{phase}_buckets"]))
        fractions = plan["expected_padding"].items()
        text = ", ".join(f"{name} {value:.1%}" for name, value in fractions if value is not None)
        yield "padding", _wrap_paragraphs([text])
    if plan.get("command"):
        # These are not wrapped, so that they can be pasted.
        yield "command", [_escape_unprintable(plan["command"])]
        assignments = (f"{name}={shlex.quote(value)}" for name, value in plan["env"].items())
        yield "environment", map(_escape_unprintable, assignments)
        for name, text in plan["files"].items():
            yield "file", [name, *(f"  {_escape_unprintable(line)}" for line in text.splitlines())]
    yield "notes", _wrap_paragraphs(plan.get("notes", ()))
    yield "uncovered", _wrap_paragraphs(plan.get("uncovered", ()))
    yield "error", _wrap_paragraphs([plan["error"] or ""])


def _build_option_rows(options: JsonMapping) -> Iterator[LabeledLines]:
    configured, defaults = [], []
    for name, option in options.items():
        value, origin = option["value"], option["origin"]
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        if origin != "default":
            configured.append((name, text, _strip_working_directory(origin)))
        elif value:
            defaults.append((*name.rpartition(".")[::2], text))
    yield "options", _align_columns(configured)
    paragraphs = (
        f"{section}: ".removeprefix(": ") + " ".join(f"{key}={text}" for _, key, text in members)
        for section, members in groupby(sorted(defaults), key=lambda default: default[0])
    )
    yield "defaults", _wrap_paragraphs(paragraphs)


def _format_limit(plan: JsonMapping, name: str) -> tuple[str, ...]:
    option = plan["options"][f"llm_api_options.{name}"]
    if option["value"] == plan[name] and name in plan["imposed"]:
        return name, str(plan[name]), _strip_working_directory(option["origin"])
    origin = "planned" if name in plan["imposed"] else "assumed; the engine chooses"
    return name, str(plan[name]), origin


def _strip_working_directory(origin: str) -> str:
    return origin.removeprefix(f"{Path.cwd()}/")


def _format_graph_sizes(plan: JsonMapping) -> str:
    if plan["cuda_graph_batch_sizes"] is None:
        return "none"
    origin = "" if plan["cuda_graphs_imposed"] else "engine default; "
    padding = "on" if plan["cuda_graph_padding"] else "off"
    return f"{' '.join(map(str, plan['cuda_graph_batch_sizes']))} ({origin}padding {padding})"


def _format_buckets(buckets: Sequence[Sequence[int]]) -> Iterator[str]:
    if buckets:
        yield f"{len(buckets)}, as batch x seq"
    for batch, members in groupby(buckets, key=lambda bucket: bucket[0]):
        yield f"{batch} x {' '.join(str(seq) for _, seq in members)}"


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[to_single_line(cell) for cell in row] for row in rows]
    # One long value, such as a mix, must not push every origin off the screen.
    widths = [min(max(map(len, column)), 48) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _wrap_paragraphs(paragraphs: Iterable[str]) -> Iterator[str]:
    width = max(shutil.get_terminal_size((100, 0)).columns - _LABEL_WIDTH, 40)
    for text in paragraphs:
        yield from textwrap.wrap(
            to_single_line(text),
            width,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )


def _escape_unprintable(line: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
