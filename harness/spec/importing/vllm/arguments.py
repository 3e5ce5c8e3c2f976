"""Group a command's arguments into flags, as vLLM's `FlexibleArgumentParser` does."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from harness.errors import InputError
from harness.redaction.names import is_credential
from harness.redaction.text import redact_patterns
from harness.spec.data_limits import MAX_DEPTH
from harness.spec.importing.shell.evaluation import Argument, ShellCommand
from harness.spec.importing.shell.unknown import find_unknown_reason, require_known
from harness.spec.section import MAX_TOKENS
from harness.spec.vllm_names import FLAG_ALIASES

T = TypeVar("T")
POSITIONAL = ""
"""The name of the `Flag` that holds the arguments before the first flag."""
COUNT = "a positive integer"
_FLAG = re.compile(r"(?s)--?([A-Za-z][\w-]*)(\.[\w.-]+\+?)?(?:=(.*))?")
_TYPOGRAPHIC_CHARACTERS = tuple("\u2013\u2014\u2018\u2019\u201c\u201d")


class UnsupportedCommandError(Exception):
    """The command is valid, but no recipe is equivalent. The message is the reason."""


class Flag(NamedTuple):
    name: str
    """The long name without leading dashes, and any dotted key."""
    values: list[str]
    source_location: str

    def raise_error(self, message: str) -> NoReturn:
        raise InputError(f"{self.source_location}: --{self.name} {message}")

    def get_known_values(self) -> list[str]:
        description = f"the argument after --{self.name}" if self.name else "the first argument"
        return [require_known(value, description, self.source_location) for value in self.values]

    def require_known_tail(self) -> None:
        """Check an unused flag, because an unknown argument after its value may hold more flags."""
        self._replace(values=self.values[1:]).get_known_values()

    def parse_value(self, convert: Callable[[str], T], expected: str) -> T:
        """Return the flag's only value. `convert` raises ValueError if it is not `expected`."""
        if len(values := self.get_known_values()) != 1:
            self.raise_error(f"takes one value, not {len(values)}. Check its quotes.")
        try:
            return convert(values[0])
        except ValueError:
            found = "" if "{" in values[0] else f", not {redact_patterns(values[0])!r:.60}"
            self.raise_error(f"should be {expected}{found}.")


def parse_flags(arguments: Iterable[Argument], known_names: Collection[str]) -> list[Flag]:
    """Return `POSITIONAL`, then the flags. Abbreviations of `known_names` are resolved."""
    flags: list[Flag] = []
    for text, location in arguments:
        flags = flags or [Flag(POSITIONAL, [], location)]
        if text.startswith(_TYPOGRAPHIC_CHARACTERS):
            raise InputError(f"{location}: replace the typographic {text[0]} by its ASCII form.")
        if text.startswith("--"):
            require_known(text.partition("=")[0], "a flag's name", location)
        if match := _FLAG.fullmatch(re.sub(r"^-O(?=[^.=])", "-O=", text)):
            name = _resolve_name(match[1].replace("_", "-"), known_names) + (match[2] or "")
            flags.append(Flag(name, [] if match[3] is None else [match[3]], location))
        else:
            flags[-1].values.append(text)
    return flags


def _resolve_name(name: str, known_names: Collection[str]) -> str:
    if (name := FLAG_ALIASES.get(name, name)) in known_names:
        return name
    matches = [known_name for known_name in known_names if known_name.startswith(name)]
    return matches[0] if len(matches) == 1 else name


def parse_count(text: str) -> int:
    if not 1 <= (count := int(text)) <= MAX_TOKENS:
        raise ValueError("out of range")
    return count


def parse_json(text: str) -> Any:
    """Parse JSON that a recipe can hold, or raise ValueError."""
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", text))
    if max(depths, default=0) > MAX_DEPTH // 2:
        raise ValueError("nested too deeply")
    return json.loads(text)


def parse_json_object(text: str) -> dict[str, Any]:
    if not isinstance(data := parse_json(text), dict):
        raise ValueError("not an object")
    return data


def has_secret(name: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(has_secret(f"{name}.{key}", item) for key, item in value.items())
    if isinstance(value, list):
        return any(has_secret(name, item) for item in value)
    if isinstance(value, bool | None):
        return False
    return is_credential(name) or redact_patterns(str(value)) != str(value)


def find_local_path(name: str, command: ShellCommand) -> Path | None:
    """Return the absolute path of `name` in the command's directory or the working directory."""
    paths = [directory / name for directory in (command.directory, Path.cwd())] if name else []
    readable_paths = (path for path in paths if not find_unknown_reason(str(path)))
    return next((path.resolve() for path in readable_paths if os.access(path, os.F_OK)), None)
