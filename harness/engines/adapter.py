"""The interface of an engine adapter. It is public: see docs/custom-engines.md."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from harness.engines.endpoint import ApiDialect
from harness.planning.capabilities import EngineCapabilities
from harness.planning.plan import Plan
from harness.redaction.commands import redact_arguments
from harness.redaction.text import Redactor
from harness.spec.recipe import Recipe

LOOPBACK_HOST = "127.0.0.1"
# These are replaced in a launch config's command and environment when its server starts.
PORT_PLACEHOLDER = "<port>"
DIRECTORY_PLACEHOLDER = "<folder>"
"""The server's temporary working directory, which contains the launch config's files."""
TRACE_DIRECTORY = f"{DIRECTORY_PLACEHOLDER}/traces"
"""Where a profiled server writes its Chrome traces, as `*.json` or `*.json.gz`."""

BodyFetcher = Callable[[str], str | None]
"""Sends GET for a path to the server. Returns the body, or None unless the status is 200."""
StatusFetcher = Callable[[str], int | None]
"""Sends GET for a path to the server. Returns the status, or None if there is no response."""
CommandRunner = Callable[..., str]
"""Runs the engine's command prefix with the arguments, and returns its output."""


@dataclass(frozen=True)
class LaunchConfig:
    """How to start a server. Cases with equal configs share one."""

    engine: str
    command: tuple[str, ...]
    num_gpus: int
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """Contents by file name."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """The options that were not applied, each with the reason."""
    version: str | None = field(default=None, compare=False)
    """The installed version, which is recorded if the server does not report one."""
    commit: str | None = field(default=None, compare=False)
    """The commit of a package that was installed from version control."""

    @property
    def flags(self) -> dict[str, str]:
        """Every pair of arguments that can be read as `-NAME VALUE` or `NAME=VALUE`."""
        pairs = {name: value for name, value in pairwise(self.command) if name.startswith("-")}
        return pairs | dict(argument.split("=", 1) for argument in self.command if "=" in argument)

    def redact_command(self, recipe: Recipe) -> list[str]:
        return list(redact_arguments(self.command, recipe.build_allow_list()))

    def build_redactor(self, recipe: Recipe) -> Redactor:
        """Also redact the secrets of the command prefix, such as `docker run -e NAME=...`."""
        allow_list = recipe.build_allow_list()
        list(redact_arguments(self.command, allow_list))
        return Redactor(allow_list.hidden_values, {**self.env, **self.flags})


@dataclass(frozen=True)
class ReportedConfig:
    """The configuration that a running server reports through its API or log."""

    version: str | None = None
    properties: Mapping[str, Any] = field(default_factory=dict)
    """Stored as `engine_info.facts`. These are compared with the plan: max_seq_len,
    max_batch_size, max_num_tokens, kv_cache_tokens, prefix_caching, cuda_graph_batch_sizes."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Values by metric name, such as shape_warmup_s."""
    commit: str | None = None


@dataclass(frozen=True)
class LaunchTarget:
    """The build and the device that a launch config is for."""

    command_prefix: tuple[str, ...]
    accelerator: str | None = "cuda"
    """`cuda`, `hpu`, or None for the CPU."""
    version: str | None = None
    """None means the newest version that the adapter supports."""
    memory_fraction: float | None = None
    """The recipe's memory fraction, converted for the engine's flag; None if not converted."""


@dataclass(frozen=True)
class ProfileWindow:
    """The steps to record, counted from `POST /start_profile`."""

    skipped_step_count: int
    step_count: int


@dataclass(frozen=True)
class ProfilerConfig:
    """How to make a server's torch profiler record a window into `TRACE_DIRECTORY`."""

    step_pattern: str = r"step\[(?:(?P<decode>DECODE|VERIFY)|EXTEND|MIXED) .*\]"
    """Matches the whole name of the `record_function` that each step has once. The group `decode`
    matches in a step without prefill."""
    arguments: tuple[str, ...] = ()
    """Appended to the launch command."""
    start_body: Mapping[str, Any] = field(default_factory=dict)
    """The JSON body of `POST /start_profile`. `DIRECTORY_PLACEHOLDER` is replaced in its values."""


class EngineAdapter(ABC):
    name: str
    default_command: tuple[str, ...]
    """The command prefix, unless `recipebench_engines` sets one."""
    install_hint = "Check its installation."
    dialect = ApiDialect()
    capabilities = EngineCapabilities()
    package_name: str | None = None
    """The Python distribution that installs `default_command`, if flags depend on its version."""
    model_owner: str | None = None
    """The `owned_by` value in /v1/models, which identifies an external server."""
    reads_model_name = False
    """Whether requests name the model as /v1/models does, instead of as `scenario.model`."""

    @abstractmethod
    def build_launch_config(self, plan: Plan, target: LaunchTarget) -> LaunchConfig:
        """Have no side effects. Raise InputError for an option that the engine cannot apply."""

    def read_reported_config(self, fetch: BodyFetcher, log: str) -> ReportedConfig:
        """Query a healthy server. `log` is empty for an external server."""
        version = fetch_json(fetch, "/version").get("version")
        return ReportedConfig(version if isinstance(version, str) else None)

    def is_healthy(self, fetch_status: StatusFetcher) -> bool:
        return fetch_status("/health") == 200

    def matches_server(self, model_cards: Sequence[Mapping[str, Any]], fetch: BodyFetcher) -> bool:
        """Return whether an external server with these /v1/models entries runs this engine."""
        return any(self.model_owner == (card.get("owned_by") or "") for card in model_cards)

    def needs_version(self, plan: Plan, accelerator: str | None) -> bool:
        """Return whether this plan's flags depend on the engine version."""
        return self.package_name is not None

    def query_version(self, run_command: CommandRunner) -> str | None:
        """Return the engine version, or None. Called only if `package_name` has no metadata."""
        return None

    def build_cache_bypass_fields(self, recipe: Recipe) -> Mapping[str, Any] | None:
        """Return request fields that bypass earlier prefix cache entries, if the engine has any."""
        return None

    def prepare_launch(self, plan: Plan) -> None:  # noqa: B027
        """Do slow work, such as a model conversion, before devices are leased."""

    def find_log_errors(self, log: str) -> list[str]:
        """Return a message for each event in `log` that invalidates a measurement."""
        return []

    def configure_profiler(self, window: ProfileWindow) -> ProfilerConfig | None:
        """Return None unless the engine serves `POST /start_profile` and `POST /stop_profile`."""
        return None

    @property
    def has_profiler(self) -> bool:
        return self.configure_profiler(ProfileWindow(0, 1)) is not None


def fetch_json(fetch: BodyFetcher, path: str) -> dict[str, Any]:
    """Return the response's JSON object, or {} if it is anything else."""
    try:
        data = json.loads(fetch(path) or "")
    except ValueError:
        return {}
    return data if isinstance(data, dict) else {}


def fetch_model_cards(fetch: BodyFetcher) -> list[dict[str, Any]]:
    return parse_model_cards(fetch("/v1/models") or "")


def parse_model_cards(body: str | bytes) -> list[dict[str, Any]]:
    try:
        data = json.loads(body)
    except ValueError:
        return []
    cards = data.get("data") if isinstance(data, dict) else data  # Some gateways omit the object.
    if not isinstance(cards, list):
        return []
    return [card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)]


def parse_last_match(pattern: str, text: str, parse: Callable[[str], Any] = int) -> Any:
    """Return the parsed group of the last match of `pattern`, or None if there is no match."""
    matches = re.findall(pattern, text)
    return parse(matches[-1]) if matches else None


def drop_none_values(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
