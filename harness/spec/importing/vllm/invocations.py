"""Find the vLLM programs among a script's commands, inside wrappers such as `env` or `docker`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError
from harness.redaction.names import split_names
from harness.spec.importing.shell.evaluation import Argument, ShellCommand, list_commands
from harness.spec.importing.shell.unknown import find_unknown_reason, require_known
from harness.spec.importing.vllm.benchmark import LEGACY_PROGRAM

PROGRAM_PATTERN = re.compile(
    r"vllm[\"'}\s\\]+(bench[\s\\]+)?serve\b|vllm\.entrypoints|vllm-openai|benchmark_serving\.py"
)
_SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.api_server")
_SERVER_IMAGE = re.compile(r"(^|/)vllm-(openai|cpu-release)[\w-]*([:@]|$)")
_TEXT_PROGRAMS = split_names("cat echo grep kill killall logger pgrep pkill printf [ [[ test wget")
_NEUTRAL_WRAPPERS = re.compile(
    r"conda|env|exec|nohup|pipenv|pixi|poetry|python[\d.]*|setsid|stdbuf|sudo|time|timeout|uvx?"
)
_DOCKER_SWITCHES = re.compile(r"-[ditP]+|--(detach|init|interactive|privileged|read-only|rm|tty)")
_MAX_SHELL_DEPTH = 3


class Invocation(NamedTuple):
    is_server: bool
    command: ShellCommand
    """Its first argument is the program's last word, such as `serve`."""
    notes: tuple[str, ...] = ()


def find_invocations(commands: Iterable[ShellCommand], depth: int = 0) -> Iterator[Invocation]:
    source_notes: tuple[str, ...] = ()
    for command in commands:
        program, *operands = (argument.text for argument in command.arguments)
        if program.startswith("-") or (program.strip() == "" and operands):
            raise InputError(
                f"{command.source_location}: this line begins with a flag. The line before it "
                "must end with a backslash, with no space or comment after it."
            )
        if program in ("source", ".") and not "".join(operands[:1]).endswith("activate"):
            source_notes = (f"The file sourced at {command.source_location} is not read.",)
        elif Path(program).name not in _TEXT_PROGRAMS:
            for invocation in _unwrap_command(command, depth):
                yield invocation._replace(notes=source_notes + invocation.notes)


def _unwrap_command(command: ShellCommand, depth: int) -> Iterator[Invocation]:
    texts = [argument.text for argument in command.arguments]
    names = [text.rpartition("/")[2] for text in texts]
    env, notes = dict(command.env), []
    for index, name in enumerate(names):
        operands = texts[index + 1 : index + 3]
        is_cli = name in ("vllm", "vllm.entrypoints.cli.main")
        if name in ("docker", "podman") and operands[:1] == ["run"]:
            yield from _unwrap_container(command._replace(env=env), index + 2, depth)
            return
        if name in ("bash", "sh") and operands[1:] and re.fullmatch(r"-\w*c", operands[0]):
            if depth < _MAX_SHELL_DEPTH and PROGRAM_PATTERN.search(operands[1]):
                parent = command._replace(arguments=command.arguments[index + 2 :], env=env)
                yield from find_invocations(list_commands(operands[1], parent), depth + 1)
                return
        elif match := re.fullmatch(r"(?s)([A-Za-z_]\w*)=(.*)", texts[index]):
            env[match[1]] = match[2]
        elif texts[max(index - 2, 0) : index] == ["env", "-u"]:
            env.pop(name, None)
        is_server = name in _SERVER_MODULES or (is_cli and operands[:1] == ["serve"])
        is_script = name == LEGACY_PROGRAM and "".join(operands).startswith("-")
        if is_server or is_script or (is_cli and operands == ["bench", "serve"]):
            wrappers = [n for n in names[:index][:1] if not _NEUTRAL_WRAPPERS.fullmatch(n)]
            if is_server and wrappers and not find_unknown_reason(wrappers[0]):
                notes.append(f"{wrappers[0]} is not applied. Add it to recipebench_engines.")
            start = index + (operands.index("serve") + 1 if is_cli else 0)
            inner_command = command._replace(arguments=command.arguments[start:], env=env)
            yield Invocation(is_server, inner_command, tuple(notes))
            return
    if texts[1:2] in ([], ["serve"], ["bench"]) and texts[0][:1] == texts[0][-1:] == "\0":
        require_known(texts[0], "the command", command.source_location)
    if any(re.search(r"vllm (bench )?serve [^\n]*--", text) for text in texts):
        raise InputError(
            f"{command.source_location}: a vllm command inside a quoted argument is not "
            "imported. Write it on a line of its own."
        )


def _unwrap_container(command: ShellCommand, start: int, depth: int) -> Iterator[Invocation]:
    """Unwrap `docker run`, whose options begin at the argument index `start`."""
    arguments, location = iter(command.arguments[start:]), command.source_location
    options = []
    for image, _ in arguments:
        if not image.startswith("-"):
            break
        name, equals, value = image.partition("=")
        if not (equals or _DOCKER_SWITCHES.fullmatch(name)):
            value = next(arguments, Argument("", location)).text
        options.append((name, value))
    else:
        return
    if any("vllm" in text for text, _ in command.arguments) and not _SERVER_IMAGE.search(image):
        require_known(image, "the image or an option of docker", location)
    env, entry_point, inner_arguments = {}, [], list(arguments)
    notes = ["The container is not used. To run vLLM in one, set recipebench_engines."]
    for name, value in options:
        variable, equals, text = value.partition("=")
        if name in ("-e", "--env") and (equals or variable in command.env):
            env[variable] = text if equals else command.env[variable]
        elif name == "--env-file":
            notes.append("docker's --env-file is not read. Add its variables to env.")
        elif name == "--entrypoint":
            entry_point = [value or "env"]
    volumes = [value.split(":") for name, value in options if name in ("-v", "--volume")]
    env = {name: _map_to_host(text, volumes) for name, text in env.items()}
    inner_arguments = [a._replace(text=_map_to_host(a.text, volumes)) for a in inner_arguments]
    has_program = [argument.text for argument in inner_arguments[:1]] in (["vllm"], ["bash"])
    if _SERVER_IMAGE.search(image) and inner_arguments and not (entry_point or has_program):
        entry_point = ["vllm"] if inner_arguments[0].text == "serve" else ["vllm", "serve"]
    if inner_arguments := [Argument(text, location) for text in entry_point] + inner_arguments:
        inner_command = command._replace(arguments=inner_arguments, env=env)
        for invocation in _unwrap_command(inner_command, depth + 1):
            yield invocation._replace(notes=(*notes, *invocation.notes))


def _map_to_host(text: str, volumes: list[list[str]]) -> str:
    """Replace a path in the container by the path of the host that is mounted there."""
    path = Path(re.sub(r"^-[\w-]+=", "", text))
    for host_path, container_path, *_ in (volume for volume in volumes if volume[1:]):
        if "/" in host_path and path.is_absolute() and path.is_relative_to(container_path):
            return text.replace(container_path.rstrip("/"), host_path.rstrip("/"), 1)
    return text
