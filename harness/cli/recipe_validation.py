"""`recipebench recipes check`: the pre-launch checks that need only recipes and lists."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError, RecipeBenchError
from harness.input_validation import validate_recipe
from harness.preparation import prepare_case_offline, select_accelerator
from harness.spec.case import Case, ListEntry, SkippedCase
from harness.spec.data_files import DataFile
from harness.spec.database import YAML_SUFFIXES, RecipeDatabase
from harness.spec.layers import build_case
from harness.spec.lines import parse_line, read_lines
from harness.spec.lists import ListOptions, is_test_list, read_list
from harness.spec.settings import Settings
from harness.workload.schedule import check_schedule, has_configured_schedule


class ValidationReport(NamedTuple):
    case_count: int
    notes: list[str]
    errors: list[str]


def collect_files(paths: Sequence[Path] | None, settings: Settings) -> list[Path]:
    default_directories = (settings.root / "recipes", settings.root / "test_lists")
    paths = paths or [*settings.recipes, *filter(Path.is_dir, default_directories)]
    if not (files := [file for path in paths for file in _find_spec_files(path)]):
        raise InputError("No recipes or lists to check. Name their files or directories.")
    return list(dict.fromkeys(files))


def check_files(files: Sequence[Path], settings: Settings) -> ValidationReport:
    database, case_count, notes, errors = RecipeDatabase(settings), 0, [], []
    for path in files:
        try:
            entries = _read_entries(path, database, settings)
        except RecipeBenchError as error:
            errors.append(str(error))
            continue
        for entry in entries:
            if isinstance(entry, SkippedCase):
                notes.append(f"{path}: skips {entry.id}: {entry.reason}")
                continue
            case_count += 1
            if _get_request_file(entry):
                notes.append(f"{path}: {entry.id} is not planned: a file gives its lengths.")
            if message := _find_case_error(entry, settings):
                errors.append(
                    f"{path}: {entry.id}: {entry.recipe.build_redactor().redact(message)}"
                )
    return ValidationReport(case_count, notes, list(dict.fromkeys(errors)))


def _find_spec_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("[!.]*.*") if file.suffix in (*YAML_SUFFIXES, ".txt"))


def _read_entries(path: Path, database: RecipeDatabase, settings: Settings) -> list[ListEntry]:
    if "waive" in path.name and path.suffix == ".txt":
        for line in read_lines(path):
            parse_line(line)
        return []
    if is_test_list(path):
        return read_list(path, settings, ListOptions())
    file = database.read_recipe(str(path))
    if path.resolve() in database.user_paths.get(file.name, []):
        database.read_recipe(file.name)  # Raises if two files have this name.
    return [build_case(file.name, file, [], settings)]


def _get_request_file(case: Case) -> DataFile | None:
    return case.recipe.benchmark.dataset or case.recipe.benchmark.trace


def _find_case_error(case: Case, settings: Settings) -> str | None:
    try:
        # Tokenizing a dataset may need the network, and a trace may have gigabytes.
        if path := _get_request_file(case):
            validate_recipe(case.recipe, settings)
            if has_configured_schedule(case.recipe.benchmark):
                check_schedule(case.recipe)
            is_missing = isinstance(path, Path) and not path.is_file()
            return f"{path}: no such file." if is_missing else None
        accelerator = select_accelerator(case.recipe, settings)
        prepare_case_offline(case, settings, accelerator).plan.check_coverage()
    except RecipeBenchError as error:
        return case.add_source_location(error)
    return None
