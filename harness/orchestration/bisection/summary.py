"""The result of a bisection: the comparison of its ends, and what the search found."""

import shlex
from collections.abc import Iterator, Sequence

from harness.engines.registry import get_adapter
from harness.errors import CaseSkippedError
from harness.orchestration.bisection.revisions import Revision
from harness.orchestration.bisection.search import RevisionSearch
from harness.redaction.commands import redact_command
from harness.redaction.values import AllowList
from harness.result_builder import CaseState, build_result
from harness.results.attribution import describe_causes
from harness.results.gate import CostScale
from harness.results.paired import SamplePair, compute_differences, judge_pairs
from harness.results.paired_messages import format_paired_finding
from harness.results.posterior import BisectionDecision, RevisionRange
from harness.results.progress import NOT_RUN_PREFIX
from harness.results.result import Bisection, Finding, Result, RevisionSummary

_RESUME_HINT = "Run the same command again to continue."
_MIN_EXPLAINED_FRACTION = 0.75


def build_search_result(search: RevisionSearch) -> Result:
    context, ends = search.context, search.state.ends
    if ends is None:
        error = CaseSkippedError(f"{NOT_RUN_PREFIX}no pair was complete. {_RESUME_HINT}")
        ends = build_result(CaseState(search.case, context.machine, error=error))
    result = ends.replace(reproduce=context.options.command)
    if result.status != "ok":
        return result
    if not search.has_slow_end:
        return result.replace(failed=True, reason=_describe_ends(search, result))
    scale, decision = search.evaluate_state()
    bisection = _build_bisection(search, scale, decision)
    reason = "\n".join(_describe_answer(search, scale, decision, bisection.parent_finding))
    return result.replace(bisection=bisection, reason=reason)


def list_profiled_revisions(search: RevisionSearch) -> list[Revision]:
    """Return the two revisions whose checkouts the printed `profile` command needs, if any."""
    has_profiler = get_adapter(search.case.recipe.engine, search.context.settings).has_profiler
    if not (has_profiler and search.has_slow_end) or search.builder.config.has_shared_install:
        return []
    _, decision = search.evaluate_state()
    return [] if decision.next_pair else [search.revisions[index] for index in decision.answer]


def _build_bisection(
    search: RevisionSearch, scale: CostScale, decision: BisectionDecision
) -> Bisection:
    state, revisions, (low, high) = search.state, search.revisions, decision.answer
    is_confirmed, remaining = decision.next_pair is None, range(low + 1, high + 1)
    measured = {index for probe in state.probes for index in probe.revisions}

    def summarize_revision(index: int) -> RevisionSummary:
        differences = compute_differences(scale, _select_pairs(search, RevisionRange(0, index)))
        return RevisionSummary(
            revision=revisions[index].id,
            subject=revisions[index].subject,
            position=index,
            probability=decision.posterior[index],
            changes=tuple(scale.to_value(difference) - 1 for difference in differences),
            skip_reason=state.skip_reasons.get(index, ""),
        )

    parent_finding = judge_pairs(scale, _select_pairs(search, decision.answer))
    return Bisection(
        metric=scale.metric,
        revision_count=len(revisions),
        start_count=state.start_count,
        first_bad=revisions[high].id if is_confirmed and len(remaining) == 1 else None,
        probability=decision.probability,
        remaining_range=tuple(revisions[index].id for index in remaining),
        parent_finding=parent_finding.replace(verdict="regressed") if is_confirmed else None,
        revisions=tuple(
            map(summarize_revision, sorted({*measured, *state.skip_reasons, *remaining}))
        ),
    )


def _select_pairs(search: RevisionSearch, revisions: RevisionRange) -> list[SamplePair]:
    return [probe.pair for probe in search.state.probes if probe.revisions == revisions]


def _describe_ends(search: RevisionSearch, ends: Result) -> str:
    if search.select_next_pair():
        return f"Stopped before the two ends were compared. {_RESUME_HINT}"
    good, bad = search.revisions[0].short_id, search.revisions[-1].short_id
    if ends.verdict == "inconclusive":
        return f"The noise is too high to tell {bad} from {good}. Send more requests."
    return (
        f"Nothing to bisect: {bad} is not slower than {good} by more than the tolerance. Check "
        "--good, --bad and the recipe, and that the command runs each revision's own build."
    )


def _describe_answer(
    search: RevisionSearch, scale: CostScale, decision: BisectionDecision, finding: Finding | None
) -> Iterator[str]:
    parent, *remaining = search.revisions[decision.answer.low : decision.answer.high + 1]
    span = " to ".join(dict.fromkeys(item.short_id for item in (remaining[0], remaining[-1])))
    probability = f"probability {min(decision.probability, 0.999):.1%}"
    if finding is None:
        yield f"Not confirmed. The first slow revision is in {span} ({probability}). {_RESUME_HINT}"
        return
    if len(remaining) == 1:
        yield f"First slow revision: {span} {remaining[0].subject}".rstrip() + f" ({probability})."
    else:
        yield f"Skipped revisions hide the first slow one. It is in {span} ({probability})."
    pairs = _select_pairs(search, decision.answer)
    yield f"Against {parent.short_id}: {format_paired_finding(finding, len(pairs))}."
    yield from describe_causes(*zip(*pairs, strict=True), is_paired=True)
    yield from _describe_further_searches(search, scale, finding, remaining)
    if revisions := list_profiled_revisions(search):
        commands = (shlex.join(search.builder.get_build(item).command_prefix) for item in revisions)
        allow_list = AllowList(search.case.recipe.public_names)
        baseline, candidate = (shlex.quote(redact_command(text, allow_list)) for text in commands)
        options = f"--baseline {baseline} --candidate {candidate}"
        yield f"Profile: recipebench profile {search.case.recipe_arguments} {options}"


def _describe_further_searches(
    search: RevisionSearch, scale: CostScale, finding: Finding, remaining: Sequence[Revision]
) -> Iterator[str]:
    last, total = remaining[-1], judge_pairs(scale, search.state.end_pairs).change or 0
    largest_step = max(abs(bound) for bound in finding.interval or (0,))
    if largest_step < _MIN_EXPLAINED_FRACTION * abs(total):
        yield f"The ends differ by {total:+.1%}. For the rest, bisect with --good {last.short_id}."
    if len(remaining) == 1 and len(last.parents) == 2:
        first, second = (parent[:12] for parent in last.parents)
        yield (
            "It is a merge. For the merged commits, bisect with "
            f"--good $(git merge-base {first} {second}) --bad {second}"
        )
