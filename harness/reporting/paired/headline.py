"""The overall verdict of a paired run."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from harness.reporting import outcome
from harness.reporting.formatting import format_count
from harness.reporting.paired.bisection import get_revision_noun
from harness.reporting.paired.tables import format_change, get_pair_count, is_bisect_result
from harness.results.git import abbreviate_revision
from harness.results.progress import RunProgress
from harness.results.result import Bisection, Result

_TITLES = {
    "regressed": "Slower",
    "failed": "Failed",
    "inconclusive": "Undecided",
    "improved": "Faster",
    "unchanged": "Unchanged",
}
"""In order of precedence."""


class Headline(NamedTuple):
    outcome: str
    """A key of `_TITLES`, which selects the color."""
    text: str
    revision: str = ""
    """It follows `text`, and is separate because it is untrusted."""

    def __str__(self) -> str:
        return f"{self.text} {self.revision}".rstrip()


def build_headline(progress: RunProgress) -> Headline:
    """An incomplete run is undecided, unless a case has already regressed or failed."""
    results = progress.results
    if len(results) == 1 and (bisection := results[0].bisection):
        return _build_bisection_headline(bisection)
    counts = Counter(map(_classify_result, results))
    kind = next((name for name in _TITLES if counts[name]), None)
    is_finished = progress.state == "finished"
    if kind is None or (not is_finished and kind not in outcome.FAILED_OUTCOMES):
        text = f"Undecided. {outcome.format_headline(progress)}"
        return Headline("inconclusive", text)
    if len(results) == 1:
        text = _describe_single_result(results[0], kind) + " (waived)" * results[0].waived
    else:
        text = f"{_TITLES[kind]} in {counts[kind]:,} of {format_count(len(results), 'case')}"
    return Headline(kind, text if is_finished else f"{text}. {outcome.format_headline(progress)}")


def format_case_counts(results: Sequence[Result]) -> str:
    """Return an empty string for a single case, whose outcome is the headline."""
    counts = Counter(map(outcome.get_outcome, results))
    text = ", ".join(f"{counts[name]:,} {name}" for name in outcome.OUTCOMES if counts[name])
    waived_count = sum(result.waived for result in results)
    suffix = f" ({waived_count:,} waived)" if waived_count else ""
    return f"Cases: {text}{suffix}." if len(results) > 1 else ""


def _classify_result(result: Result) -> str:
    """An inconclusive case that strict mode failed is still undecided."""
    if result.status == "ok" and result.verdict in ("regressed", "inconclusive"):
        return result.verdict
    kind = outcome.get_outcome(result)
    return "failed" if kind in outcome.FAILED_OUTCOMES else kind


def _describe_single_result(result: Result, kind: str) -> str:
    pairs = format_count(get_pair_count(result), "pair")
    if result.status != "ok":
        cause = "wrong output" if result.output_check.status == "mismatch" else result.status
        return f"Failed: {cause}" + (f" after {pairs}" if get_pair_count(result) else "")
    if kind == "failed":
        title = "Nothing to bisect" if is_bisect_result(result) else "Failed"
        return f"{title}: the verdict is {result.verdict} after {pairs}"
    if kind == "unchanged":
        return f"Unchanged: within the tolerance after {pairs}"
    if kind == "inconclusive":
        required_count = result.comparison and result.comparison.required_pair_count
        suffix = f": about {required_count:,} would decide" if required_count else ""
        return f"Undecided after {pairs}{suffix}"
    finding = outcome.get_primary_finding(result)
    return f"{_TITLES[kind]}{f': {format_change(finding)}' if finding else ''} after {pairs}"


def _build_bisection_headline(bisection: Bisection) -> Headline:
    subject = f"first slow {get_revision_noun(bisection)}"
    if revision := bisection.first_bad:
        return Headline("regressed", f"Slower: the {subject} is", abbreviate_revision(revision))
    if bisection.parent_finding:
        count = len(bisection.remaining_range)
        return Headline("regressed", f"Slower: the {subject} is one of {count:,}")
    return Headline("regressed", f"Slower, but the {subject} is undecided")
