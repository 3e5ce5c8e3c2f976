"""The ranking of a profile, as JSON, Markdown and rows for the terminal."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.profiling.ranking import (
    OperatorChange,
    ProfileComparison,
    TimeChange,
    compare_profiles,
    rank_operators,
)
from harness.profiling.trace import TraceSummary
from harness.reporting.formatting import format_count, format_number, format_percent
from harness.reporting.markdown import escape_markdown, render_table_lines
from harness.reporting.tables import ReportTable

JSON_FILE, MARKDOWN_FILE = "profile.json", "profile.md"
TEXT_COLUMN_COUNT = 2
_IDLE_NAME = "(idle)"
_MARKDOWN_ROW_COUNT = 40
_MAX_NAME_LENGTH = 72
_MIN_REPORTED_HOST_CHANGE = 0.05

Row = dict[str, str]


@dataclass
class SideProfile:
    name: str
    label: str
    concurrency: int
    summaries: list[TraceSummary] = field(default_factory=list)
    """One for each server start."""
    trace_paths: list[Path] = field(default_factory=list)

    def add_start(self, summary: TraceSummary, trace_paths: Sequence[Path]) -> None:
        self.summaries.append(summary)
        self.trace_paths += trace_paths

    @property
    def step_ms(self) -> float:
        return statistics.median(s.duration_ms / s.step_count for s in self.summaries)

    def to_dict(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "concurrency": self.concurrency,
            "starts": len(self.summaries),
            "steps": sum(summary.step_count for summary in self.summaries),
            "decode_steps": sum(summary.decode_step_count for summary in self.summaries),
            "step_ms": self.step_ms,
            "traces": list(map(str, self.trace_paths)),
        }

    def format_summary(self) -> str:
        data = self.to_dict()
        return (
            f"{self.name} ({self.label}): {format_count(data['steps'], 'step')} "
            f"({data['decode_steps']} decode) in {format_count(data['starts'], 'start')} at "
            f"concurrency {self.concurrency}, {format_number(self.step_ms)} ms per profiled step"
        )


@dataclass(frozen=True)
class ProfileReport:
    case_id: str
    sides: Sequence[SideProfile]
    comparison: ProfileComparison | None
    """None for a single side."""
    notes: Sequence[str]

    def render_json(self) -> str:
        data: dict[str, Any] = {"case": self.case_id}
        if self.comparison:
            data |= {side.name: side.to_dict() for side in self.sides} | asdict(self.comparison)
            data["operators"] = [{"name": row["name"]} | row for row in data["operators"]]
        else:
            summary = self.sides[0].summaries[0]
            data |= self.sides[0].to_dict() | {"idle_ms": summary.idle_ms / summary.step_count}
            data["operators"] = list(map(asdict, rank_operators(summary)))
        return json.dumps(data | {"notes": self.notes}, indent=1) + "\n"

    def render_markdown(self) -> str:
        table = ReportTable("", self.build_rows(_MARKDOWN_ROW_COUNT), TEXT_COLUMN_COUNT)
        paths = [path for side in self.sides for path in side.trace_paths]
        blocks = (
            f"# recipebench profile: {escape_markdown(self.case_id)}",
            "\n".join(f"- {escape_markdown(side.format_summary())}" for side in self.sides),
            "\n".join(render_table_lines(table, lambda _, text: escape_markdown(text))),
            *map(escape_markdown, self.notes),
            "## Traces",
            # From `cases/`, because a run directory may be copied.
            "\n".join(f"- {escape_markdown('/'.join(path.parts[-4:]))}" for path in paths),
        )
        return "\n\n".join(blocks) + "\n"

    def build_rows(self, row_count: int) -> list[Row]:
        """Return the largest costs or absolute changes and the idle time, in descending order."""
        if self.comparison:
            changes = sorted(self.comparison.operators, key=lambda change: -abs(change.change_ms))
            selected = [*changes[:row_count], self.comparison.idle]
            return list(map(_format_change, sorted(selected, key=lambda c: -c.change_ms)))
        side, summary = self.sides[0], self.sides[0].summaries[0]
        costs = [(c.self_ms, c.name, c.kind, c.calls) for c in rank_operators(summary)[:row_count]]
        idle = summary.idle_ms / summary.step_count, _IDLE_NAME, "", None
        return [
            {
                "Name": _shorten_name(name),
                "Kind": kind,
                "Self ms/step": format_number(self_ms),
                "Of a step": format_percent(self_ms / side.step_ms, sign=""),
                "Calls/step": _format_calls(calls),
            }
            for self_ms, name, kind, calls in sorted([*costs, idle], key=lambda cost: -cost[0])
        ]


def build_profile_report(
    case_id: str, sides: Sequence[SideProfile], expects_kernels: bool
) -> ProfileReport:
    """`sides` is one side, or the baseline and the candidate."""
    comparison = compare_profiles(*(side.summaries for side in sides)) if len(sides) > 1 else None
    notes = [*(_describe_comparison(comparison) if comparison else ())]
    notes += _describe_traces([s for side in sides for s in side.summaries], expects_kernels)
    return ProfileReport(case_id, sides, comparison, notes)


def _describe_comparison(comparison: ProfileComparison) -> Iterator[str]:
    yield (
        "Times are self times per step. The change excludes the host's overall speed change, and "
        "is reduced by the noise between starts."
    )
    if abs(host_change := comparison.host_time_ratio - 1) >= _MIN_REPORTED_HOST_CHANGE:
        yield f"The typical host operator's time changed by {format_percent(host_change)}."
    idle = comparison.idle
    if idle.change_ms > max([idle.noise_ms or 0, *(o.change_ms for o in comparison.operators)]):
        yield "Idle time increased more than any operator: look for a cause in Python code."


def _describe_traces(summaries: Sequence[TraceSummary], expects_kernels: bool) -> Iterator[str]:
    if all(summary.has_kernels for summary in summaries):
        yield "Idle is the time in which the GPU runs nothing. Operators exclude waits for the GPU."
    else:
        yield "Idle is the time outside any operator, such as Python code and waits."
        if expects_kernels:
            yield "A trace has no GPU kernels. Check the engine's log for CUPTI errors."
    if not all(summary.decode_step_count for summary in summaries):
        yield "A trace has no decode step. If the recipe has a decode phase, raise --steps."
    yield "The profiler slows the engine, so these times are not a measurement of its latency."


def _format_change(change: TimeChange) -> Row:
    name, kind, calls = _IDLE_NAME, "", ""
    if isinstance(change, OperatorChange):
        name = _shorten_name(change.name)
        kind = change.kind if change.status == "common" else f"{change.status} {change.kind}"
        counts = map(_format_calls, (change.baseline_calls, change.candidate_calls))
        calls = " -> ".join(dict.fromkeys(counts))
    return {
        "Name": name,
        "Kind": kind,
        "Baseline ms": format_number(change.baseline_ms),
        "Candidate ms": format_number(change.candidate_ms),
        "Change ms": f"{change.change_ms:+z,.3f}",
        "Noise ms": "" if change.noise_ms is None else f"{change.noise_ms:,.3f}",
        "Calls/step": calls,
    }


def _format_calls(calls: float | None) -> str:
    return "" if calls is None else f"{round(calls, 2):,g}"


def _shorten_name(name: str) -> str:
    """A kernel's name is a C++ signature of up to several thousand characters."""
    if len(name) > _MAX_NAME_LENGTH:
        name = name.removeprefix("void ").replace("at::native::", "")
        name = name.replace("(anonymous namespace)::", "")
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 3]}..."
