"""Read the `llm_api_options` that the flags under `engine_options` override."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import ValidationError

from harness.errors import InputError
from harness.planning.capabilities import EngineCapabilities
from harness.spec.options import EngineOptions
from harness.spec.recipe import Recipe
from harness.spec.synonyms import (
    GRAPH_CONFIG,
    SYNONYMS,
    flatten_options,
    keep_value,
    nest_options,
    parse_boolean,
)

DRAFT_TOKENS = "speculative_config.max_draft_len"


class FlagValue(NamedTuple):
    field: str
    """The recipe's field: `engine_options.ENGINE.FLAG`."""
    name: str
    """The option or synonym whose unit `value` has."""
    value: Any
    """None if the engine chooses. For `cuda_graph_config`, None disables graphs."""


FlagValues = dict[str, FlagValue]
FlagReader = Callable[[Any], dict[str, Any]]
"""Maps a flag's value to values of `llm_api_options`, by dotted name or synonym."""


@dataclass(frozen=True)
class PlanInputs:
    """A recipe, interpreted with the capabilities of its engine."""

    recipe: Recipe
    capabilities: EngineCapabilities

    @property
    def options(self) -> EngineOptions:
        return self.recipe.llm_api_options

    @property
    def native_flags(self) -> dict[str, Any]:
        """The `engine_options` of the recipe's engine, by normalized flag name."""
        flags = self.recipe.engine_options.get(self.recipe.engine, {})
        return dict(self.normalize_flag(key, value) for key, value in flags.items())

    @cached_property
    def flag_values(self) -> FlagValues:
        """The validated values that `engine_options` set, by dotted option name."""
        flag_values: FlagValues = {}
        for key, tree in self.recipe.engine_options.get(self.recipe.engine, {}).items():
            field = f"engine_options.{self.recipe.engine}.{key}"
            for flag, value in _iterate_leaves(*self.normalize_flag(key, tree)):
                if reader := self.capabilities.flag_readers.get(flag.replace("_", "-")):
                    flag_values |= _read_flag(reader, field, value)
        if self.capabilities.adjust_flag_values:
            self.capabilities.adjust_flag_values(self, flag_values)
        return flag_values

    @property
    def uses_chunked_prefill(self) -> bool:
        is_enabled = self.options.enable_chunked_prefill
        return self.capabilities.chunks_prompts_by_default if is_enabled is None else is_enabled

    @cached_property
    def tokens_per_request(self) -> int:
        """The tokens of one request in a decode step: one, plus the draft tokens."""
        speculation = self.options.speculative_config or {}
        keys = ("max_draft_len", "num_nextn_predict_layers", "num_speculative_tokens")
        counts = {f"llm_api_options.speculative_config.{key}": speculation.get(key) for key in keys}
        if flag := self.flag_values.get(DRAFT_TOKENS):
            counts = {flag.field: flag.value}
        for field, count in counts.items():
            if count is not None:
                if type(count) is not int or count < 0:
                    message = f"{field}: {count!r} should be a non-negative integer token count."
                    raise InputError(message, field)
                return 1 + count
        return 1

    def get_field_path(self, option: str) -> str:
        """Return the recipe field that a user must change in order to change `option`."""
        flag = self.flag_values.get(option)
        return flag.field if flag else f"llm_api_options.{option}"

    def normalize_flag(self, key: str, value: Any) -> tuple[str, Any]:
        """Return the long flag name without leading dashes or `no-`, and the matching value."""
        name, dot, subkey = key.lstrip("-").partition(".")
        name = name.replace("_", "-")
        name = self.capabilities.flag_aliases.get(name, name)
        is_negatable = self.capabilities.supports_negated_flags and isinstance(value, bool)
        # `host` takes an address, so `no-host` is a separate flag and negates nothing.
        if is_negatable and re.match(r"no-(?!host$)", name):
            name, value = name.removeprefix("no-"), not value
        return name + dot + subkey, value


def make_reader(name: str, convert: Callable[[Any], Any] = keep_value) -> FlagReader:
    return lambda value: {name: convert(value)}


def make_identity_readers(*options: str) -> dict[str, FlagReader]:
    return {option.replace("_", "-"): make_reader(option) for option in options}


def make_graph_disable_reader(*values: Any) -> FlagReader:
    return lambda value: {GRAPH_CONFIG: None} if value in values else {}


def to_list(value: Any) -> Any:
    return value if isinstance(value, list | None) else [value]


def parse_default_true(value: Any) -> bool:
    """Parse a flag that defaults to true. null omits the flag, which selects that default."""
    return value is None or parse_boolean(value)


def parse_json_value(value: Any) -> Any:
    """Decode a string that holds a JSON object or array. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def resolve_synonym(name: str) -> str:
    return SYNONYMS[name].option if name in SYNONYMS else name


def validate_option(name: str, value: Any) -> Any:
    if value is None or name.startswith("speculative_config."):
        return value
    # With pipeline parallelism, max_num_seqs is not merged into max_batch_size.
    options = nest_options({name: value, "pipeline_parallel_size": 2})
    return flatten_options(EngineOptions.model_validate(options).dump_configured())[name]


def _read_flag(reader: FlagReader, field: str, value: Any) -> FlagValues:
    try:
        return {
            resolve_synonym(name): FlagValue(field, name, validate_option(name, converted))
            for name, converted in reader(value).items()
        }
    except ValueError as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        rule = str(reason).removeprefix("Input ").removeprefix("Value error, ")
        raise InputError(f"{field}: {rule} (found {value!r:.60}).", field) from None


def _iterate_leaves(flag: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value := parse_json_value(value), dict):
        for key, item in value.items():
            yield from _iterate_leaves(f"{flag}.{key}", item)
    else:
        yield flag, value
