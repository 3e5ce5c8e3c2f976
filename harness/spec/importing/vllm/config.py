"""Read a `vllm serve --config` file as arguments."""

import json
from collections.abc import Iterator

from harness.files import read_text
from harness.spec.document import MAX_FILE_MIB, Node, parse_yaml
from harness.spec.importing.shell.evaluation import Argument, ShellCommand
from harness.spec.importing.shell.unknown import require_known
from harness.spec.importing.vllm.arguments import Flag, find_local_path

# vLLM ignores `false` for these, because they have no `--no-` form.
_UNNEGATABLE_PREFIXES = (
    "no-",
    "aggregate-engine-logging",
    "data-parallel-multi-port-external-lb",
    "disable-log-requests",
    "disable-log-stats",
    "grpc",
    "headless",
)


def read_config_arguments(flag: Flag, command: ShellCommand) -> list[Argument]:
    """Return the arguments of the file that the `--config` flag names."""
    name = flag.parse_value(str, "a path")
    if (text := command.files.get(command.directory / name)) is not None:
        document = parse_yaml(require_known(text, name, flag.source_location), name)
    elif path := find_local_path(name, command):
        document = parse_yaml(read_text(path, MAX_FILE_MIB), str(path))
    else:
        flag.raise_error(f"{name}: no such file. Put it in the script's directory.")
    return list(convert_config(document))


def convert_config(document: Node) -> Iterator[Argument]:
    for key, node in document.get_mapping("a vLLM config").items():
        name, value = key.lstrip("-"), node.data
        if value is False and not name.replace("_", "-").startswith(_UNNEGATABLE_PREFIXES):
            texts = [f"--no-{name}"]
        elif value is False or value is None or value == []:
            texts = []
        elif value is True:
            texts = [f"--{name}"]
        elif isinstance(value, list):
            texts = [f"--{name}", *map(format_value, value)]
        else:
            texts = [f"--{name}={format_value(value)}"]
        yield from (Argument(text, node.source_location) for text in texts)


def format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
