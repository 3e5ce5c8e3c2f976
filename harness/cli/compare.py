"""`recipebench compare`"""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.cli.common import JsonOption, open_history, print_table
from harness.cli.run_commands import HistoryOption, OutputDirectoryOption
from harness.errors import InputError
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY

if TYPE_CHECKING:
    from harness.results.comparison import CaseComparison

_ASSUMED_NOISE_NOTE = (
    "Where the noise is assumed, only a large change is detected. For a measured interval, "
    "set benchmark.repeats to 3 or more, or pass --history with 5 or more runs."
)
_DIFFERENCE_KEYS = ("metric", "verdict", "before", "after", "change", "low", "high", "basis")
"""The JSON key of each field of `MetricDifference`, in order."""


def run_command(
    first: Annotated[Path, typer.Argument(help="The baseline run: a directory or an id.")],
    second: Annotated[Path, typer.Argument(help="The candidate run.")],
    out: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    history: HistoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare one stored run with another, with 95% confidence intervals.

    It exits with 1 if a case regressed, was invalid, in error or newly skipped in the second run,
    or if nothing could be compared.

    Example: recipebench compare 20260314-020000-a1b2c3 latest
    """
    from harness.results.comparison import compare_runs, has_comparison_failed
    from harness.results.store import RUN_FILE, find_run

    first_run, second_run = find_run(first, out), find_run(second, out)
    if first_run.info.id == second_run.info.id:
        raise InputError(f"{first} and {second} are the same run, {second_run.info.id}.")
    # The sibling runs are usually the first run's history, which gives the noise estimate.
    siblings = [path.parent for path in first_run.directory.parent.glob(f"*/{RUN_FILE}")]
    run_history = open_history(out, [*(history or ()), *siblings])
    first_results, second_results = first_run.read_results(), second_run.read_results()
    comparisons = compare_runs(first_results, second_results, run_history)
    if as_json:
        print(json.dumps(list(map(_serialize_comparison, comparisons)), indent=1))
    else:
        _print_comparisons(comparisons)
    raise typer.Exit(int(has_comparison_failed(comparisons, first_results, second_results)))


def _serialize_comparison(comparison: "CaseComparison") -> dict[str, Any]:
    case, differences, reason, causes = comparison
    items = [dict(zip(_DIFFERENCE_KEYS, difference, strict=True)) for difference in differences]
    return {
        "case": case,
        "differences": items,
        "reason": reason,
        "verdict": comparison.verdict,
        "causes": causes,
    }


def _print_comparisons(comparisons: list["CaseComparison"]) -> None:
    from harness.reporting.formatting import format_number, format_percent, to_single_line

    rows = [
        {
            "case": comparison.case,
            "metric": difference.metric,
            "verdict": difference.verdict,
            "noise": difference.noise_source,
            "first": format_number(difference.first_value),
            "second": format_number(difference.second_value),
            "change": format_percent(difference.change),
            "95% interval": " to ".join(
                map(format_percent, (difference.ci_low, difference.ci_high))
            ),
        }
        for comparison in comparisons
        for difference in comparison.differences
    ]
    if rows:
        print_table(rows, text_column_count=4)
    for comparison in comparisons:
        if comparison.reason:
            print(to_single_line(f"{comparison.case}: not_compared: {comparison.reason}"))
        for line in comparison.causes:
            print(to_single_line(f"{comparison.case}: {line}"))
    counts = Counter(comparison.verdict for comparison in comparisons)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "No cases.")
    if any(row["noise"] == "assumed" for row in rows):
        print(_ASSUMED_NOISE_NOTE)
