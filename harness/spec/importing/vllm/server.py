"""Convert a `vllm serve` command to the sections of a recipe that launch the same server."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.redaction.names import is_credential, is_known_variable, split_names
from harness.spec.data_limits import MAX_DEPTH
from harness.spec.document import Node
from harness.spec.importing.shell.evaluation import ShellCommand
from harness.spec.importing.shell.unknown import find_unknown_reason, require_known
from harness.spec.importing.vllm.arguments import (
    COUNT,
    POSITIONAL,
    Flag,
    find_local_path,
    has_secret,
    parse_count,
    parse_flags,
    parse_json,
    parse_json_object,
)
from harness.spec.importing.vllm.config import read_config_arguments
from harness.spec.synonyms import parse_size
from harness.spec.vllm_names import COMMON_FLAGS, SHARED_FLAGS

DEFAULT_PORT = "8000"
_KNOWN_FLAGS = COMMON_FLAGS | SHARED_FLAGS | {"config"}
_ADDRESS_FLAGS = split_names("""
    device-ids enable-ssl-refresh grpc host port root-path served-model-name ssl-ca-certs
    ssl-cert-reqs ssl-certfile ssl-ciphers ssl-keyfile uds
""")
_SECRET_FLAGS = ("api-key", "hf-token")
_ADDRESS_VARIABLE = re.compile(r"\w+_VISIBLE_(DEVICES|MODULES)|VLLM_HOST_IP|VLLM_PORT|PATH")
_LIST_FLAGS = split_names("""
    allowed-media-domains api-key cpu-offload-params cuda-graph-sizes cudagraph-capture-sizes
    ignore-patterns kv-cache-dtype-skip-layers logits-processors lora-modules lora-target-modules
    offload-params served-model-name
""")
_BOOLEAN_FLAG = re.compile(r"(async|disable|enable|enforce|no|skip|trust)-.*|.*-only")
_PATH_FLAG = re.compile(r".*(-dir|-path|-plugin|-template|-file)")
_DEFAULTED_FLAGS = (
    "enable-prefix-caching",
    "max-model-len",
    "max-num-seqs",
    "max-num-batched-tokens",
)
"""recipebench passes its own values for these, unless `engine_options` set them to null."""


class Server(NamedTuple):
    command: ShellCommand
    model: str | None
    model_names: list[str]
    """The names by which a benchmark may request the model."""
    port: str
    options: dict[str, Any]
    sections: dict[str, Node]
    notes: list[str]


def convert_server(command: ShellCommand) -> Server:
    """Convert `command`, whose first argument is the program and whose others are vLLM's."""
    flags = parse_flags(command.arguments, _KNOWN_FLAGS)
    model = _pop_positional_model(flags)
    if configs := [flag for flag in flags if flag.name == "config"]:
        config_flags = parse_flags(read_config_arguments(configs[-1], command), _KNOWN_FLAGS)
        flags = config_flags + [flag for flag in flags if flag.name != "config"]
    flags_by_name = {flag.name: flag for flag in flags}
    if model is None and "model" in flags_by_name:
        model = flags_by_name["model"].parse_value(str, "a model")
    notes: list[str] = []
    options = _convert_flags(flags, command, notes)

    location = command.source_location
    gpu_count, api_options, native_options = _split_parallel_sizes(options, flags_by_name)
    native_options |= {name: None for name in _DEFAULTED_FLAGS if name not in options}
    scenario: dict[str, Any] = {"num_gpus": gpu_count}
    if model:
        scenario["model"] = str(find_local_path(model, command) or model)
    sections = {
        "scenario": scenario,
        "env": _convert_environment(command, notes),
        "llm_api_options": api_options,
        "engine_options": {"vllm": native_options},
    }
    port, aliases = flags_by_name.get("port"), flags_by_name.get("served-model-name")
    return Server(
        command,
        model,
        model_names=[*filter(None, [model]), *(aliases.values if aliases else ())],
        port="".join(port.values) if port else DEFAULT_PORT,
        options=options,
        sections={name: Node.from_data(data, location) for name, data in sections.items()},
        notes=notes,
    )


def _pop_positional_model(flags: list[Flag]) -> str | None:
    """Remove and return the model, which is the first argument or follows a complete flag."""
    program = flags.pop(0)
    candidates = program._replace(values=program.values[1:]).get_known_values()
    if not candidates and all(flag.name != "model" for flag in flags):
        for flag in flags:
            is_switch = _BOOLEAN_FLAG.fullmatch(flag.name) and _parse_boolean(flag.values) is None
            if flag.name not in _LIST_FLAGS and len(flag.values) == (1 if is_switch else 2):
                return require_known(flag.values.pop(), "the model", flag.source_location)
    if len(candidates) > 1 or candidates == ["..."]:
        location = program.source_location
        raise InputError(f"{location}: `vllm serve` takes one model before its flags.")
    return candidates[0] if candidates else None


def _convert_flags(flags: list[Flag], command: ShellCommand, notes: list[str]) -> dict[str, Any]:
    """Return the options that a recipe may hold. As in vLLM, the last of equal flags wins."""
    options: dict[str, Any] = {}
    dotted_options: dict[str, Any] = {}
    for flag in flags:
        name = flag.name
        if re.match(r"optimization-level[.{]", name + "".join(flag.values)):
            name = name.replace("optimization-level", "compilation-config")  # The former -O.
        if name in (POSITIONAL, "model", *_ADDRESS_FLAGS, *_SECRET_FLAGS):
            flag.require_known_tail()
        elif "." in name:
            _set_dotted_option(dotted_options, flag._replace(name=name))
        elif name.startswith("no-") and not flag.values:
            options[name.removeprefix("no-")] = False
        else:
            options[name] = _convert_value(flag, command, notes)
    for name in [name for name in dotted_options if name in options]:
        notes.append(f"--{name} is replaced by its dotted flags, as in vLLM.")
    options |= dotted_options
    checked_names = [name for name in options if name != "allowed-headers"]  # It lists names.
    secret_names = [name for name in checked_names if has_secret(name, options[name])]
    secret_names += [flag.name for flag in flags if flag.name in _SECRET_FLAGS]
    _note_omitted([f"--{name}" for name in secret_names], "secrets", notes)
    address_names = [f"--{flag.name}" for flag in flags if flag.name in _ADDRESS_FLAGS]
    _note_omitted(address_names, "chosen by recipebench", notes)
    return {name: value for name, value in options.items() if name not in secret_names}


def _convert_value(flag: Flag, command: ShellCommand, notes: list[str]) -> Any:
    values = flag.get_known_values()
    if not values:
        if flag.name.endswith(("-size", "-len", "-seqs", "-tokens", "-utilization", "-config")):
            flag.raise_error("has no value.")
        return True
    if _BOOLEAN_FLAG.fullmatch(flag.name):
        if (value := _parse_boolean(values)) is None:
            flag.raise_error("takes no value. Check the line continuation after it.")
        return value
    if flag.name in _LIST_FLAGS or (values[1:] and flag.name not in _KNOWN_FLAGS):
        return list(map(_parse_scalar, values))
    text = flag.parse_value(str, "a value")
    if re.match(r"\s*\{(?![{%#])", text):  # The exceptions begin a Jinja template.
        return flag.parse_value(parse_json_object, "valid JSON, in single quotes")
    if re.search(r"[./]", text) and (path := find_local_path(text, command)):
        return str(path)  # The server runs in a temporary directory.
    if _PATH_FLAG.fullmatch(flag.name) and re.fullmatch(r"[\w.][\w./-]*", text):
        notes.append(f"--{flag.name} {text} was not found. Replace it by an absolute path.")
    return text if flag.name.endswith("revision") else _parse_scalar(text)


def _parse_boolean(values: list[str]) -> bool | None:
    return {"true": True, "false": False}.get(" ".join(values).lower())


def _parse_scalar(text: str) -> str | float:
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text):
        return int(text)
    return float(text) if re.fullmatch(r"0\.\d{1,9}", text) else text


def _set_dotted_option(options: dict[str, Any], flag: Flag) -> None:
    text = flag.parse_value(str, "a value")
    value: Any = text.split(",") if flag.name.endswith("+") else parse_size(text)
    if value == text:
        with suppress(ValueError):
            value = parse_json(text)
    *parents, key = flag.name.removesuffix("+").split(".", MAX_DEPTH // 4)
    for parent in parents:
        if not isinstance(options.get(parent), dict):
            options[parent] = {}
        options = options[parent]
    previous = options.get(key)
    if isinstance(value, list) and isinstance(previous, list):
        value = previous + value
    elif isinstance(value, dict) and isinstance(previous, dict):
        value = previous | value
    options[key] = value


def _split_parallel_sizes(
    options: dict[str, Any], flags: dict[str, Flag]
) -> tuple[int, dict[str, int], dict[str, Any]]:
    """Return the GPU count, the `llm_api_options` that sizing needs, and the other options."""
    sizes = {}
    for kind in ("tensor", "pipeline", "data", "prefill-context"):
        if (name := f"{kind}-parallel-size") in flags and options.get(name) != 1:
            sizes[name] = flags[name].parse_value(parse_count, COUNT)
    names = set(sizes)
    native_defaults = {}
    # `llm_api_options` cannot express these combinations: they would become tensor parallelism.
    if (
        "prefill-context-parallel-size" in names
        or {"tensor-parallel-size", "data-parallel-size"} <= names
    ):
        names &= {"pipeline-parallel-size"}
        native_defaults = {"tensor-parallel-size": None}
    api_options = {name.replace("-", "_"): size for name, size in sizes.items() if name in names}
    native_options = {name: value for name, value in options.items() if name not in names}
    return math.prod(sizes.values()), api_options, native_defaults | native_options


def _convert_environment(command: ShellCommand, notes: list[str]) -> dict[str, str]:
    env, secret_names, address_names = {}, [], []
    for name, value in command.env.items():
        require_known(name, "an exported variable", command.source_location)
        reason = find_unknown_reason(value)
        if is_credential(name) or has_secret(name, value):
            secret_names.append(name)
        elif _ADDRESS_VARIABLE.fullmatch(name):
            address_names.append(name)
        elif not reason:
            env[name] = value
        elif reason.startswith(f"${name} is not set") or not is_known_variable(name, "1"):
            notes.append(f"{name} is inherited from your environment, not copied: {reason}.")
        else:
            require_known(value, name, command.source_location)
    _note_omitted(secret_names, "secrets, which the server inherits if you export them", notes)
    _note_omitted(address_names, "chosen by recipebench", notes)
    return env


def _note_omitted(names: Iterable[str], reason: str, notes: list[str]) -> None:
    if names := ", ".join(dict.fromkeys(names)):
        notes.append(f"Not copied ({reason}): {names}.")
