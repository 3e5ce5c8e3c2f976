"""`recipebench dataset`"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli.recipe_flags import inject_case
from harness.errors import InputError
from harness.spec.case import Case
from harness.spec.settings import Settings

_SUFFIX = ".jsonl"


@partial(inject_case, defaults={"concurrency": 1})
def run_command(
    case: Case,
    settings: Settings,
    out: Annotated[
        Path, Option(metavar="DIR", help=f"A directory, or a file that ends in {_SUFFIX}.")
    ] = Path("datasets"),
) -> None:
    """Write a recipe's requests as trtllm-bench's JSON Lines.

    Prints the file's path. A recipe can name the file as benchmark.dataset.

    Example: recipebench dataset --model openai-community/gpt2 --isl 512 --osl 64 --num-requests 200
    """
    from harness.workload.datasets import write_dataset
    from harness.workload.generator import WorkloadGenerator
    from harness.workload.lengths import check_case_lengths, read_context_limit

    recipe, benchmark = case.recipe, case.recipe.benchmark
    check_case_lengths(case, read_context_limit(recipe))
    generator = WorkloadGenerator(recipe, accepts_token_ids=True)
    request_round = generator.build_round(0)
    if request_round.request_count is None:
        message = "benchmark.duration_s does not determine a request count. Pass --num-requests."
        raise InputError(message, "benchmark.duration_s")
    # The seed gives different workloads with the same case name different file names.
    stem = case.id.partition("[")[0].replace("/", "-")
    path = out if out.suffix == _SUFFIX else out / f"{stem}-{generator.seed % 16**8:08x}{_SUFFIX}"
    source = benchmark.dataset or benchmark.trace
    if isinstance(source, Path) and path.exists() and path.samefile(source):
        raise InputError(f"--out {out}: this is the input file. Choose another path.")
    try:
        write_dataset(request_round.generate_requests(), path)
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}.") from None
    for note in generator.notes:
        print(f"Note: {note}", file=sys.stderr)
    if benchmark.is_open_loop:
        print("Note: The format has no arrival times, so they are omitted.", file=sys.stderr)
    print(path)
