"""The stored format of runs and results. A new field needs a default."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from harness.devices.machine import Machine

FORMAT_VERSION = 1

Status = Literal["ok", "invalid", "error", "skipped"]
Verdict = Literal["unchanged", "regressed", "improved", "inconclusive", "not_compared"]
OutputStatus = Literal["match", "mismatch", "not_checked"]
MetricValues = dict[str, float]
"""Values by metric name. A metric with no samples has no key."""


class StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True, ser_json_inf_nan="constants")

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`. Unlike `model_copy`, this rejects an unknown field."""
        if unknown_names := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown_names)!r}.")
        return self.model_copy(update=changes)


class RunInfo(StoredModel):
    format: int = FORMAT_VERSION
    id: str
    """The name of the run directory."""
    started: datetime
    command: str
    version: str
    """The version of recipebench."""
    commit: str | None = None
    branch: str | None = None
    """None outside git, or if neither git nor the CI's variables name one."""
    default_branch: str | None = None
    modified: bool = False
    """Whether tracked files differed from `commit`."""
    gated: bool = True
    """If False, the results are neither compared with the history nor part of any baseline."""


class EngineInfo(StoredModel):
    version: str | None = None
    commit: str | None = None
    command: str | None = None
    """None for an external server."""
    facts: dict[str, Any] = {}
    """The configuration that the server reported: KV cache size, graph sizes, buckets."""


class Finding(StoredModel):
    """The gate's verdict on one metric."""

    metric: str
    verdict: Verdict
    value: float | None = None
    baseline: float | None = None
    change: float | None = None
    """value / baseline - 1"""
    noise: float | None = None
    """The series' standard deviation from run to run, as a fraction of the baseline."""
    threshold: float | None = None
    """The smallest change that would have been significant, as a fraction."""
    drift: bool = False
    """Whether the baseline is an earlier level, left in steps that were each too small to fail."""
    interval: tuple[float, float] | None = None
    """In a paired comparison, the 95% confidence interval of `change`."""


class VariantSamples(StoredModel):
    """One side of a paired comparison."""

    label: str
    """Its redacted command prefix or URL and its overrides, or its revision."""
    engine: str = ""
    engine_info: EngineInfo = EngineInfo()
    samples: tuple[MetricValues, ...] = ()
    """One for each complete pair, in order. The baseline ran first in pairs 1, 3, 5 and so on."""


class PairedComparison(StoredModel):
    baseline: VariantSamples
    candidate: VariantSamples
    tolerances: dict[str, float] = {}
    """By metric, as fractions."""
    required_pair_count: int | None = None
    """If the verdict is inconclusive, the estimated total number of pairs that would decide it."""


class RevisionSummary(StoredModel):
    revision: str
    """A commit hash, or an item of `--versions`."""
    subject: str = ""
    position: int
    """0 is the good end."""
    probability: float = 0
    """Of being the first slow revision."""
    changes: tuple[float, ...] = ()
    """Of the bisected metric from the good end, as fractions: one for each pair."""
    skip_reason: str = ""


class Bisection(StoredModel):
    metric: str
    revision_count: int
    """Including both ends."""
    start_count: int
    first_bad: str | None = None
    """None unless one revision was confirmed against its parent."""
    probability: float
    """That `remaining_range` contains the first slow revision."""
    remaining_range: tuple[str, ...]
    """Oldest first. Only `first_bad`, unless skipped revisions hide it or the search stopped."""
    parent_finding: Finding | None = None
    """The change across `remaining_range`, from direct pairs. None unless it was confirmed."""
    revisions: tuple[RevisionSummary, ...] = ()
    """The measured and skipped revisions, and those of `remaining_range`, oldest first."""


class GeneratedToken(StoredModel):
    text: str
    top: dict[str, FiniteFloat] = Field(min_length=1)
    """The log-probabilities of the most probable tokens at this position, by text."""


class Output(StoredModel):
    text: str
    tokens: tuple[GeneratedToken, ...] = ()
    """The leading tokens. Empty if the server returned no log-probabilities."""
    source: str = ""
    """In a reference: the run, the side or the library that produced it."""


Outputs = dict[str, Output]
"""By prompt id."""


class OutputDifference(StoredModel):
    prompt: str
    """Abbreviated."""
    expected: Output | None
    actual: Output
    """Its text is the error if the request failed."""
    divergence: float | None = None


class OutputCheck(StoredModel):
    status: OutputStatus = "not_checked"
    reason: str = ""
    """Why it was not checked, what differs, or that only text was compared."""
    divergence: float | None = None
    """The largest of the responses, in nats."""
    duration_s: float | None = None
    differences: tuple[OutputDifference, ...] = ()
    """The worst first."""
    reference_key: str = ""
    reference: Outputs = {}
    """What later runs are compared with, for this case's prompts."""
    outputs: Outputs = {}
    """After a mismatch: what `history accept` makes the reference. Empty if it must not."""


class Result(StoredModel):
    format: int = FORMAT_VERSION
    case: str
    engine: str
    device: str
    status: Status
    reason: str = ""
    """Why the case failed or was skipped."""
    verdict: Verdict = "not_compared"
    failed: bool = False
    """Whether its test fails: invalid, in error, regressed or outside its SLO."""

    metrics: MetricValues = Field({}, alias="figures")
    rounds: tuple[MetricValues, ...] = ()
    """The metrics of each repeat, then of each sample that confirmed a suspected regression."""
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    """Warnings that fail nothing: options that were not applied, differences from the plan."""

    series: str = ""
    """Equal for the results that may be compared with each other."""
    workload: str = ""
    """Equal for the same requests on the same kind of hardware, whatever the id and the engine."""
    setup: str = ""
    """Equal for the same model, engine and options. Empty in older results: use `get_setup_key`."""
    acceptance: str | None = None
    """The id of the accepted run that set this result's baseline."""
    changes: tuple[str, ...] = ()
    """What differs from the last good run: versions, options and clocks."""
    experiment: bool = False
    """Flags changed the engine's options, or it was a step of tuning: it is never a baseline."""
    waived: bool = False
    coverage_key: str = ""
    """If it failed as a skip or a move to other hardware: the key that accepts that."""
    shared_node: bool = False

    started: datetime
    machine: Machine
    recipe: dict[str, Any] = {}
    plan: dict[str, Any] = {}
    engine_info: EngineInfo = EngineInfo()
    reproduce: str = ""
    server: str | None = None
    """The address or name that identifies an external server."""
    prompt_seed: int | None = None
    """The seed of this run's prompt content, if it differs between runs."""
    comparison: PairedComparison | None = None
    """Of `ab`, or of the two ends in `bisect`. `metrics` then averages the candidate's samples."""
    bisection: Bisection | None = None
    output_check: OutputCheck = OutputCheck()

    def mark_failed(self, reason: str) -> Self:
        return self.replace(failed=True, reason="\n".join(filter(None, (self.reason, reason))))
