"""Import the `serving-tests.json` files of vLLM's performance CI."""

import shlex
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

from harness.spec.document import Node
from harness.spec.importing.imported import ImportedRecipe, SkippedImport, require_field
from harness.spec.importing.shell.evaluation import Argument, ShellCommand
from harness.spec.importing.vllm.benchmark import BenchmarkCommand
from harness.spec.importing.vllm.config import format_value
from harness.spec.importing.vllm.recipes import build_recipe, check_command_count, number_duplicates
from harness.spec.importing.vllm.server import convert_server

_MERGED_KEYS = ("server_environment_variables", "server_parameters", "client_parameters")
_SWEEP_FLAGS = {"qps_list": "request-rate", "max_concurrency_list": "max-concurrency"}


def is_serving_tests(document: Node) -> bool:
    defaults, tests = _split_document(document)
    mappings = [node.value for node in (defaults, *tests) if isinstance(node.value, dict)]
    return any("server_parameters" in mapping for mapping in mappings)


def import_serving_tests(document: Node, path: Path) -> Iterator[ImportedRecipe | SkippedImport]:
    return number_duplicates(_convert_tests(document, path))


def _split_document(document: Node) -> tuple[Node, list[Node]]:
    null_node = Node(None, document.source_location)
    if not isinstance(root := document.value, dict):
        return null_node, document.get_items()
    return root.get("defaults", null_node), root.get("tests", null_node).get_items()


def _convert_tests(document: Node, path: Path) -> Iterator[ImportedRecipe | SkippedImport]:
    defaults_node, tests = _split_document(document)
    defaults, command_count = defaults_node.get_mapping("defaults"), 0
    for test in tests:
        name, location = str(require_field(test, "a test", "test_name").value), test.source_location
        fields = test.get_mapping("a test")
        variables, server_parameters, client_parameters = (
            {
                k: v
                for s in (defaults, fields)
                if key in s
                for k, v in s[key].get_mapping(key).items()
            }
            for key in _MERGED_KEYS
        )
        env = {k: format_value(node.data) for k, node in variables.items() if node.data is not None}
        arguments = _build_arguments(server_parameters, location)
        server = convert_server(ShellCommand(arguments, env, path.parent))
        for key in sorted({*defaults, *fields} - {"test_name", *_MERGED_KEYS, *_SWEEP_FLAGS}):
            server.notes.append(f"{key} is not applied.")
        axes = [
            [(flag, item) for item in items]
            for key, flag in _SWEEP_FLAGS.items()
            for sources in [[s[key].get_items() for s in (fields, defaults) if key in s]]
            if (items := next(filter(None, sources), None))
        ]
        for point in map(dict, product(*axes)):
            check_command_count(command_count := command_count + 1, location)
            # As in vLLM's runner, the client's parameters override the lists.
            arguments = _build_arguments(point | client_parameters, location)
            benchmark = BenchmarkCommand(ShellCommand(arguments, {}, path.parent))
            labels = zip(("qps", "c"), map(benchmark.get_text, _SWEEP_FLAGS.values()), strict=True)
            suffix = "".join(f"-{label}{value}" for label, value in labels if value)
            yield build_recipe(name + suffix, server, benchmark)


def _build_arguments(parameters: Mapping[str, Node], location: str) -> list[Argument]:
    """vLLM's runner passes the values through a shell unquoted, so "" leaves only the flag."""
    arguments = [Argument("serve", location)]
    for key, node in parameters.items():
        text = "" if node.value is True else format_value(node.data)
        try:
            values = [text] if text.startswith(("{", "[")) else shlex.split(text)
        except ValueError:
            node.raise_error(f"{key} has a quote that is not closed.")
        if node.value is not None:
            arguments += [Argument(value, node.source_location) for value in (f"--{key}", *values)]
    return arguments
