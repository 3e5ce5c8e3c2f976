"""The regression gate for one metric.

All arithmetic is on costs: logarithms of the values, signed so that higher is worse.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median, median_low
from typing import NamedTuple

from harness.errors import InputError
from harness.results.metrics import get_metric_definition
from harness.results.noise import NoiseEstimate, estimate_noise
from harness.results.result import Finding, MetricValues, Verdict
from harness.spec.recipe import GateConfig, Recipe

MIN_HISTORY_RUNS = 5
NOISE_WINDOW_RUNS = 30
COARSE_THRESHOLD = 0.5
"""The cost difference that is significant without a noise estimate: a factor of 1.65."""
STRICT_ALPHA = 0.002
"""The significance level of a test that decides the verdict alone."""
_PER_SAMPLE_ALPHA = 0.1
"""The significance level per sample, if several samples must all agree."""
_BASELINE_ERROR_FACTOR = 1.15
"""The factor by which the baseline's standard error widens a margin: sqrt(1 + 1/3)."""
_MAX_MARGIN_RATIO = 1.5
"""The largest margin / tolerance at which a change of twice the tolerance is reliably detected."""
_BASELINE_WINDOW_RUNS = 10
_VERDICT_PRECEDENCE: tuple[Verdict, ...] = ("regressed", "improved", "inconclusive", "unchanged")
_MIN_VALUE = 1e-9
_TAIL_METRIC_PATTERNS = ("p90", "p95", "p99")
_NOISY_METRIC_PATTERNS = ("ttft", "first_answer", "wait", *_TAIL_METRIC_PATTERNS)
"""First-token and tail latencies depend on few scheduling decisions, so they are noisier."""


def get_default_tolerance(metric: str) -> float:
    return 0.15 if any(part in metric for part in _NOISY_METRIC_PATTERNS) else 0.05


@dataclass(frozen=True)
class CostScale:
    """Converts between a metric's values and costs."""

    metric: str
    sign: int
    tolerance: float
    """The largest cost difference that is always ignored."""

    @classmethod
    def from_metric(cls, metric: str, tolerance: float | None = None) -> "CostScale":
        direction = get_metric_definition(metric).better
        if direction is None:
            raise InputError(f"{metric!r} is a descriptive metric: it cannot get better or worse.")
        sign = 1 if direction == "lower" else -1
        fraction = tolerance or get_default_tolerance(metric)
        return cls(metric, sign, sign * math.log1p(sign * fraction))

    @classmethod
    def from_gate(cls, gate: GateConfig, metric: str) -> "CostScale":
        return cls.from_metric(metric, gate.tolerances.get(metric))

    @property
    def tail_factor(self) -> int:
        """The multiple of a noise margin that fails a run. Tail percentiles are not normal."""
        return 2 if any(part in self.metric for part in _TAIL_METRIC_PATTERNS) else 1

    def compute_coarse_threshold(
        self, history_costs: Sequence[float], sample_costs: Sequence[float]
    ) -> float:
        """Return the coarse threshold of a run, at most twice COARSE_THRESHOLD.

        A noisy metric can vary 2x between starts, so its threshold grows with the observed range.
        """
        threshold = self.tail_factor * COARSE_THRESHOLD
        if any(part in self.metric for part in _NOISY_METRIC_PATTERNS):
            for costs in filter(None, (history_costs[1 - MIN_HISTORY_RUNS :], sample_costs)):
                threshold = max(threshold, 2 * (max(costs) - min(costs)))
        return min(threshold, 2 * COARSE_THRESHOLD)

    def to_cost(self, value: float) -> float:
        return self.sign * math.log(value)

    def to_costs(self, values: Iterable[float]) -> list[float]:
        """Convert the positive, finite `values` only: other tools report a failed run as zero."""
        return [self.sign * math.log(value) for value in values if 0 < value < math.inf]

    def to_sample_costs(self, values: Iterable[float]) -> list[float]:
        """Like `to_costs`, but give the maximum cost to a rate that has dropped to zero."""
        return self.to_costs(_MIN_VALUE if v == 0 and self.sign < 0 else v for v in values)

    def to_value(self, cost: float) -> float:
        return math.exp(self.sign * cost)

    def to_fraction(self, cost_delta: float) -> float:
        return abs(self.to_value(cost_delta) - 1)


class _Baseline(NamedTuple):
    cost: float
    threshold: float


def judge(
    metric: str,
    history: Sequence[float],
    samples: Sequence[float],
    *,
    tolerance: float | None = None,
    level_from: int | None = None,
) -> Finding:
    """Compare this run's `samples` with the values of earlier runs, oldest first.

    `level_from` is the index in `history` of the first run of the baseline level; earlier runs
    only contribute to the noise estimate. If it is None, every step in `history` is accepted.
    """
    scale = CostScale.from_metric(metric, tolerance)
    history_costs, sample_costs = scale.to_costs(history), scale.to_sample_costs(samples)
    baseline_costs = history_costs[len(scale.to_costs(history[: level_from or 0])) :]
    if not baseline_costs or not sample_costs or len(history_costs) < MIN_HISTORY_RUNS:
        return judge_coarsely(scale, baseline_costs, sample_costs, COARSE_THRESHOLD)

    # Trim heavily: outliers are handled by the rule that all samples must agree.
    noise = estimate_noise(history_costs[-NOISE_WINDOW_RUNS:], retained_fraction=0.4)
    sample_margin = _BASELINE_ERROR_FACTOR * noise.compute_margin(_PER_SAMPLE_ALPHA)
    is_precise = sample_margin <= _MAX_MARGIN_RATIO * scale.tolerance
    if is_precise and len(sample_costs) > 1 and len(history_costs) >= _BASELINE_WINDOW_RUNS:
        margin = sample_margin
    else:
        margin = _BASELINE_ERROR_FACTOR * noise.compute_margin(STRICT_ALPHA)
    if len(sample_costs) > 1:
        margin = min(margin, COARSE_THRESHOLD)
    recent = _Baseline(_estimate_baseline(baseline_costs, noise), max(scale.tolerance, margin))
    drift_noise = estimate_noise(history_costs[-NOISE_WINDOW_RUNS:])
    if level_from is None:
        baseline_costs = _slice_from_last_step(baseline_costs, max(scale.tolerance, sample_margin))
    drift = _detect_drift(baseline_costs, drift_noise, scale.tolerance)
    if level_from == 0:
        drift = drift or _detect_early_step(baseline_costs, drift_noise, scale.tolerance)
    baseline, threshold = drift or recent

    verdict: Verdict = "inconclusive"
    if min(sample_costs) - baseline > threshold:
        verdict = "regressed"
    elif baseline - max(sample_costs) > threshold:
        verdict = "improved"
    elif is_precise and -threshold <= median(sample_costs) - baseline <= scale.tolerance:
        verdict = "unchanged"
    finding = build_finding(scale, verdict, sample_costs, baseline, threshold)
    return finding.replace(noise=noise.stdev, drift=drift is not None)


def judge_coarsely(
    scale: CostScale,
    baseline_costs: Sequence[float],
    sample_costs: Sequence[float],
    threshold: float,
) -> Finding:
    """Compare without a noise estimate: every sample must exceed `threshold` to regress."""
    if not baseline_costs or not sample_costs:
        value = scale.to_value(median(sample_costs)) if sample_costs else None
        return Finding(metric=scale.metric, verdict="not_compared", value=value)
    # The low median, so that one slow run of two does not raise the baseline.
    baseline = median_low(baseline_costs[-MIN_HISTORY_RUNS:])
    threshold = max(scale.tolerance, threshold)
    verdict: Verdict = "regressed" if min(sample_costs) - baseline > threshold else "inconclusive"
    return build_finding(scale, verdict, sample_costs, baseline, threshold)


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    present = set(verdicts)
    return next((verdict for verdict in _VERDICT_PRECEDENCE if verdict in present), "not_compared")


def list_gated_metrics(gate: GateConfig, sample: MetricValues) -> tuple[str, ...]:
    return *gate.metrics, *gate.select_tail_metrics(sample.get("requests_ok", 0))


def select_decisive_findings(findings: Iterable[Finding], gate: GateConfig) -> list[Finding]:
    """A default tail metric can fail a case, but is too noisy to decide its other verdicts."""
    return [item for item in findings if item.metric in gate.metrics or item.verdict == "regressed"]


def validate_gate(recipe: Recipe) -> None:
    """Raise InputError if `recipe.gate` names an unknown, descriptive or ungated metric."""
    gate = recipe.gate
    gated_metrics = gate.list_possible_metrics()
    for field_path, names in (("gate.metrics", gate.metrics), ("gate.tolerances", gate.tolerances)):
        for name in names:
            try:
                CostScale.from_metric(name)
            except InputError as error:
                raise InputError(f"{field_path}: {error}", field_path) from None
            if name not in gated_metrics:
                message = f"{field_path}: {name!r} is not gated. Add it to gate.metrics."
                raise InputError(message, field_path)


def build_finding(
    scale: CostScale,
    verdict: Verdict,
    sample_costs: Sequence[float],
    baseline_cost: float,
    threshold: float,
) -> Finding:
    return Finding(
        metric=scale.metric,
        verdict=verdict,
        value=scale.to_value(median(sample_costs)),
        baseline=scale.to_value(baseline_cost),
        change=scale.to_value(median(sample_costs) - baseline_cost) - 1,
        threshold=scale.to_fraction(threshold),
    )


def _estimate_baseline(costs: list[float], noise: NoiseEstimate) -> float:
    """Return the median of the last ten runs (precise), clamped near that of three (current)."""
    short_median, long_median = median(costs[-3:]), median(costs[-_BASELINE_WINDOW_RUNS:])
    max_offset = 1.5 * noise.stdev
    return min(max(long_median, short_median - max_offset), short_median + max_offset)


def _slice_from_last_step(costs: list[float], min_step: float) -> list[float]:
    for start in range(len(costs) - 2, 0, -1):
        before, after = costs[max(0, start - 3) : start], costs[start : start + 3]
        if median(after) - median(before) > min_step:
            return costs[start:]
    return costs


def _detect_drift(costs: list[float], noise: NoiseEstimate, tolerance: float) -> _Baseline | None:
    """Return the best earlier level, if the last runs exceed it by `tolerance` plus a margin.

    A level is the median of ten runs, or the worst of the first three, which were too few to gate
    the runs after them.
    """
    latest, earlier, window = costs[-3:], costs[:-3], _BASELINE_WINDOW_RUNS
    if len(earlier) < 3:
        return None
    # The median of n runs has about 1.5 / n times the variance of one run.
    margin = noise.compute_margin(STRICT_ALPHA) * math.sqrt(1.5 / window + 1.5 / len(latest))
    window_ends = range(window, len(earlier) + 1, window)
    best = min([max(earlier[:3]), *(median(earlier[end - window : end]) for end in window_ends)])
    threshold = tolerance + margin
    return _Baseline(best, threshold) if median(latest) - best > threshold else None


def _detect_early_step(
    costs: list[float], noise: NoiseEstimate, tolerance: float
) -> _Baseline | None:
    """Return the first run if the last are far worse. No other test finds a step at run 2 or 3.

    One run may be an outlier, so the threshold is twice `tolerance` plus the noise margin.
    """
    threshold = 2 * tolerance + noise.compute_margin(STRICT_ALPHA) * math.sqrt(1 + 1.5 / 3)
    return _Baseline(costs[0], threshold) if median(costs[-3:]) - costs[0] > threshold else None
