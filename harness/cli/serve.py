"""`recipebench serve`: start a recipe's server for manual use."""

import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli.common import open_history
from harness.cli.recipe_flags import inject_case
from harness.errors import InputError
from harness.input_validation import validate_entries
from harness.interrupts import handle_sigterm_as_sigint
from harness.printable import make_printable
from harness.redaction.text import redact_patterns
from harness.spec.case import Case
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

if TYPE_CHECKING:
    from harness.engines.process import ProcessTree


def serve_case(
    case: Case,
    settings: Settings,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The loopback port.", show_default="a free one"),
    ] = None,
) -> None:
    """Start a recipe's server as a measurement would, and keep it running until Ctrl-C.

    The URL goes to standard output once the server is ready, and its log to standard error.

    Example: recipebench serve --recipe recipe.yaml --port 8000
    """
    try:
        with handle_sigterm_as_sigint(), suppress(KeyboardInterrupt):
            _run_server(case, settings, port)
    except InputError as error:
        raise InputError(case.add_source_location(error)) from None


# The workload only determines the server's limits here, so `serve --model M` is enough.
run_command = inject_case(serve_case, defaults={"isl": 1024, "osl": 256, "concurrency": 8})


def _run_server(case: Case, settings: Settings, port: int | None) -> None:
    from harness import preparation
    from harness.devices.inventory import detect_machine
    from harness.devices.leases import Lease, LeaseManager
    from harness.engines.registry import get_adapter
    from harness.engines.server import start_server, stop_server

    validate_entries([case], settings)
    machine = detect_machine(settings.devices)
    prepared_case = preparation.prepare_managed_case(case, settings, machine)
    history = open_history(DEFAULT_OUTPUT_DIRECTORY, None)  # It has measured memory sizes.
    preparation.check_case_memory(prepared_case, settings, machine, history)
    config, leases = prepared_case.launch_config, LeaseManager(machine.devices)
    leases.check_capacity(config.num_gpus)
    (adapter := get_adapter(config.engine, settings)).prepare_launch(prepared_case.plan)
    redact, log_offset = config.build_redactor(case.recipe).redact, 0

    def format_text(text: str) -> str:
        return redact(make_printable(redact(text)))  # A color code may have split a secret.

    def print_log(process_tree: "ProcessTree") -> None:
        nonlocal log_offset
        log = process_tree.log
        start, log_offset = log_offset, log.find_line_start(log.size)  # A secret may be incomplete.
        for block in log.read_blocks(start, log_offset, format_text):
            print(block, end="", file=sys.stderr, flush=True)

    with ExitStack() as stack:
        # An idle server occupies a GPU's memory, but needs no lease on the CPU.
        lease = leases.acquire_lease(config.num_gpus) if machine.devices else Lease()
        stack.callback(lease.release)
        server = start_server(config, adapter, case.recipe, lease, port=port, on_poll=print_log)
        stack.callback(stop_server, server)
        for note in preparation.collect_notes(prepared_case, server):
            print(f"Note: {format_text(note)}", file=sys.stderr)
        model = redact_patterns(make_printable(server.endpoint.model))
        print(f"Serving {model} on {adapter.name}. Press Ctrl-C to stop.", file=sys.stderr)
        print(server.endpoint.url, flush=True)
        while not server.process_tree.get_exit_reason(timeout_s=0.1):
            print_log(server.process_tree)
        server.check_processes()
