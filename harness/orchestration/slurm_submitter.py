"""Run a list on a Slurm cluster: one job for each launch group, all writing into one run."""

import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from harness.devices.inventory import collect_facts
from harness.devices.machine import Device, Machine
from harness.errors import RecipeBenchError
from harness.files import write_text
from harness.orchestration import slurm
from harness.orchestration.launch_groups import LaunchGroup, get_gpu_count
from harness.orchestration.slurm_job import JOB_SPEC_SERIALIZER, JobSpec
from harness.results.progress import NOT_RUN_PREFIX
from harness.run_context import RunContext
from harness.runner import run_entry
from harness.spec.benchmark import MAX_RESTARTS
from harness.spec.case import Case
from harness.workload.lengths import compute_length_distributions
from harness.workload.workload import compute_synthetic_count

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_MIN_POLL_INTERVAL_S, _MAX_POLL_INTERVAL_S = 0.5, 15.0
_MAX_FAILED_POLLS = 60
_CANCEL_TIMEOUT_S = 120  # Above Slurm's default KillWait plus UnkillableStepTimeout, 90 s.
_INITIAL_JOB_STATUS = slurm.JobStatus("PENDING", priority=1, reason="None")
_UNREPORTED_FACTS = ("gpu_memory", "compute_capability", "supports_", "host")
# The speed of a slow engine, so that the requested time limit is sufficient.
_DECODE_STEP_S, _PREFILL_TOKENS_PER_S = 0.1, 2000


def build_cluster_facts(partition: slurm.Partition, local_machine: Machine) -> dict[str, Any]:
    """Omit the facts that Slurm does not report, so that a condition on one is an error."""
    kind = partition.accelerator
    devices = (Device(kind, "", partition.gpu_type or ""),) * partition.gpu_count if kind else ()
    facts = collect_facts(replace(local_machine, devices=devices))
    if not devices:
        return facts
    names = (name for name in facts if not name.startswith(_UNREPORTED_FACTS))
    return {name: facts[name] for name in names if name != "gpu" or facts[name]}


def estimate_job_minutes(group: LaunchGroup) -> int:
    cases = [entry for entry in group if isinstance(entry, Case)]
    startup_s = max(case.recipe.benchmark.timeouts.startup_s for case in cases)
    launch_s = startup_s + sum(map(_estimate_case_seconds, cases))
    return math.ceil((1 + MAX_RESTARTS) * launch_s / 60)


def _estimate_case_seconds(case: Case) -> float:
    recipe, benchmark = case.recipe, case.recipe.benchmark
    if benchmark.dataset or benchmark.trace:
        return benchmark.timeouts.case_s
    lengths = compute_length_distributions(recipe)
    request_count = compute_synthetic_count(recipe) or recipe.concurrency or 1
    batch_count = math.ceil(request_count / (recipe.concurrency or request_count))
    round_s = benchmark.duration_s or request_count / (benchmark.rate or math.inf)
    round_s += batch_count * lengths.osl.max_length * _DECODE_STEP_S
    round_s += request_count * lengths.isl.mean / _PREFILL_TOKENS_PER_S
    return min((benchmark.repeats + 1) * round_s, benchmark.timeouts.case_s)


@dataclass
class _SlurmJob:
    group: LaunchGroup
    directory: Path
    id: str = ""
    attempt_count: int = 0
    status: slurm.JobStatus | None = None
    """From the latest poll; None if squeue did not list the job."""
    waiting_since: float = 0.0
    """Monotonic time of the submission, or of the latest poll at which the job was running."""


class SlurmSubmitter:
    def __init__(
        self,
        context: RunContext,
        job_spec: JobSpec,
        partition: slurm.Partition,
        sbatch_options: Sequence[str],
        queue_timeout_minutes: float | None = None,
    ) -> None:
        self._context, self._job_spec = context, job_spec
        self._partition, self._sbatch_options = partition, list(sbatch_options)
        self._queue_timeout_minutes = queue_timeout_minutes
        self._job_name = f"recipebench-{context.run.info.id}"
        self._last_progress_line = ""

    def run_jobs(self, groups: Sequence[LaunchGroup]) -> None:
        """Return when every job has ended. Any exception cancels the jobs."""
        jobs = []
        try:
            for number, group in enumerate(groups, start=1):
                if not isinstance(group[0], Case):
                    run_entry(self._context, group[0])
                elif entries := self._find_unmeasured_entries(group):
                    job = _SlurmJob(entries, self._context.run.directory / "jobs" / str(number))
                    jobs += [job] if self._submit_job(job) else []
            self._wait_for_jobs(jobs, total=sum(map(len, groups)))
        except BaseException:
            self._cancel_all_jobs()
            raise

    def _cancel_all_jobs(self) -> None:
        """Only log a failure, which would otherwise replace the exception being handled."""
        name, deadline = self._job_name, time.monotonic() + _CANCEL_TIMEOUT_S
        try:
            slurm.cancel_jobs(name)
            while not all(map(slurm.has_ended, slurm.list_jobs(name).values())):
                if time.monotonic() > deadline:
                    raise slurm.SlurmError(f"Timed out after {_CANCEL_TIMEOUT_S:g} s")
                time.sleep(_MIN_POLL_INTERVAL_S)
        except slurm.SlurmError as error:
            logger.warning("Jobs may still be running (%s). Run: scancel --name=%s", error, name)

    def _submit_job(self, job: _SlurmJob) -> bool:
        case_ids, path = tuple(entry.id for entry in job.group), job.directory / "order.json"
        spec = replace(self._job_spec, run_directory=self._context.run.directory, case_ids=case_ids)
        write_text(path, JOB_SPEC_SERIALIZER.dump_json(spec, indent=1).decode())
        try:
            gpu_count, minutes = get_gpu_count(job.group), estimate_job_minutes(job.group)
            options = slurm.build_resource_options(self._partition, gpu_count, minutes)
            command = [sys.executable, "-P", "-m", "harness.orchestration.slurm_job", str(path)]
            job.id = slurm.submit_job(
                self._job_name, command, job.directory / "log", options + self._sbatch_options
            )
        except RecipeBenchError as error:
            self._record_unmeasured(job, str(error))
            return False
        job.attempt_count += 1
        job.status, job.waiting_since = _INITIAL_JOB_STATUS, time.monotonic()
        return True

    def _wait_for_jobs(self, jobs: list[_SlurmJob], total: int) -> None:
        interval_s = _MIN_POLL_INTERVAL_S
        while jobs:
            time.sleep(interval_s)
            interval_s, statuses = min(interval_s * 1.1, _MAX_POLL_INTERVAL_S), self._list_jobs()
            is_partition_down = cache(self._is_partition_down)  # At most one query per poll.
            jobs = [j for j in jobs if self._update_job(j, statuses.get(j.id), is_partition_down)]
            self._log_progress([job.status for job in jobs if job.status], total)

    def _update_job(
        self, job: _SlurmJob, status: slurm.JobStatus | None, is_partition_down: Callable[[], bool]
    ) -> bool:
        """Apply one poll's `status` to `job`, and return whether to poll the job again."""
        # A state must last for two polls: a shared file system can delay an ended job's results,
        # and a pending reason can be stale.
        previous_status, job.status = job.status, status
        if status is None or slurm.has_ended(status):
            if not slurm.has_ended(previous_status):
                return True
            final_status = status or previous_status
            return self._retry_job(job, final_status.state if final_status else None)
        if status.state == "RUNNING":
            job.waiting_since = time.monotonic()
            return True
        if all(slurm.is_blocked(polled, is_partition_down) for polled in (previous_status, status)):
            return not self._cancel_job(
                job,
                f"cannot start in partition {self._partition.name} ({status.reason}). Check sinfo "
                "and the limits, adjust --partition or --sbatch, and rerun with --resume latest.",
            )
        timeout_minutes = self._queue_timeout_minutes
        if timeout_minutes and time.monotonic() - job.waiting_since > timeout_minutes * 60:
            return not self._cancel_job(
                job,
                f"waited longer than --queue-timeout={timeout_minutes:g} minutes "
                f"({_get_wait_reason(status)}). Raise the timeout and rerun with --resume latest.",
            )
        return True

    def _cancel_job(self, job: _SlurmJob, problem: str) -> bool:
        """Cancel `job` and record its unmeasured cases as errors. Return False if scancel fails."""
        try:
            slurm.cancel_jobs(self._job_name, job.id)
        except slurm.SlurmError as error:
            logger.warning("Slurm job %s was not cancelled; retrying. %s", job.id, error)
            return False
        self._record_unmeasured(job, f"Slurm job {job.id} {problem}")
        return True

    def _is_partition_down(self) -> bool:
        with suppress(slurm.SlurmError):  # The next poll repeats the query.
            return slurm.are_all_nodes_down(self._partition.name)
        return False

    def _retry_job(self, job: _SlurmJob, state: str | None) -> bool:
        """Resubmit an interrupted job, or record its unmeasured cases as errors."""
        job.group = self._find_unmeasured_entries(job.group)
        if job.group and state in slurm.RETRYABLE_STATES and job.attempt_count < _MAX_ATTEMPTS:
            return self._submit_job(job)
        message = f"Slurm job {job.id} ended ({state or 'unknown'}) before this case did."
        self._record_unmeasured(job, f"{message} See {job.directory / 'log'}.")
        return False

    def _record_unmeasured(self, job: _SlurmJob, reason: str) -> None:
        self._context.record_missing_results(job.group, slurm.SlurmError(NOT_RUN_PREFIX + reason))

    def _find_unmeasured_entries(self, group: LaunchGroup) -> LaunchGroup:
        return [entry for entry in group if not self._context.find_completed_result(entry)]

    def _list_jobs(self) -> dict[str, slurm.JobStatus]:
        for _ in range(_MAX_FAILED_POLLS):  # Jobs outlive a restart of the controller.
            with suppress(slurm.SlurmError):
                return slurm.list_jobs(self._job_name)
            time.sleep(_MAX_POLL_INTERVAL_S)
        return slurm.list_jobs(self._job_name)

    def _log_progress(self, statuses: list[slurm.JobStatus], total: int) -> None:
        running_count = sum(status.state == "RUNNING" for status in statuses)
        reasons = Counter(
            _get_wait_reason(status)
            for status in statuses
            if status.state not in ("RUNNING", "COMPLETING") and not slurm.has_ended(status)
        )
        done_count = len(self._context.run.read_results())
        line = f"{done_count} of {total} cases done; jobs: {running_count} running, "
        line += f"{reasons.total()} waiting"
        if reasons:
            line += f" ({'; '.join(f'{n} {reason}' for reason, n in sorted(reasons.items()))})"
        if line != self._last_progress_line:
            logger.info("%s", line)
        self._last_progress_line = line


def _get_wait_reason(status: slurm.JobStatus) -> str:
    return status.state if status.reason == "None" else status.reason
