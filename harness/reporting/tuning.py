"""tune.html: throughput against latency, for each tuning trial."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from harness.reporting.formatting import to_single_line
from harness.results.result import Result
from harness.spec.benchmark import Slo


class TuningTrial(NamedTuple):
    axis: str
    load: float
    result: Result
    slo: Slo
    latencies_ms: Mapping[str, float]
    """The latency for each limit of `slo`, at the SLO's percentile."""
    failure_reason: str
    """Why the trial missed the SLO; empty if it met the SLO."""

    @property
    def is_within_slo(self) -> bool:
        return not self.failure_reason

    @property
    def slo_ratio(self) -> float:
        ratios = (ms / self.slo.limits[name] for name, ms in self.latencies_ms.items())
        return max(ratios, default=0)

    @property
    def summary(self) -> str:
        outcome = to_single_line(self.failure_reason) or "meets the SLO."
        return f"{self.axis} {self.load:g}: {outcome}"


def render_tuning_html(variants: Mapping[str, Sequence[TuningTrial]]) -> str:
    """Render one subplot per SLO limit. Trials that missed the SLO are marked with a cross."""
    from plotly.colors import qualitative
    from plotly.subplots import make_subplots

    slos = [trials[0].slo for trials in variants.values() if trials]
    names = list(dict.fromkeys(name for slo in slos for name in slo.limits))
    plot = make_subplots(cols=len(names), shared_yaxes=True)
    for column, name in enumerate(names, start=1):
        for index, (variant, trials) in enumerate(variants.items()):
            points = sorted((t for t in trials if name in t.latencies_ms), key=lambda t: t.load)
            plot.add_scatter(
                x=[trial.latencies_ms[name] for trial in points],
                y=[trial.result.metrics.get("output_tok_s") for trial in points],
                text=[f"{trial.load:g}" for trial in points],
                marker_symbol=["circle" if trial.is_within_slo else "x" for trial in points],
                marker_size=10,
                line={"color": qualitative.D3[index % len(qualitative.D3)]},
                mode="lines+markers+text",
                textposition="top left",
                name=escape(variant, quote=False),
                legendgroup=str(index),
                showlegend=column == 1,
                row=1,
                col=column,
            )
        for limit in {slo.limits[name] for slo in slos if name in slo.limits}:
            plot.add_vline(limit, line_dash="dash", row=1, col=column)
        plot.update_xaxes(title=f"{name} at the SLO's percentile", rangemode="tozero", col=column)
    plot.update_yaxes(title="output tokens/s", rangemode="tozero", col=1)
    title = "Each point is a load; the dashed line is the SLO"
    plot.update_layout(title=title, template="plotly_white")
    return str(plot.to_html())
