"""Capture profiles of one case, or of its baseline and candidate on alternating server starts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.devices.machine import Machine
from harness.engines.adapter import ProfilerConfig
from harness.engines.registry import BUILTIN_ADAPTERS, get_adapter
from harness.engines.server import ManagedServer
from harness.errors import EngineError, InputError, RecipeBenchError, RequestFailureError
from harness.files import write_text
from harness.measurement.measurement import Measurement
from harness.measurement.profiler import PROFILER_TIMEOUT_S, TRACE_PATTERN, ProfilerObserver
from harness.paired_sampling import order_sides
from harness.preparation import ManagedCase, prepare_managed_case
from harness.profiling.report import (
    JSON_FILE,
    MARKDOWN_FILE,
    ProfileReport,
    SideProfile,
    build_profile_report,
)
from harness.profiling.trace import merge_summaries, read_trace_events, summarize_trace
from harness.profiling.window import plan_profiled_rounds
from harness.result_builder import CaseState, build_result
from harness.run_context import RunContext
from harness.spec.case import COMMAND_LINE, Case
from harness.spec.document import Node
from harness.spec.layers import apply_overrides
from harness.spec.settings import Settings
from harness.workload.workload import RequestRound

logger = logging.getLogger(__name__)

_RESULT_NOTE = f"A profiled round is not a measurement, so it has no metrics. See {MARKDOWN_FILE}."


@dataclass
class _Side:
    prepared_case: ManagedCase
    """With the profiler's launch arguments."""
    requests: RequestRound
    config: ProfilerConfig
    profile: SideProfile
    measurements: list[Measurement] = field(default_factory=list)


def require_profiler(case: Case, settings: Settings, machine: Machine) -> None:
    if case.url:
        raise InputError(
            "A server at a URL cannot be profiled: it writes its traces on its own host. Give the "
            "engine's command prefix instead, on the machine that runs it."
        )
    if machine.accelerator == "hpu":
        raise InputError("Gaudi traces are not supported. Profile on a CUDA device or the CPU.")
    if not get_adapter(case.recipe.engine, settings).has_profiler:
        names = [name for name, adapter in BUILTIN_ADAPTERS.items() if adapter.has_profiler]
        raise InputError(
            f"engine: {case.recipe.engine} has no torch profiler. Pass --engine with one of "
            f"{', '.join(names)}, or compare its metrics with `recipebench ab`."
        )


def profile_cases(
    context: RunContext,
    cases: Mapping[str, Case],
    labels: Mapping[str, str],
    start_count: int,
    decode_step_count: int,
) -> ProfileReport:
    """Profile `start_count` new servers of each side, and store the report and the case's result.

    `cases` and `labels` are by side: baseline and candidate, or a single side of any name.
    """
    state = CaseState([*cases.values()][-1], context.machine)
    try:
        sides = _prepare_sides(context, cases, labels, decode_step_count)
        state.prepared_case, state.measurements = sides[-1].prepared_case, sides[-1].measurements
        with context.hold_devices(max(side.prepared_case.launch_config.num_gpus for side in sides)):
            for index in range(start_count):
                for side in order_sides(sides, index):
                    logger.info("%s: start %d of %d", side.profile.name, index + 1, start_count)
                    _capture_profile(context, side, f"{side.profile.name}-{index + 1}")
    except RecipeBenchError as error:
        state.error = error
        _save_result(context, state)
        raise
    expects_kernels = context.machine.accelerator == "cuda"
    report = build_profile_report(state.entry.id, [s.profile for s in sides], expects_kernels)
    write_text(context.run.directory / JSON_FILE, report.render_json())
    write_text(context.run.directory / MARKDOWN_FILE, report.render_markdown())
    _save_result(context, state)
    return report


def _prepare_sides(
    context: RunContext, cases: Mapping[str, Case], labels: Mapping[str, str], step_count: int
) -> list[_Side]:
    settings, prepared_cases = context.settings, []
    for case in cases.values():
        stall_s = max(case.recipe.benchmark.timeouts.stall_s, PROFILER_TIMEOUT_S)
        overrides = {"benchmark.timeouts.stall_s": Node(stall_s, COMMAND_LINE)}
        case = apply_overrides(case, overrides, settings)
        prepared_cases.append(prepare_managed_case(case, settings, context.machine))
    rounds = plan_profiled_rounds([(p.workload, p.plan) for p in prepared_cases], step_count)
    sides = []
    for name, prepared_case, profiled_round in zip(cases, prepared_cases, rounds, strict=True):
        adapter = get_adapter(prepared_case.case.recipe.engine, settings)
        config = adapter.configure_profiler(profiled_round.window)
        assert config  # By `require_profiler`.
        launch_config = prepared_case.launch_config
        launch_config = replace(launch_config, command=(*launch_config.command, *config.arguments))
        requests = profiled_round.requests
        profile = SideProfile(name, labels[name], requests.concurrency or 1)
        sides.append(
            _Side(replace(prepared_case, launch_config=launch_config), requests, config, profile)
        )
    return sides


def _capture_profile(context: RunContext, side: _Side, directory_name: str) -> None:
    prepared_case = side.prepared_case
    directory = context.run.get_case_directory(prepared_case.case.id) / directory_name
    try:
        with context.acquire_server(prepared_case, directory) as server:
            assert isinstance(server, ManagedServer)
            side.measurements.append(measurement := Measurement(server, prepared_case, directory))
            measurement.run_warmup()
            measurement.run_unmeasured_round(side.requests, ProfilerObserver(server, side.config))
    except (EngineError, RequestFailureError) as error:
        raise EngineError(f"{directory_name}: {error}") from None
    context.stop_unneeded_servers()
    _add_traces(side, sorted(directory.glob(TRACE_PATTERN)))


def _add_traces(side: _Side, paths: list[Path]) -> None:
    pattern = side.config.step_pattern
    summaries = [s for path in paths if (s := summarize_trace(read_trace_events(path), pattern))]
    if not summaries:
        raise EngineError(
            f"{paths[0]}: no annotation matches the engine's step pattern {pattern}, so times per "
            "step are unknown. Open the trace in Perfetto, or use a build that annotates its steps."
        )
    side.profile.add_start(merge_summaries(summaries), paths)


def _save_result(context: RunContext, state: CaseState) -> None:
    result = build_result(state)
    notes = result.notes if state.error else (_RESULT_NOTE, *result.notes)
    command = context.options.command
    context.save_result(result.replace(notes=notes, experiment=True, reproduce=command))
