"""Find the highest concurrency or rate at which a case meets its SLO, and export its recipe."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness.errors import InputError, RecipeBenchError
from harness.load.hangs import HANG_DESCRIPTION
from harness.orchestration.load_search import find_max_passing_load
from harness.preparation import ManagedCase
from harness.reporting.tuning import TuningTrial
from harness.results.result import Result
from harness.results.store import REQUESTS_FILE
from harness.run_context import RunContext
from harness.runner import run_entry
from harness.spec.benchmark import Slo
from harness.spec.case import COMMAND_LINE, Case
from harness.spec.document import Node
from harness.spec.exporting import ExportedRecipe, export_recipe
from harness.spec.layers import PATH_KEYS, apply_overrides
from harness.workload.workload import REQUESTS_PER_STREAM

logger = logging.getLogger(__name__)

DEFAULT_MAX_LOAD = 4096
_RATE_DURATION_S = 60
_EVIDENCE_METRICS = ("output_tok_s", "request_s", "slo_attainment", "ttft_ms_p99", "tpot_ms_p99")


class _UnmeasurableCaseError(RecipeBenchError):
    """The case fails for a reason that does not depend on the load."""


def require_slo(case: Case) -> Slo:
    benchmark = case.recipe.benchmark
    if benchmark.trace:
        raise InputError(f"{case.id}: benchmark.trace fixes the load, so it cannot be tuned.")
    if benchmark.slo is None:
        raise InputError(
            f"{case.id}: benchmark.slo is required. Set it in the recipe, or pass for instance "
            "--set benchmark.slo.tpot_ms=50."
        )
    return benchmark.slo


@dataclass
class LoadTuner:
    """The search is deterministic, so a resumed run repeats it and reuses the stored trials."""

    case: Case
    context: RunContext
    trials: list[TuningTrial] = field(default_factory=list)
    best_trial: TuningTrial | None = None

    @property
    def throughput_per_gpu(self) -> float:
        metrics = self.best_trial.result.metrics if self.best_trial else {}
        return metrics.get("output_tok_s", 0) / self.case.recipe.num_gpus

    @property
    def _load_field(self) -> str:
        return "rate" if self.case.recipe.benchmark.rate else "concurrency"

    def search_max_load(self, max_load: float | None) -> None:
        rate, concurrency = self.case.recipe.benchmark.rate, self.case.recipe.concurrency
        default_max_load = DEFAULT_MAX_LOAD
        with suppress(RecipeBenchError):  # The first trial reports the error.
            if isinstance(prepared_case := self.context.prepare_case(self.case), ManagedCase):
                # Fix the limits, or each load would have another launch config.
                plan = prepared_case.plan
                self.case = self._apply_overrides("", {"llm_api_options": plan.limit_options})
                uses_default = "max_batch_size" not in plan.explicit_limit_names
                if not rate and uses_default and plan.capabilities.get_default_limits:
                    default_max_load = plan.max_batch_size
        max_load = max_load or default_max_load
        bounds = rate or concurrency or 1, max_load if rate else int(max_load)
        with suppress(_UnmeasurableCaseError):
            if find_max_passing_load(self._probe_load, self._confirm_load, *bounds, not rate):
                self.best_trial = self.trials[-1]

    def export_best_recipe(self, best: TuningTrial) -> ExportedRecipe:
        result, recipe = best.result, self._build_trial_case(best.load).recipe
        higher_trials = [trial for trial in reversed(self.trials) if trial.load > best.load]
        limiting_trial = min(higher_trials, key=lambda trial: trial.load, default=None)
        metrics = {
            name: result.metrics[name] for name in _EVIDENCE_METRICS if name in result.metrics
        }
        data = recipe.model_dump(mode="json", exclude_unset=True)
        data["evidence"] = {
            "measured": result.started.date().isoformat(),
            "run": self.context.run.info.id,
            "device": result.device,
            "engine_version": result.engine_info.version,
            **{name: round(value, 3) for name, value in metrics.items()},
            "limited_by": limiting_trial.summary if limiting_trial else "the ceiling of the search",
            "tried": [{t.axis: t.load, "met_slo": t.is_within_slo} for t in self.trials],
        }
        if self._load_field == "concurrency" and recipe.benchmark.mode == "throughput":
            del data["benchmark"]["concurrency"]  # It would override an edited target_concurrency.
        root = self.context.settings.root.absolute()
        for section, name in PATH_KEYS:  # Relative paths work in another checkout.
            if (path := Path(data.get(section, {}).get(name) or "")).is_relative_to(root):
                data[section][name] = f"./{path.relative_to(root)}"
        return export_recipe(data)

    def _probe_load(self, load: float) -> bool:
        return self._record_trial(self._measure_trial(self._build_trial_case(load), load))

    def _confirm_load(self, load: float) -> bool:
        """Repeat with other prompts. The SLO's margin must exceed the two trials' difference."""
        first_trial = next(trial for trial in self.trials if trial.load == load)
        trial = self._measure_trial(self._build_trial_case(load, is_confirmation=True), load)
        ratios = first_trial.slo_ratio, trial.slo_ratio
        if trial.is_within_slo and 2 * max(ratios) - min(ratios) > 1:
            trial = trial._replace(
                failure_reason="It met the SLO by less than two measurements differ."
            )
        return self._record_trial(trial)

    def _build_trial_case(self, load: float, is_confirmation: bool = False) -> Case:
        benchmark = self.case.recipe.benchmark
        changes: dict[str, Any] = {self._load_field: load}
        if benchmark.rate:  # Every rate gets the same time to build up a queue.
            duration_s = benchmark.num_requests and benchmark.num_requests / benchmark.rate
            changes["duration_s"] = benchmark.duration_s or duration_s or _RATE_DURATION_S
        elif benchmark.num_requests:
            changes["num_requests"] = max(benchmark.num_requests, REQUESTS_PER_STREAM * int(load))
        if is_confirmation:
            changes["seed"] = benchmark.seed + 1
        id_suffix = f"[{self._load_field}:{load:g}{'-again' * is_confirmation}]"
        return self._apply_overrides(id_suffix, changes)

    def _apply_overrides(self, id_suffix: str, changes: dict[str, Any]) -> Case:
        nodes = {key: Node.from_data(value, COMMAND_LINE) for key, value in changes.items()}
        case = apply_overrides(self.case, nodes, self.context.settings)
        unredacted_id = (case.unredacted_id or case.id) + id_suffix
        return replace(case, id=case.id + id_suffix, unredacted_id=unredacted_id)

    def _measure_trial(self, case: Case, load: float) -> TuningTrial:
        result, slo = run_entry(self.context, case, [self.case]), require_slo(case)
        reason = result.reason if result.failed or result.status != "ok" else ""
        latencies = self._compute_latency_quantiles(result, slo) if result.status == "ok" else {}
        return TuningTrial(self._load_field, load, result, slo, latencies, reason)

    def _record_trial(self, new_trial: TuningTrial) -> bool:
        self.trials.append(new_trial)
        logger.info("%s: %s", self.case.id, new_trial.summary)
        has_measurement = any("duration_s" in trial.result.metrics for trial in self.trials)
        # A managed server is restarted after a hang, but an external one stays hung.
        is_hung = self.case.url and HANG_DESCRIPTION in new_trial.result.reason
        if new_trial.result.status == "skipped" or not has_measurement or is_hung:
            raise _UnmeasurableCaseError
        return new_trial.is_within_slo

    def _compute_latency_quantiles(self, result: Result, slo: Slo) -> dict[str, float]:
        """Return the `slo.attainment` quantile of each latency that `slo` limits."""
        requests = pd.read_parquet(self.context.run.get_case_directory(result.case) / REQUESTS_FILE)
        return {
            name: float(np.quantile(values, slo.attainment, method="inverted_cdf"))
            for name in slo.limits
            if len(values := requests[name].dropna())
        }
