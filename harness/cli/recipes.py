"""`recipebench recipes`"""

import json
from collections import defaultdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.common import IMPORTED_LIST_SUFFIX, JsonOption, load_valid_recipes, print_table
from harness.errors import InputError
from harness.files import write_text
from harness.redaction.values import redact_recipe
from harness.reporting.formatting import format_count
from harness.spec.case import Case
from harness.spec.database import RecipeDatabase
from harness.spec.document import dump_yaml
from harness.spec.importing.conversion import ConvertedRecipe, convert_file
from harness.spec.importing.imported import SkippedImport
from harness.spec.layers import build_case
from harness.spec.schema import SCHEMA_BUILDERS
from harness.spec.search import find_matching_case, get_scenario_key
from harness.spec.settings import Settings

app = typer.Typer()


_name_option = partial(typer.Option, metavar="NAME")
_count_option = partial(typer.Option, metavar="N", min=1)
ModelOption = Annotated[str | None, _name_option(help="A hub id or an alias.")]
GpuOption = Annotated[str | None, _name_option(help="Such as h100, H100_SXM or NVIDIA H100 80GB.")]
IslOption = Annotated[int | None, _count_option(help="Input tokens per request.")]
OslOption = Annotated[int | None, _count_option(help="Output tokens per request.")]
ConcurrencyOption = Annotated[int | None, _count_option(help="Requests in flight.")]


@app.callback(invoke_without_command=True)
def _run_default_command(context: typer.Context, as_json: JsonOption = False) -> None:
    """List, show, find, check and import recipes.

    Example: recipebench recipes find --model Qwen/Qwen3-32B --gpu h100 --isl 8192
    """
    if context.invoked_subcommand is None:
        list_recipes(as_json=as_json)


@app.command("list")
def list_recipes(
    text: Annotated[str, typer.Argument(help="A substring of the name or the model.")] = "",
    as_json: JsonOption = False,
) -> None:
    """List your recipes and those that ship with recipebench.

    Example: recipebench recipes list llama
    """
    rows = [_summarize_recipe(case) for case in _load_sorted_recipes(Settings.from_cwd())]
    rows = [row for row in rows if text.lower() in f"{row['name']} {row['model']}".lower()]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        raise InputError(f"No recipe has {text!r} in its name or model.")
    else:
        cells = [{key: _format_cell(value) for key, value in row.items()} for row in rows]
        print_table(cells, text_column_count=4)


@app.command("show")
def show_recipe(
    recipe: Annotated[str, typer.Argument(help="A name, a path or a TensorRT-LLM test id.")],
    defaults: Annotated[bool, typer.Option("--defaults", help="Fill in the defaults.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a parsed recipe, without its secrets.

    Example: recipebench recipes show qwen3-32b-h100-1k1k > recipes/mine.yaml
    """
    settings = Settings.from_cwd()
    file = RecipeDatabase(settings).read_recipe(recipe)
    parsed = build_case(file.name, file, [], settings).recipe
    data = (
        parsed.dump_resolved() if defaults else parsed.model_dump(mode="json", exclude_unset=True)
    )
    data = redact_recipe(data)
    print(json.dumps(data, indent=2) if as_json else dump_yaml(data).rstrip())


@app.command("find")
def find_recipe(
    model: ModelOption = None,
    gpu: GpuOption = None,
    num_gpus: Annotated[int | None, _count_option(help="GPUs that the engine uses.")] = None,
    isl: IslOption = None,
    osl: OslOption = None,
    concurrency: ConcurrencyOption = None,
    engine: Annotated[str | None, _name_option(help="The recipe's engine.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the name of the only recipe that matches a scenario, or else the nearest ones.

    Example: recipebench recipes find --model Qwen/Qwen3-32B --gpu h100 --isl 8192
    """
    settings = Settings.from_cwd()
    query = _drop_unset_flags(model=model, gpu=gpu, num_gpus=num_gpus, engine=engine)
    query |= _drop_unset_flags(isl=isl, osl=osl, concurrency=concurrency)
    case = find_matching_case(_load_sorted_recipes(settings), query, settings)
    print(json.dumps(_summarize_recipe(case), indent=2) if as_json else case.id)


@app.command("check")
def check_recipes(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Recipes, lists or directories. Default: your recipes and test_lists/."
        ),
    ] = None,
) -> None:
    """Check recipes and lists without a GPU, an engine or the network. Exits with 1 on a problem.

    Example: recipebench recipes check recipes/ test_lists/nightly.yml
    """
    from harness.cli.recipe_validation import check_files, collect_files

    settings = Settings.from_cwd()
    files = collect_files(paths, settings)
    report = check_files(files, settings)
    for line in (*report.notes, *report.errors):
        print(line)
    counts = {"file": len(files), "case": report.case_count, "problem": len(report.errors)}
    print(", ".join(format_count(count, noun) for noun, count in counts.items()) + ".")
    raise typer.Exit(1 if report.errors else 0)


class ImportEngine(StrEnum):
    vllm = "vllm"
    trtllm = "trtllm"


@app.command("import")
def import_recipes(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Scripts, configuration files or serving tests of vLLM or TensorRT-LLM."
        ),
    ],
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Where to write. Default: recipes/.")
    ] = None,
    model: ModelOption = None,
    gpu: GpuOption = None,
    isl: IslOption = None,
    osl: OslOption = None,
    concurrency: ConcurrencyOption = None,
    engine: Annotated[
        ImportEngine | None,
        typer.Option(help="Whose options a flat file holds. Default: by its keys."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace recipes that differ.")] = False,
) -> None:
    """Convert vLLM's commands and files, or TensorRT-LLM's files, to recipes.

    A shell script is parsed, never executed.
    A flag sets a field in the entries that omit it, and filters the entries that set it.

    Example: recipebench recipes import serve.sh
    """
    settings = Settings.from_cwd()
    flags = _drop_unset_flags(model=model, gpu=gpu, isl=isl, osl=osl, concurrency=concurrency)
    entries_by_file = {file: list(convert_file(file, flags, settings, engine)) for file in files}
    entries = [entry for file_entries in entries_by_file.values() for entry in file_entries]
    recipes = [entry for entry in entries if isinstance(entry, ConvertedRecipe)]
    root = Path() if settings.root == Path.cwd() else settings.root
    targets = _map_output_paths(recipes, output_directory or root / "recipes")
    recipe_count = len(targets)
    list_directory = output_directory or root / "test_lists"
    test_lists = _build_test_lists(entries_by_file)
    targets |= _map_output_paths(test_lists, list_directory, IMPORTED_LIST_SUFFIX)
    existing = {path: path.read_bytes() for path in targets if path.exists()}
    differing = [path for path, text in existing.items() if text != targets[path].text.encode()]
    if differing and not force:
        raise InputError(
            "Nothing was written, because these files exist and differ. Use another --out, or "
            "--force to replace them:" + "".join(f"\n  {path}" for path in differing)
        )
    for path, recipe in targets.items():  # Before any output, which a closed pipe would interrupt.
        if path in differing or path not in existing:
            write_text(path, recipe.text)
    printed_notes: set[str] = set()
    for path, recipe in targets.items():
        verb = "Replaced" if path in differing else "Unchanged" if path in existing else "Wrote"
        print(f"{verb} {path}", *(n for n in recipe.notes if n not in printed_notes), sep="\n  ")
        printed_notes.update(recipe.notes)
    locations_by_reason = defaultdict(list)
    for entry in entries:
        if isinstance(entry, SkippedImport):
            locations_by_reason[entry.reason].append(entry.source_location)
    for reason, locations in locations_by_reason.items():
        print(f"Skipped {len(locations)}: {reason}. The first is at {locations[0]}.")
    print(f"Imported {format_count(recipe_count, 'recipe')}.")
    raise typer.Exit(0 if targets else 1)


class SchemaKind(StrEnum):
    recipe = "recipe"
    list = "list"


@app.command("schema")
def print_schema(
    kind: Annotated[SchemaKind, typer.Argument(help="The file type.")] = SchemaKind.recipe,
) -> None:
    """Print the JSON Schema with which an editor completes and checks a file.

    Example: recipebench recipes schema list > list.schema.json
    """
    print(json.dumps(SCHEMA_BUILDERS[kind](), indent=2))


def _load_sorted_recipes(settings: Settings) -> list[Case]:
    return sorted(load_valid_recipes(settings), key=lambda case: case.id)


def _summarize_recipe(case: Case) -> dict[str, Any]:
    return {"name": case.id, **get_scenario_key(case), "measured": bool(case.recipe.evidence)}


def _format_cell(value: Any) -> str:
    return ("never", "yes")[value] if isinstance(value, bool) else str(value or "-")


def _drop_unset_flags(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _build_test_lists(
    entries_by_file: dict[Path, list[ConvertedRecipe | SkippedImport]],
) -> list[ConvertedRecipe]:
    """Return a list for each vLLM file with several recipes. TensorRT-LLM has its own lists."""
    test_lists = []
    for file, entries in entries_by_file.items():
        names = [e.name for e in entries if isinstance(e, ConvertedRecipe) and e.engine == "vllm"]
        if len(names) > 1:
            text = dump_yaml(names)
            notes = ("Run it with `pytest -m perf --test-list` and this path.",)
            test_lists.append(ConvertedRecipe(file.stem, str(file), text, notes, "vllm"))
    return test_lists


def _map_output_paths(
    recipes: list[ConvertedRecipe], root: Path, suffix: str = ".yaml"
) -> dict[Path, ConvertedRecipe]:
    targets: dict[Path, ConvertedRecipe] = {}
    for recipe in recipes:
        first = targets.setdefault(root / f"{recipe.name}{suffix}", recipe)
        if first.text != recipe.text:
            raise InputError(
                f"{recipe.source_location}: {first.source_location} also produces a recipe "
                f"{recipe.name}, with different settings. Rename or remove one of them."
            )
    return targets
