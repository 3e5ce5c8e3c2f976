"""Build a launch config for the build of an engine that this machine has."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import Distribution, distributions
from itertools import takewhile
from pathlib import Path

from harness.devices.machine import VISIBILITY_VARIABLES
from harness.engines.adapter import DIRECTORY_PLACEHOLDER, EngineAdapter, LaunchConfig, LaunchTarget
from harness.engines.commits import read_installed_commit
from harness.engines.registry import BUILTIN_ADAPTERS, get_adapter
from harness.errors import EngineError
from harness.planning.plan import Plan
from harness.sizing.prediction import convert_memory_fraction
from harness.spec.case import Build
from harness.spec.settings import Settings

_ENV_PLACEHOLDER = "<env>"
"""In a command prefix, it expands to `--env NAME` for each variable that a container needs."""
_INHERITED = (*VISIBILITY_VARIABLES.values(), "CUDA_DEVICE_ORDER", "HF_TOKEN", "PYTHONUNBUFFERED")
_NO_TELEMETRY_ENV = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_VERSION_TIMEOUT_S = 300
_ASSIGNMENT = re.compile(r"\w+=")
_SEARCH_PATH = re.compile(r"(PYTHON|LD_LIBRARY_)?PATH=.")


def build_launch_config(
    plan: Plan,
    settings: Settings,
    accelerator: str | None,
    build: Build | None = None,
    *,
    probe: bool = True,
) -> LaunchConfig:
    """With `probe=False`, nothing is run or read, so neither engine nor model must be installed."""
    adapter = get_adapter(plan.recipe.engine, settings)
    prefix = resolve_command_prefix(adapter, settings, build)
    # An invalid recipe is reported in preference to a missing engine.
    config = adapter.build_launch_config(plan, LaunchTarget(prefix, accelerator))
    if probe:
        prefix = _resolve_executable(adapter, prefix)
        package = _find_package(adapter, prefix)
        version, commit = (
            (package.version, read_installed_commit(package)) if package else (None, None)
        )
        commit = (build and build.commit) or commit
        if version is None and adapter.needs_version(plan, accelerator):
            version = _query_version(adapter, prefix, commit)
        fraction = convert_memory_fraction(plan, settings) if accelerator == "cuda" else None
        target = LaunchTarget(prefix, accelerator, version, fraction)
        config = replace(adapter.build_launch_config(plan, target), version=version, commit=commit)
    env = {**_NO_TELEMETRY_ENV, **config.env, **plan.recipe.env}
    return replace(config, command=_expand_env_placeholder(config.command, env), env=env)


def find_package_version(engine: str, settings: Settings) -> str | None:
    """Return the installed engine's version without running it, or None if that is impossible."""
    adapter = get_adapter(engine, settings)
    try:
        prefix = _resolve_executable(adapter, resolve_command_prefix(adapter, settings))
    except EngineError:
        return None
    return package.version if (package := _find_package(adapter, prefix)) else None


def resolve_command_prefix(
    adapter: EngineAdapter, settings: Settings, build: Build | None = None
) -> tuple[str, ...]:
    if not (prefix := build.command_prefix if build else settings.engines.get(adapter.name)):
        return adapter.default_command
    if prefix[1:][-1:] == ("serve",) and adapter.name in BUILTIN_ADAPTERS:
        prefix = prefix[:-1]  # These adapters add the subcommand.
    return resolve_command_paths(prefix, settings.root)


def resolve_command_paths(command: Sequence[str], root: Path) -> tuple[str, ...]:
    """Make the command's paths absolute, because a server runs in a temporary directory."""
    executable, *arguments = command

    def join_root(text: str) -> Path:
        return root / (Path(text).expanduser() if text.startswith("~/") else text)

    def resolve_argument(argument: str) -> str:
        flag, value = re.findall(r"(?s)^(--[\w-]+=)?(.*)", argument)[0]
        path = join_root(value)
        # Unlike Path's methods, these return False for an argument that is too long for a path.
        is_path = os.path.exists if value.startswith(("./", "../", "~/")) else os.path.isfile
        return f"{flag}{path}" if is_path(path) else argument

    def resolve_search_path(argument: str) -> str:
        name, _, value = argument.partition("=")
        paths = (str(join_root(path)) if path[:1] != "<" else path for path in value.split(":"))
        return f"{name}={':'.join(paths)}"

    variables = list(takewhile(_ASSIGNMENT.match, arguments)) if executable == "env" else []
    variables = [
        resolve_search_path(text) if _SEARCH_PATH.match(text) else text for text in variables
    ]
    executable = str(join_root(executable)) if "/" in executable else executable
    return executable, *variables, *map(resolve_argument, arguments[len(variables) :])


def _resolve_executable(adapter: EngineAdapter, prefix: Sequence[str]) -> tuple[str, ...]:
    name, *arguments = prefix
    # The second lookup covers a virtual environment that is not activated.
    path = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if path is None:
        raise EngineError(
            f"The {adapter.name} engine is missing: there is no executable {name!r}. "
            f"{adapter.install_hint} If it is installed elsewhere, name it in pytest's "
            f"configuration: recipebench_engines = {adapter.name} = /path/to/{Path(name).name}"
        )
    return str(Path(path).absolute()), *arguments


def _find_package(adapter: EngineAdapter, prefix: tuple[str, ...]) -> Distribution | None:
    """Read the metadata in the executable's environment. `vllm --version` imports all of vLLM."""
    executable = Path(prefix[0]).resolve()
    if not adapter.package_name or (executable.name, *prefix[1:]) != adapter.default_command:
        return None
    paths = [str(path) for path in executable.parent.parent.glob("lib/python*/*-packages")]
    packages = list(distributions(name=adapter.package_name, path=paths))
    return packages[0] if len({package.version for package in packages}) == 1 else None


@cache
def _query_version(
    adapter: EngineAdapter, prefix: tuple[str, ...], commit: str | None
) -> str | None:
    """`commit` is only part of the cache key: a new build may have replaced the executable."""

    def run_command(*arguments: str) -> str:
        command = (*_expand_env_placeholder(prefix, []), *arguments)
        with tempfile.TemporaryDirectory() as directory:
            try:
                return subprocess.run(
                    [argument.replace(DIRECTORY_PLACEHOLDER, directory) for argument in command],
                    env=os.environ | _NO_TELEMETRY_ENV,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                    timeout=_VERSION_TIMEOUT_S,
                ).stdout
            except (OSError, subprocess.TimeoutExpired):
                return ""  # The server start will fail too, and report the cause.

    return adapter.query_version(run_command)


def _expand_env_placeholder(command: Sequence[str], names: Iterable[str]) -> tuple[str, ...]:
    """Write only the names: the container runtime reads the values from its environment."""
    env_flags = [argument for name in (*names, *_INHERITED) for argument in ("--env", name)]
    expansions = (env_flags if argument == _ENV_PLACEHOLDER else [argument] for argument in command)
    return tuple(argument for expansion in expansions for argument in expansion)
