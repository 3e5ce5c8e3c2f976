"""Chart data for the pairs of a comparison and the revisions of a bisection."""

from typing import Any

from harness.reporting.formatting import get_metric_or_default
from harness.reporting.paired.bisection import (
    format_revision,
    get_median_change,
)
from harness.results.git import abbreviate_revision
from harness.results.result import Bisection, Finding, PairedComparison, Result


def build_chart_data(result: Result) -> dict[str, Any]:
    if not (comparison := result.comparison):
        return {}
    findings = (finding for finding in result.findings if finding.change is not None)
    return {
        "pairs": {finding.metric: _build_pair_data(comparison, finding) for finding in findings},
        "bisection": _build_bisection_data(result.bisection) if result.bisection else None,
    }


def _build_pair_data(comparison: PairedComparison, finding: Finding) -> dict[str, Any]:
    metric, band = get_metric_or_default(finding.metric), None
    if tolerance := comparison.tolerances.get(finding.metric):
        # The tolerance limits the worse direction, and the band is symmetric in the logarithm.
        ratio = 1 - tolerance if metric.better == "higher" else 1 + tolerance
        band = sorted((ratio - 1, 1 / ratio - 1))
    return {
        **finding.model_dump(include={"verdict", "change", "interval"}),
        "metric": metric._asdict(),
        "tolerance_band": band,
        "baseline": [sample.get(finding.metric) for sample in comparison.baseline.samples],
        "candidate": [sample.get(finding.metric) for sample in comparison.candidate.samples],
    }


def _build_bisection_data(bisection: Bisection) -> dict[str, Any]:
    return {
        "metric": get_metric_or_default(bisection.metric)._asdict(),
        "revision_count": bisection.revision_count,
        "first_bad": bisection.first_bad and abbreviate_revision(bisection.first_bad),
        "revisions": [
            {
                "label": format_revision(summary),
                "position": summary.position,
                "changes": summary.changes,
                "median_change": get_median_change(summary),
                "is_skipped": bool(summary.skip_reason),
                "is_remaining": summary.revision in bisection.remaining_range,
            }
            for summary in bisection.revisions
        ],
    }
