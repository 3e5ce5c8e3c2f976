"""`recipebench reference`"""

import sys
from collections import defaultdict
from typing import Annotated

from typer import Option

from harness.cli.recipe_flags import inject_cases
from harness.errors import InputError
from harness.spec.case import Case
from harness.spec.settings import Settings


@inject_cases
def run_command(
    cases: list[Case],
    settings: Settings,
    device: Annotated[str, Option(metavar="NAME", help="Where transformers runs.")] = "cpu",
    url: Annotated[
        str | None, Option(metavar="URL", help="For this server instead of a started one.")
    ] = None,
) -> None:
    """Generate the reference of the output check with transformers, so that a first run is judged.

    It writes one file per model and engine under accepted/outputs/. Commit those files.

    Example: recipebench reference --recipe smollm2-cpu --engine llamacpp
    """
    from harness.correctness.references import ReferenceStore, write_accepted_outputs
    from harness.engines.server_url import set_server_url
    from harness.measurement.output_check import compute_model_key
    from harness.orchestration.reference_generation import find_skip_reason, generate_reference
    from harness.preparation import prepare_case_offline, prepare_external_case, select_accelerator
    from harness.reporting.formatting import to_single_line

    store, cases_by_key = ReferenceStore(settings.root), defaultdict(list)
    for case in cases:
        prepared_case = (
            prepare_external_case(case := set_server_url(case, url), url)
            if url
            else prepare_case_offline(case, settings, select_accelerator(case.recipe, settings))
        )
        if reason := find_skip_reason(prepared_case):
            print(to_single_line(f"Skipped {case.id}: {reason}."), file=sys.stderr)
        else:
            cases_by_key[compute_model_key(prepared_case)].append(prepared_case)
    if not cases_by_key:
        raise InputError("No reference was written: every case was skipped.")
    for prepared_cases in cases_by_key.values():
        accepted = store.add_earlier_outputs(generate_reference(prepared_cases, device))
        path = write_accepted_outputs(settings.root, accepted, "reference")
        print(to_single_line(f"Wrote {len(accepted.outputs)} outputs. Commit {path}"))
