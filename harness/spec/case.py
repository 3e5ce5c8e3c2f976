"""A case: one recipe with the overrides of a list entry or a command line."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import InputError, RecipeBenchError
from harness.redaction.commands import format_variable_override, redact_url
from harness.redaction.values import AllowList
from harness.spec.document import format_override_value
from harness.spec.recipe import SETUP_SECTIONS, Recipe

COMMAND_LINE, API_ARGUMENT = "flag", "measure_recipe()"
_FLAG_LOCATIONS = (COMMAND_LINE, API_ARGUMENT)
_TIMEOUT_KEY = "benchmark.timeouts.case_s"


def format_location(source_location: str) -> str:
    """Return `source_location` as the prefix of an error message."""
    return "Command line" if source_location == COMMAND_LINE else source_location


class ReproducedResult(NamedTuple):
    """The result that a case measures again. Only `started` is set if the history lacks it."""

    started: datetime
    series: str = ""
    workload: str = ""
    engine: str = ""
    is_node_shared: bool | None = None
    is_experiment: bool | None = None


class Build(NamedTuple):
    """A command prefix that replaces the engine's configured one."""

    command_prefix: tuple[str, ...]
    commit: str | None = None


class Pairing(NamedTuple):
    """What a case is compared with, instead of its history."""

    baseline: "Case"
    labels: tuple[str, str]
    """Of the baseline and the candidate."""
    max_pair_count: int
    arguments: str = ""
    """The redacted shell arguments that select both sides in `ab` and `profile`."""
    has_profiler: bool = False


@dataclass(frozen=True)
class Case:
    id: str
    recipe: Recipe
    source: str | None = None
    """The recipe's name or path; None if the overrides define the whole recipe."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The values set by the list and the flags, by dotted field, such as `scenario.target_isl`."""
    source_locations: Mapping[str, str] = field(default_factory=dict)
    """`file:line` or COMMAND_LINE for each dotted field. Any other field has its default."""
    url: str | None = None
    """Measure this server instead of launching one."""
    expected_failure: str | None = None
    """The XFAIL reason. If set, a failure of this case does not fail the run."""
    is_isolated: bool = False
    """Whether it needs a server that no other case uses."""
    source_arguments: tuple[str, ...] = ()
    """The arguments that select the file that overrides came from: a test list or options file."""
    unredacted_id: str = field(default="", repr=False, compare=False)
    """The id with its hidden values, for the series key only. Empty means `id`."""
    reproduced: ReproducedResult | None = None
    build: Build | None = None
    pairing: Pairing | None = None

    @property
    def has_engine_flags(self) -> bool:
        """Whether a flag changed the engine configuration, which makes the run an experiment."""
        if self.reproduced and self.reproduced.is_experiment is not None:
            return self.reproduced.is_experiment  # A mapping's fields are reproduced by flags.
        return any(
            location in _FLAG_LOCATIONS and name.partition(".")[0] in SETUP_SECTIONS
            for name, location in self.source_locations.items()
        )

    @property
    def reproduce_command(self) -> str:
        """A shell command that measures this case again and contains no hidden value."""
        if self.pairing:
            return f"recipebench ab {self.pairing.arguments}"
        url_option = f" --url {shlex.quote(redact_url(self.url))}" if self.url else ""
        return f"recipebench {self.recipe.benchmark.mode} {self._format_arguments()}{url_option}"

    @property
    def recipe_arguments(self) -> str:
        """The redacted shell arguments that select this case in a command without a mode."""
        mode = self.overrides.get("benchmark.mode")
        has_mode_flag = mode and not self._is_from_source_file("benchmark.mode")
        return self._format_arguments() + (f" --set benchmark.mode={mode}" if has_mode_flag else "")

    def _format_arguments(self) -> str:
        allow_list = AllowList(self.recipe.public_names)
        source: tuple[str, ...] = ("--recipe", self.source) if self.source else ()
        # As flags, a file's values would make the case an experiment with another id.
        file_keys = [key for key in self.overrides if self._is_from_source_file(key)]
        if self.source_arguments and (file_keys or self.id != Path(self.source or "").stem):
            source = self.source_arguments
        options = []
        for key, value in self.overrides.items():
            if key == "benchmark.mode" or key in file_keys:
                continue
            if allow_list.redact((key,), value) == value:
                options += ["--set", shlex.quote(f"{key}={format_override_value(key, value)}")]
            else:
                options += ["--set", format_variable_override(key)]
        return " ".join([*map(shlex.quote, source), *options])

    def _is_from_source_file(self, key: str) -> bool:
        """The timeout may come from a waives file, which `source_arguments` do not select."""
        is_flag = self.source_locations.get(key, COMMAND_LINE) == COMMAND_LINE
        return bool(self.source_arguments) and not is_flag and key != _TIMEOUT_KEY

    def add_source_location(self, error: RecipeBenchError) -> str:
        """Return the message of `error`, prefixed with the location that set its `field_path`."""
        if isinstance(error, InputError) and (path := error.field_path):
            for name, source_location in self.source_locations.items():
                if f"{name}.".startswith(f"{path}.") or path.startswith(f"{name}."):
                    return f"{format_location(source_location)}: {error}"
        return str(error)


@dataclass(frozen=True)
class SkippedCase:
    """A list entry that is not run."""

    id: str
    reason: str
    is_waived: bool = False
    unredacted_id: str = field(default="", repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class DeselectedCase(SkippedCase):
    """A case that its list would select on a machine with other accelerators."""

    case: Case


ListEntry = Case | SkippedCase
