"""`recipebench init`: the files of a new project."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.errors import InputError
from harness.files import write_text
from harness.spec.document import format_override_value, parse_yaml
from harness.spec.loading import load_case
from harness.spec.settings import Settings, has_pytest_config

_RECIPE_PATH, _LIST_PATH = "recipes/chat.yaml", "test_lists/nightly.yml"
_RECIPE = """\
# `recipebench recipes show chat --defaults` prints every field.
description: Short chat requests.
scenario:
  model: {model}
  target_isl: 128        # input tokens of each request
  target_osl: 32         # output tokens of each request
  target_concurrency: 8  # requests in flight
benchmark:
  num_requests: 32
engine: {engine}
llm_api_options:
  max_batch_size: 8      # fixed, so that the cases of the list share one server
"""
_LIST = """\
- recipe: chat
  matrix:
    concurrency: [1, 8]
"""
_CONFIG = """\
[pytest]
# The command of an engine that is not on PATH:
# recipebench_engines =
#     vllm = /opt/vllm/bin/vllm
"""


def run_command(
    directory: Annotated[Path, Argument(help="The project directory.")] = Path(),
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="A hub id, a local directory or an alias.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    engine: Annotated[str, Option(metavar="NAME", help="The engine to measure.")] = "embedded",
) -> None:
    """Write a recipe, a test list and pytest's configuration. No file is replaced.

    Example: recipebench init --model Qwen/Qwen3-8B --engine vllm
    """
    files = {_RECIPE_PATH: _render_recipe(model, engine), _LIST_PATH: _LIST}
    if not has_pytest_config(directory):
        files["pytest.ini"] = _CONFIG
    existing = {name: path.read_bytes() for name in files if (path := directory / name).exists()}
    if differing := [name for name, data in existing.items() if data != files[name].encode()]:
        paths = ", ".join(str(directory / name) for name in differing)
        raise InputError(f"Nothing was written, because these files exist and differ: {paths}.")
    for name, text in files.items():
        if name not in existing:
            write_text(directory / name, text)
        print("Unchanged" if name in existing else "Wrote", directory / name)
    commands = [f"cd {shlex.quote(str(directory))}"] * (directory.resolve() != Path.cwd())
    commands += ["recipebench plan --recipe chat", "pytest -m perf --test-list nightly.yml"]
    print("\nNext:", *commands, sep="\n  ")


def _render_recipe(model: str, engine: str) -> str:
    """Return a validated recipe, in which a local model's path is absolute."""
    from harness.input_validation import validate_recipe

    def fill_template(model: str) -> str:
        values = {"model": model, "engine": engine}
        return _RECIPE.format_map({k: format_override_value(k, v) for k, v in values.items()})

    settings = Settings.from_cwd()
    recipe = load_case(parse_yaml(fill_template(model), _RECIPE_PATH), {}, settings).recipe
    validate_recipe(recipe, settings)
    return fill_template(recipe.scenario.model)
