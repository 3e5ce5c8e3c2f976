"""Build recipes from vLLM's commands: one for each benchmark, and for each server without one."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from harness.errors import InputError
from harness.spec.document import Node
from harness.spec.importing.imported import DISAGGREGATED_REASON, ImportedRecipe, SkippedImport
from harness.spec.importing.shell.evaluation import Argument, ShellCommand, list_commands
from harness.spec.importing.shell.unknown import require_known
from harness.spec.importing.vllm.arguments import UnsupportedCommandError
from harness.spec.importing.vllm.benchmark import DEFAULT_ISL, DEFAULT_OSL, BenchmarkCommand
from harness.spec.importing.vllm.config import convert_config
from harness.spec.importing.vllm.invocations import Invocation, find_invocations
from harness.spec.importing.vllm.server import Server, convert_server
from harness.spec.layers import Layer, build_file_layer, unflatten_layer
from harness.spec.synonyms import parse_size

MAX_COMMANDS = 2000
_DEFAULT_CONCURRENCY = 32
_WORKLOAD_LABELS = {
    ("scenario", "target_isl"): "isl",
    ("scenario", "target_osl"): "osl",
    ("benchmark", "rate"): "qps",
    ("benchmark", "concurrency"): "c",
    ("scenario", "target_concurrency"): "c",
}


def import_config(document: Node, path: Path) -> Iterator[ImportedRecipe | SkippedImport]:
    arguments = [Argument("serve", document.source_location), *convert_config(document)]
    server = convert_server(ShellCommand(arguments, {}, path.parent))
    yield build_recipe(path.stem, server, None)


def import_script(document: Node, path: Path) -> Iterator[ImportedRecipe | SkippedImport]:
    parent = ShellCommand([Argument("", document.source_location)], {}, path.parent)
    invocations = []
    for invocation in find_invocations(list_commands(str(document.value), parent)):
        invocations.append(invocation)
        check_command_count(len(invocations), invocation.command.source_location)
    if not invocations:
        document.raise_error("the script runs neither `vllm serve` nor `vllm bench serve`.")
    yield from number_duplicates(_pair_invocations(invocations, path.stem))


def check_command_count(count: int, location: str) -> None:
    if count > MAX_COMMANDS:
        raise InputError(f"{location}: more than {MAX_COMMANDS:,} vllm commands. Split the file.")


def _pair_invocations(
    invocations: list[Invocation], stem: str
) -> Iterator[ImportedRecipe | SkippedImport]:
    servers = {
        index: _convert_server(item) for index, item in enumerate(invocations) if item.is_server
    }
    used_indices = set()
    for index, (is_server, command, _) in enumerate(invocations):
        if is_server:
            continue
        benchmark = BenchmarkCommand(command)
        if servers:
            used_indices.add(server_index := _select_server(benchmark, index, servers))
            server = servers[server_index]
        else:
            server = _build_default_server(benchmark)
        if command.branch:
            benchmark.notes.append(
                "The script may skip this benchmark: conditions are not evaluated."
            )
        yield build_recipe(_name_server(stem, server), server, benchmark, labels_workload=True)
    for index, server in servers.items():
        if index not in used_indices:
            yield build_recipe(_name_server(stem, server), server, None)


def _convert_server(invocation: Invocation) -> Server:
    server = convert_server(invocation.command)
    server.notes.extend(invocation.notes)
    return server


def _select_server(benchmark: BenchmarkCommand, index: int, servers: dict[int, Server]) -> int:
    """Return the index of the last earlier server, preferring the benchmark's port and model."""
    port = benchmark.port
    names = {benchmark.get_text(name) for name in ("model", "served-model-name")} - {""}

    def rank_server(server_index: int) -> tuple[int, ...]:
        server = servers[server_index]
        has_model = not names.isdisjoint(server.model_names)
        return server_index < index, server.port == port, has_model, -abs(index - server_index)

    server = servers[server_index := max(servers, key=rank_server)]
    branch, location = server.command.branch, benchmark.command.source_location
    if len(servers) > 1 and benchmark.command.branch[: len(branch)] != branch:
        raise InputError(
            f"{location}: this benchmark's server cannot be known without running the script: "
            f"{server.command.source_location} starts one conditionally. Remove the condition."
        )
    if names and names.isdisjoint(server.model_names):
        benchmark.notes.append("The benchmark's --model is not the server's, which is used.")
    return server_index


def _build_default_server(benchmark: BenchmarkCommand) -> Server:
    location = benchmark.command.source_location
    model = require_known(benchmark.get_text("model"), "the benchmark's --model", location)
    arguments = [Argument(text, location) for text in ("serve", model) if text]
    server = convert_server(benchmark.command._replace(arguments=arguments, env={}))
    server.notes.append("The script starts no server, so the recipe's has vLLM's defaults.")
    return server


def _name_server(stem: str, server: Server) -> str:
    return "-".join(filter(None, (stem, Path(server.model or "").name.lower()[:80])))


def build_recipe(
    name: str, server: Server, benchmark: BenchmarkCommand | None, *, labels_workload: bool = False
) -> ImportedRecipe | SkippedImport:
    location = (benchmark or server).command.source_location
    if server.options.get("headless") or server.options.get("nnodes", 1) != 1:
        return SkippedImport(location, "a server on several nodes is not supported")
    if re.search("kv_(producer|consumer)", str(server.options.get("kv-transfer-config"))):
        return SkippedImport(location, DISAGGREGATED_REASON)
    layer: Layer = build_file_layer(Node(server.sections, location))
    if isinstance(tokenizer := server.options.get("tokenizer"), str):
        layer["benchmark", "tokenizer"] = Node(tokenizer, location)
    if benchmark is None:
        context = parse_size(server.options.get("max-model-len"))
        context = context if isinstance(context, int) and context >= 4 else 4 * DEFAULT_ISL
        defaults = {"isl": min(DEFAULT_ISL, context // 2), "osl": min(DEFAULT_OSL, context // 4)}
        defaults["concurrency"] = _DEFAULT_CONCURRENCY
        return ImportedRecipe(name, location, layer, notes=tuple(server.notes), defaults=defaults)
    try:
        layer |= build_file_layer(Node(benchmark.convert_sections(), location))
    except UnsupportedCommandError as reason:
        return SkippedImport(location, str(reason))
    if labels_workload:
        for key, label in _WORKLOAD_LABELS.items():
            name += f"-{label}{layer[key].value:g}" if key in layer else ""
    return ImportedRecipe(name, location, layer, notes=(*server.notes, *benchmark.notes))


def number_duplicates(
    entries: Iterable[ImportedRecipe | SkippedImport],
) -> Iterator[ImportedRecipe | SkippedImport]:
    """Append a number to each repeated name. Skip an entry that repeats all settings too."""
    name_counts: Counter[str] = Counter()
    settings = set()
    for entry in entries:
        if isinstance(entry, SkippedImport):
            yield entry
        elif (key := (entry.name, json.dumps(unflatten_layer(entry.layer)))) in settings:
            yield SkippedImport(entry.source_location, "it repeats an earlier command")
        else:
            settings.add(key)
            name_counts[entry.name] += 1
            count = name_counts[entry.name]
            yield replace(entry, name=f"{entry.name}-{count}") if count > 1 else entry
