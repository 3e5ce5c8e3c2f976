"""Helpers for the commands that read stored runs or recipes."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.errors import RecipeBenchError
from harness.spec.settings import Settings

if TYPE_CHECKING:
    from harness.results.history import History
    from harness.spec.case import Case

IMPORTED_LIST_SUFFIX = "-list.yml"
"""`recipes import --out` writes such a test list beside its recipes."""
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def open_history(output_directory: Path, history_directories: Sequence[Path] | None) -> "History":
    from harness.reporting.formatting import to_single_line
    from harness.results.history import History

    root = Settings.from_cwd().root
    history = History.from_directories(output_directory, history_directories or (), root)
    for message in history.read_errors:
        print(f"Ignored: {to_single_line(message)}", file=sys.stderr)
    return history


def load_valid_recipes(settings: Settings) -> Iterator["Case"]:
    """Yield a case for each recipe. Report an invalid recipe on stderr, and continue."""
    from harness.spec.database import RecipeDatabase
    from harness.spec.layers import build_case

    database = RecipeDatabase(settings)
    for name, paths in database.recipe_paths.items():
        try:
            yield build_case(name, database.read_recipe(name), [], settings)
        except RecipeBenchError as error:
            if not paths[0].name.endswith(IMPORTED_LIST_SUFFIX):
                print(f"Ignored: {error}", file=sys.stderr)


def print_table(rows: Sequence[Mapping[str, str]], text_column_count: int) -> None:
    """Left-align the first `text_column_count` columns and right-align the rest, untruncated."""
    from harness.reporting.formatting import to_single_line

    lines = [list(rows[0]), *([to_single_line(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.ljust(width) if index < text_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        print("  ".join(cells).rstrip())
