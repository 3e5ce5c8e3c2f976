"""The `recipebench` command."""

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from harness.console import log_to_stderr
from harness.errors import RecipeBenchError
from harness.printable import make_printable

# Each command is a module of this package, with a function `run_command` or a group `app`.
COMMANDS_BY_PANEL = {
    "Measure": ("throughput", "latency", "tune", "serve", "submit"),
    "Investigate": ("ab", "bisect", "profile"),
    "Prepare": ("init", "recipes", "plan", "dataset", "reference", "fit", "shapes"),
    "Analyze": ("report", "compare", "history", "merge"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        _configure_process()
    try:
        with log_to_stderr():
            _build_app(arguments[0] if arguments else "")(arguments, prog_name="recipebench")
    except (RecipeBenchError, OSError) as error:
        print(make_printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:  # During the import of the command. Afterwards, typer handles it.
        sys.exit(130)


def _configure_process() -> None:
    # Garbage collection during imports and at exit would take a tenth of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")


def _build_app(command_name: str) -> typer.Typer:
    """Import only the module of `command_name`, or all modules if it is not a command."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_declare_global_options)
    panels = {name: panel for panel, names in COMMANDS_BY_PANEL.items() for name in names}
    for name in [command_name] if command_name in panels else panels:
        module = import_module(f"harness.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name, rich_help_panel=panels[name])
        else:
            app.command(name, rich_help_panel=panels[name])(module.run_command)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("pytest-recipebench"))
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run LLM inference engines from recipes, and say whether they got slower.

    To run a whole list: pytest -m perf --test-list llm_perf_recipe_db.yml
    """
