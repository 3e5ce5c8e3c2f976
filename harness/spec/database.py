"""Find recipes and test lists. The user's directories take precedence over the package's."""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from harness.errors import CaseSkippedError, InputError, format_suggestions
from harness.spec.case import COMMAND_LINE
from harness.spec.document import Node, read_yaml
from harness.spec.importing.formats import RECIPE, detect_format
from harness.spec.importing.tensorrt.ids import DISAGGREGATED_MESSAGE, expand_test_id, sanitize_id
from harness.spec.importing.tensorrt.layouts import is_legacy_layout
from harness.spec.importing.tensorrt.sanity import SANITY_ID, select_recipe_names
from harness.spec.layers import RecipeFile, build_file_layer
from harness.spec.settings import Settings

PACKAGE_DIRECTORY = Path(__file__).parents[1]
YAML_SUFFIXES = (".yaml", ".yml")
_TEST_ID = re.compile(r"(?:\S*::)?(test_perf|test_e2e)\[(.*)\]")
_NON_PERF_TEST = re.compile(r"::|\.py(\s|$)|^unittest/")


class RecipeDatabase:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._file_cache: dict[tuple[str, Path | None], RecipeFile] = {}

    @cached_property
    def user_paths(self) -> dict[str, list[Path]]:
        """The user's recipe files, by name."""
        for directory in self._settings.recipes:
            if not directory.is_dir():
                raise InputError(f"recipebench_recipes: {directory} is not a directory.")
        return _index_recipe_paths(*self._settings.recipes, self._settings.root / "recipes")

    @cached_property
    def recipe_paths(self) -> dict[str, list[Path]]:
        """All recipe files, by name. A user's recipe shadows a bundled one."""
        return _index_recipe_paths(PACKAGE_DIRECTORY / "recipes") | self.user_paths

    def read_recipe(self, reference: str) -> RecipeFile:
        """Return the recipe with this name, path or TensorRT-LLM test id."""
        files = self.select_recipes(reference)
        if len(files) > 1:
            sources = "".join(f"\n  {file.source}" for file in files)
            raise InputError(f"{reference} matches {len(files)} recipes. Choose one:{sources}")
        return files[0]

    def select_recipes(
        self, reference: str, location: str = COMMAND_LINE, list_directory: Path | None = None
    ) -> list[RecipeFile]:
        """Return the recipes of a list line. Raise CaseSkippedError for an unsupported test."""
        if match := _TEST_ID.fullmatch(reference):
            function, parameters = match.groups()
            if parameters.startswith("recipe-"):
                return [self._load_file(parameters.removeprefix("recipe-"), list_directory)]
            if sanity_match := SANITY_ID.fullmatch(parameters):
                names = select_recipe_names(sanity_match, self.recipe_paths)
                return [self._load_file(name, None)._replace(needs_alias=True) for name in names]
            if parameters.startswith("disagg"):
                raise CaseSkippedError(DISAGGREGATED_MESSAGE)
            if function == "test_perf":
                return list(expand_test_id(parameters, location))
        elif re.match(r"(\S*::)?test_perf\[", reference):
            raise InputError("The test id should end with ], then only markers such as SKIP.")
        if match or _NON_PERF_TEST.search(reference):
            raise CaseSkippedError("It is not a performance test.")
        return [self._load_file(reference, list_directory)]

    def _load_file(self, reference: str, list_directory: Path | None) -> RecipeFile:
        if (key := (reference, list_directory)) not in self._file_cache:
            path = self._find_path(reference, list_directory)
            indexed_paths = self.recipe_paths.get(path.stem)
            is_indexed = indexed_paths == [path] or indexed_paths == [path.resolve()]
            source = path.stem if is_indexed else str(path.absolute())
            layer = build_file_layer(_read_recipe_document(path))
            self._file_cache[key] = RecipeFile(source, str(path), layer, path.stem)
        return self._file_cache[key]

    def _find_path(self, reference: str, list_directory: Path | None) -> Path:
        if reference.lower().endswith(YAML_SUFFIXES) or "/" in reference:
            roots = (list_directory, self._settings.root) if list_directory else ()
            paths = [root / Path(reference).expanduser() for root in (*roots, Path())]
            if path := next(filter(Path.exists, paths), None):
                return path
            hint = format_suggestions(paths[0].stem, self.recipe_paths)
            raise InputError(f"No recipe file {paths[0]}.{hint}")
        indexed_paths = self.recipe_paths.get(reference, [])
        siblings = [list_directory / f"{reference}{ext}" for ext in YAML_SUFFIXES if list_directory]
        paths = [path for path in siblings if _has_precedence(path, indexed_paths)] or indexed_paths
        if not paths:
            hint = format_suggestions(reference, self.recipe_paths)
            remedy = hint or " `recipebench recipes` lists them."
            raise InputError(f"Unknown recipe {reference!r}.{remedy}")
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} have the same name. Rename one.")
        return paths[0]


def derive_case_name(reference: str) -> str:
    """Return the case name for a `reference` in a test list or a waives file."""
    if match := _TEST_ID.fullmatch(reference):
        return sanitize_id(match[2].removeprefix("recipe-"))
    return Path(reference).stem if reference.lower().endswith(YAML_SUFFIXES) else reference


def find_list(name: str, settings: Settings) -> Path:
    """Return the test list with this path, or with this name in a `test_lists` directory."""
    directories = [root / "test_lists" for root in (Path.cwd(), settings.root, PACKAGE_DIRECTORY)]
    for directory in (Path.cwd(), *directories):
        for suffix in ("", *YAML_SUFFIXES, ".txt"):
            if (path := directory / Path(f"{name}{suffix}").expanduser()).is_file():
                return path
    names = sorted({path.name for directory in directories for path in directory.glob("*.*")})
    hint = format_suggestions(Path(name).name, names) or f" Known lists: {', '.join(names)}."
    raise InputError(f"No test list {name!r}, here or in test_lists/.{hint}")


def _read_recipe_document(path: Path) -> Node:
    document = read_yaml(path)
    if document.value is None:
        document.raise_error("the recipe is empty. It needs at least a scenario.")
    file_format = detect_format(document)
    if file_format and (file_format is not RECIPE or is_legacy_layout(document)):
        document.raise_error(
            f"this is {file_format.description}. "
            f"Convert it with `recipebench recipes import {path}`."
        )
    return document


def _has_precedence(sibling: Path, indexed_paths: list[Path]) -> bool:
    """Return whether `sibling`, a file in the list's directory, shadows `indexed_paths`.

    It may instead be a list with the name of its recipe, or the source of an imported recipe.
    """
    if not sibling.is_file() or indexed_paths == [sibling.resolve()]:
        return False
    document = read_yaml(sibling)
    is_recipe = detect_format(document) is RECIPE
    return is_recipe and not (indexed_paths and is_legacy_layout(document))


def _index_recipe_paths(*directories: Path) -> dict[str, list[Path]]:
    paths_by_name = defaultdict(list)
    paths = {path for root in directories for path in root.resolve().rglob("[!.]*.y*ml")}
    for path in sorted(paths, key=str):
        paths_by_name[path.stem].append(path)
    return dict(paths_by_name)
