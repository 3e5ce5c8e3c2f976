"""`recipebench ab`: whether a candidate is slower than a baseline."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from harness.cli.recipe_flags import inject_cases
from harness.cli.run_commands import (
    BudgetOption,
    OutputDirectoryOption,
    build_run_options,
    compute_deadline,
    execute_cases,
)
from harness.cli.variant_flags import (
    BaselineOption,
    BaselineSetOption,
    CandidateOption,
    CandidateSetOption,
)
from harness.errors import InputError
from harness.spec.benchmark import DEFAULT_MAX_PAIRS, MAX_PAIRS, MIN_PAIRS
from harness.spec.case import Case
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

_MAX_PAIRS_HELP = f"The most pairs of a case: {DEFAULT_MAX_PAIRS}, or {MAX_PAIRS} with --budget."


@inject_cases
def run_command(
    cases: list[Case],
    settings: Settings,
    baseline: BaselineOption = None,
    candidate: CandidateOption = None,
    baseline_set: BaselineSetOption = None,
    candidate_set: CandidateSetOption = None,
    budget: BudgetOption = None,
    max_pairs: Annotated[
        int | None, Option(metavar="N", min=MIN_PAIRS, max=MAX_PAIRS, help=_MAX_PAIRS_HELP)
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail an undecided case.")] = False,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Compare two builds or settings on alternating server starts, until the verdict is clear.

    Example: recipebench ab --recipe chat --baseline old/bin/vllm --candidate new/bin/vllm
    """
    deadline = compute_deadline(budget)

    from harness.devices.inventory import detect_machine
    from harness.orchestration.variants import Variant, VariantPair
    from harness.run_context import RunContext

    variants = VariantPair(
        Variant.from_options("--baseline", baseline, baseline_set or ()),
        Variant.from_options("--candidate", candidate, candidate_set or ()),
    )
    if not variants.is_defined:
        raise InputError("Give --baseline and --candidate, or --candidate-set KEY=VALUE.")
    # One undecided case must not use up the budget of the others.
    max_pairs = max_pairs or (MAX_PAIRS if budget and len(cases) == 1 else DEFAULT_MAX_PAIRS)
    variants.check_engines(cases := [variants.pair_case(c, settings, max_pairs) for c in cases])
    options = build_run_options(output_directory, is_strict=strict)
    options = replace(options, is_gated=False, deadline=deadline)
    execute_cases(RunContext(options, settings, detect_machine(settings.devices)), cases)
