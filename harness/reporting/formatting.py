"""Formatting of metrics and untrusted text, shared by all reports."""

import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from harness.printable import make_printable
from harness.results.metrics import METRICS, Metric

EMPTY_CELL = ""
_COUNT_UNITS = ("requests", "tokens", "steps")
_COMMAND = re.compile(r"\b(recipebench|pytest) [a-z-]+ ")


def split_printable_lines(text: str) -> list[str]:
    """Return the non-blank lines of `text`, without color codes or unprintable characters."""
    return [line.rstrip() for line in make_printable(text).splitlines() if line.strip()]


def to_single_line(text: str) -> str:
    return " ".join(line.strip() for line in split_printable_lines(text))


def wrap_message(text: str, width: int) -> Iterator[str]:
    """Do not wrap a command, so that it can be pasted into a shell."""
    for line in split_printable_lines(text):
        wrapped = textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
        yield from [line] if _COMMAND.search(line) else wrapped


def get_metric_or_default(name: str) -> Metric:
    """Accept any `name`: results of another recipebench version may contain unknown metrics."""
    return METRICS.get(name) or Metric(name, name, "")


def is_count_metric(name: str) -> bool:
    return get_metric_or_default(name).unit in _COUNT_UNITS and not name.endswith("_mean")


def format_number(value: float | None) -> str:
    """Keep three significant digits, or all integer digits: 0.0123, 12.3, 12,345."""
    if value is None or not math.isfinite(value):
        return EMPTY_CELL
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def format_metric(metrics: Mapping[str, float], name: str) -> str:
    """Format `metrics[name]` without its unit, or as a percentage if it is a fraction."""
    if not math.isfinite(metrics.get(name, math.nan)):
        return EMPTY_CELL
    if get_metric_or_default(name).unit == "share":
        return f"{metrics[name]:.1%}"
    return f"{metrics[name]:,.0f}" if is_count_metric(name) else format_number(metrics[name])


def format_percent(fraction: float | None, sign: str = "+") -> str:
    return EMPTY_CELL if fraction is None else f"{fraction:{sign}z.1%}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def abbreviate_names(names: Sequence[str]) -> str:
    return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} more"
