"""The program of a Slurm job: measure some cases of a list, in a run that `submit` created."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from harness.console import log_to_stderr
from harness.devices.inventory import detect_machine
from harness.errors import RecipeBenchError
from harness.interrupts import handle_sigterm_as_sigint
from harness.printable import make_printable
from harness.results.progress import lock_run
from harness.results.store import Run
from harness.run_context import RunContext, RunOptions
from harness.runner import run_entry
from harness.spec.case import COMMAND_LINE, ListEntry
from harness.spec.document import Node
from harness.spec.lists import ListOptions, read_list
from harness.spec.settings import Settings


@dataclass(frozen=True)
class JobSpec:
    """It is written to disk, so it contains no recipes, which may hold secrets."""

    list_path: Path
    facts: dict[str, Any]
    engine: str | None
    waives_path: Path | None
    options: RunOptions
    run_directory: Path = Path()
    case_ids: tuple[str, ...] = ()

    def read_entries(self, settings: Settings) -> list[ListEntry]:
        flags = {"engine": Node(self.engine, COMMAND_LINE)} if self.engine else {}
        return read_list(self.list_path, settings, ListOptions(self.facts, flags, self.waives_path))


JOB_SPEC_SERIALIZER = TypeAdapter(JobSpec)


def run_job(spec: JobSpec) -> None:
    settings = Settings.from_cwd()
    entries = [entry for entry in spec.read_entries(settings) if entry.id in spec.case_ids]
    machine = detect_machine(settings.devices)
    run = Run(spec.run_directory)
    with lock_run(run), RunContext(spec.options, settings, machine, run) as context:
        for index, entry in enumerate(entries):
            run_entry(context, entry, entries[index + 1 :])


if __name__ == "__main__":
    try:
        with log_to_stderr(), handle_sigterm_as_sigint():
            run_job(JOB_SPEC_SERIALIZER.validate_json(Path(sys.argv[1]).read_bytes()))
    except (RecipeBenchError, OSError) as error:
        sys.exit(make_printable(f"Error: {error}"))
    except KeyboardInterrupt:
        sys.exit("Stopped.")
