"""Collect pairs of samples from alternating server starts, until each case is decided."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from harness.engines.adapter import LaunchConfig
from harness.errors import ClientLagError, RecipeBenchError
from harness.paired_result import BASELINE, CANDIDATE, SIDE_NAMES, PairedState, build_paired_result
from harness.preparation import ExternalCase, ManagedCase, PreparedCase
from harness.results.paired_messages import describe_pair
from harness.results.result import Result
from harness.run_context import RunContext
from harness.sampling import measure_sample
from harness.spec.case import Case, ListEntry

logger = logging.getLogger(__name__)

_SideT = TypeVar("_SideT")
_MAX_SAMPLES_PER_PAIR = 6
"""Reserved on one external server, if it is both sides and both are retried."""


@dataclass
class _PreparedPair:
    state: PairedState
    directory: Path
    sides: list[PreparedCase] = field(default_factory=list)
    """The baseline and the candidate. Incomplete after an error."""

    @property
    def launch_configs(self) -> list[LaunchConfig | None]:
        return [s.launch_config if isinstance(s, ManagedCase) else None for s in self.sides]


def order_sides(sides: Sequence[_SideT], pair_index: int) -> Sequence[_SideT]:
    """Alternate (ABBA), so that a linear drift cancels over two pairs."""
    return sides[::-1] if pair_index % 2 else sides


def run_paired_comparison(
    context: RunContext, case: Case, pending: Sequence[ListEntry] = ()
) -> Iterator[tuple[Case, Result]]:
    """Yield the results of `case` and of the leading `pending` cases with the same launches."""
    group = [first := _prepare_pair(context, case)]
    group += _prepare_same_launches(context, first, pending)
    for item in group:
        shutil.rmtree(item.directory, ignore_errors=True)
    device_counts = [config.num_gpus for config in first.launch_configs if config]
    needs_devices = device_counts and first.state.needs_more_pairs
    remaining = {item.state.case.id: item for item in group}
    try:
        with context.hold_devices(max(device_counts)) if needs_devices else nullcontext():
            while remaining:
                _measure_pair(context, [i for i in remaining.values() if i.state.needs_more_pairs])
                for item in [i for i in remaining.values() if not i.state.needs_more_pairs]:
                    yield _finalize_pair(context, remaining.pop(item.state.case.id))
    except RecipeBenchError as error:  # No devices were leased.
        for item in remaining.values():
            item.state.record_error(CANDIDATE, error)
            yield _finalize_pair(context, item)


def _prepare_pair(context: RunContext, case: Case) -> _PreparedPair:
    state = PairedState.from_case(case, context.machine)
    pair = _PreparedPair(state, context.run.get_case_directory(case.id))
    for side, side_case in enumerate(state.cases):
        try:
            pair.sides.append(context.prepare_case(side_case))
        except RecipeBenchError as error:
            state.record_error(side, error)
            return pair
    # Both sides get the same prompts, in a form that both accept.
    accepts_token_ids = all(side.accepts_token_ids for side in pair.sides)
    pair.sides = [replace(side, accepts_token_ids=accepts_token_ids) for side in pair.sides]
    if external := next((side for side in pair.sides if isinstance(side, ExternalCase)), None):
        seed = external.default_prompt_seed
        sample_count = _MAX_SAMPLES_PER_PAIR * state.pairing.max_pair_count
        pair.sides = [
            replace(side, default_prompt_seed=seed, sample_count=sample_count)
            for side in pair.sides
        ]
    return pair


def _prepare_same_launches(
    context: RunContext, first: _PreparedPair, entries: Sequence[ListEntry]
) -> Iterator[_PreparedPair]:
    if not (first.state.needs_more_pairs and any(first.launch_configs)):
        return
    for entry in entries:
        if entry is first.state.case or context.find_completed_result(entry):
            continue
        if not isinstance(entry, Case) or not entry.pairing or entry.is_isolated:
            return
        if (pair := _prepare_pair(context, entry)).launch_configs != first.launch_configs:
            return
        yield pair


def _measure_pair(context: RunContext, group: Sequence[_PreparedPair]) -> None:
    """Start each side once. Both receive the same cases in the same order."""
    if not group:
        return
    pair_index = len(group[0].state.pairs)
    round_indices = [_reserve_rounds(context, item.sides) for item in group]
    for side in order_sides((BASELINE, CANDIDATE), pair_index):
        for item, indices in zip(group, round_indices, strict=True):
            if item.state.needs_more_pairs:
                _measure_side(context, item, side, indices[side], is_first=item is group[0])
        context.stop_unneeded_servers()
    for state in (item.state for item in group if not item.state.error):
        state.complete_pair()
    for state in (item.state for item in group if not item.state.error):
        summary = describe_pair(state.pairs[-1], state.case.recipe.gate)
        logger.info("%s: pair %d: %s", state.case.id, len(state.pairs), summary)


def _measure_side(
    context: RunContext, item: _PreparedPair, side: int, round_index: int | None, *, is_first: bool
) -> None:
    """Retry once if the client lagged: among dozens of starts, the host may stall in one."""
    directory = item.directory / f"pair-{len(item.state.pairs) + 1}" / SIDE_NAMES[side]
    start = measure_sample(context, item.sides[side], directory, round_index, checks_output=True)
    if isinstance(start.error, ClientLagError):
        logger.warning("%s: measuring again. %s", item.state.case.id, start.error)
        if is_first:  # The server was new, whereas that of a later case was warm.
            context.stop_unneeded_servers()
        round_index = _reserve_rounds(context, item.sides)[side]
        start = measure_sample(
            context, item.sides[side], directory, round_index, checks_output=True
        )
    item.state.record_start(side, start, directory)


def _reserve_rounds(context: RunContext, sides: Sequence[PreparedCase]) -> list[int | None]:
    """Return each side's first round index. An external server must not see a prompt twice."""
    externals = [side for side in sides if isinstance(side, ExternalCase)]
    indices: list[int | None] = [context.reserve_rounds(side.server, side) for side in externals]
    return indices if len(indices) == len(sides) else (indices or [None]) * len(sides)


def _finalize_pair(context: RunContext, item: _PreparedPair) -> tuple[Case, Result]:
    item.state.copy_reported_start(item.directory)
    return item.state.case, build_paired_result(item.state, is_strict=context.options.is_strict)
