"""Translate a recipe's options to an engine's flags, and report each option not applied."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from harness.engines.adapter import LOOPBACK_HOST, PORT_PLACEHOLDER, LaunchTarget
from harness.errors import InputError
from harness.planning.effective_recipe import get_overriding_flags
from harness.planning.engine_flags import resolve_synonym
from harness.planning.plan import LIMIT_NAMES, Plan
from harness.spec.synonyms import FREE_FRACTION, flatten_options

Flags = dict[str, Any]
"""Values by flag name, without the leading dashes. None omits a flag."""

# The planner sets these, so they get a note only if the recipe configures them.
_PLANNER_OPTIONS = (*LIMIT_NAMES, "cuda_graph_config.enable_padding")
# The options that change what is measured, each with its neutral value.
_STRICT_OPTION_DEFAULTS: Mapping[str, Any] = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "context_parallel_size": 1,
    "moe_expert_parallel_size": 1,
    "moe_tensor_parallel_size": 1,
    "moe_cluster_parallel_size": 1,
    "enable_attention_dp": False,
    "dtype": "auto",
    "quantization": None,
    "quant_config": None,
    "kv_cache_config.dtype": "auto",
    "kv_cache_config.enable_block_reuse": False,
    "kv_cache_config.max_attention_window": None,
    "load_format": "auto",
    "revision": None,
    "model_kwargs": None,
    "speculative_config": None,
    "sparse_attention_config": None,
    "max_beam_width": 1,
    "enable_lora": False,
    "lora_config": None,
}
UNCONVERTED_UTILIZATION_REASON = (
    "its fraction is of the free memory, and only a run on a GPU with a model that can be sized "
    "converts between the two"
)


class UnsupportedOptionError(Exception):
    """Raised by a rule for a value that the engine has no flag for. The message says why."""


class NativeFlagRule(NamedTuple):
    """The rule for an option that only a native flag can express."""

    flag: str
    alternatives: tuple[str, ...] = ()


OptionRule = str | NativeFlagRule | Callable[[Any], Flags]
"""The flag that takes the option's value as it is, or a function from the value to flags."""


def build_choice_rule(flag: str, values: Mapping[Any, Any]) -> Callable[[Any], Flags]:
    """Return a rule that maps the keys of `values` to `flag`, and rejects any other value."""

    def translate_choice(value: Any) -> Flags:
        if value not in values:
            raise UnsupportedOptionError(f"it takes {', '.join(map(str, values))}")
        return {flag: values[value]}

    return translate_choice


def build_always_on_rule(reason: str) -> OptionRule:
    """Return the rule for a feature that the engine cannot disable."""

    return lambda is_enabled: {} if is_enabled else build_unsupported_rule(reason)(is_enabled)


def build_unsupported_rule(reason: str) -> Callable[[Any], Flags]:
    def reject_value(_: Any) -> Flags:
        raise UnsupportedOptionError(reason)

    return reject_value


def _get_configured_options(plan: Plan) -> dict[str, Any]:
    options = flatten_options(plan.options.dump_configured())
    top_level_first = sorted(options, key=lambda name: "." in name)
    return {name: options[name] for name in top_level_first if options[name] not in ({}, None)}


def _collect_requested_options(plan: Plan, accelerator: str | None) -> dict[str, Any]:
    """Return the values that the recipe and the plan request, by dotted option name."""
    recipe, graphs, options = plan.recipe, plan.graphs, _get_configured_options(plan)
    for key in ("batch_sizes", "max_batch_size", "strategy", "max_count"):  # Resolved in `graphs`.
        options.pop(f"cuda_graph_config.{key}", None)
    options |= plan.explicit_limits
    options["tensor_parallel_size"] = recipe.tensor_parallel_size
    if recipe.tensor_parallel_size == 1:
        options.pop("enable_attention_dp", None)
    if graphs is None:
        options.pop("cuda_graph_config.enable_padding", None)
        is_disabled = accelerator == "cuda" and plan.capabilities.applies_plan
        if is_disabled or recipe.llm_api_options.cuda_graph_config is None:
            options["cuda_graph_config"] = "off"
    elif graphs.is_explicit:
        options["cuda_graph_config.batch_sizes"] = list(graphs.sizes)
        options["cuda_graph_config.enable_padding"] = graphs.uses_padding
    overridden = get_overriding_flags(plan)
    return {
        name: value
        for name, value in options.items()
        if value is not None
        and value != _STRICT_OPTION_DEFAULTS.get(name)
        and resolve_synonym(name) not in overridden
    }


def apply_rules(
    plan: Plan,
    accelerator: str | None,
    rules: Mapping[str, OptionRule],
    native_flags: Flags,
    default_rule: OptionRule | None = None,
) -> tuple[Flags, list[str]]:
    """Return the flags, overridden by `native_flags`, and a note for each option not applied."""
    engine, configured = plan.recipe.engine, _get_configured_options(plan)
    flags: Flags = {}
    notes = []
    for option, value in _collect_requested_options(plan, accelerator).items():
        try:
            translated = _apply_rule(rules.get(option, default_rule), value, native_flags, engine)
        except UnsupportedOptionError as reason:
            if option in _STRICT_OPTION_DEFAULTS:
                raise InputError(
                    f"llm_api_options.{option} is {_format_value(value)}, which changes what is "
                    f"measured, and it cannot be applied on {engine}: {reason}. Change or remove "
                    "the option, or choose another engine.",
                    f"llm_api_options.{option}",
                ) from None
            if option in configured or option not in _PLANNER_OPTIONS:
                notes.append(f"{option} is not applied on {engine}: {reason}.")
            continue
        flags |= translated
        notes += [
            f"engine_options.{engine}.{flag} overrides {option}."
            for flag, flag_value in translated.items()
            if native_flags.get(flag, flag_value) != flag_value
        ]
    has_graph_options = any(option.startswith("cuda_graph_config.") for option in configured)
    if has_graph_options and accelerator != "cuda" and not plan.graphs:
        notes.append("cuda_graph_config is not applied: there is no CUDA device.")
    return flags | native_flags, notes


def parse_native_flags(plan: Plan, reserved_flags: Sequence[str] = ()) -> Flags:
    """Validate the recipe's `engine_options`, and return them by long flag name.

    `host`, `port` and `reserved_flags` are rejected: they change the server's address or model.
    """
    section = f"engine_options.{plan.recipe.engine}"
    for key, value in plan.recipe.engine_options.get(plan.recipe.engine, {}).items():
        if not re.fullmatch(r"-{0,2}[A-Za-z][\w.+-]*", key):
            reason = f"{key!r} is not a flag's name. Write each option as 'name: value'."
            raise InputError(f"{section}: {reason}", section)
        name, _ = plan.normalize_flag(key, value)
        if name.partition(".")[0] in ("host", "port", *reserved_flags):
            raise InputError(
                f"{section}.{key}: cannot be set. The engine serves scenario.model on a free port "
                f"of {LOOPBACK_HOST}. Remove it; to measure a server that you start yourself, pass "
                "--url.",
                f"{section}.{key}",
            )
    return plan.native_flags


def format_arguments(plan: Plan, flags: Flags) -> list[str]:
    arguments = []
    for name, value in flags.items():
        if value is True:
            arguments.append(f"--{name}")
        elif value is False:
            arguments += [f"--no-{name}"] if plan.capabilities.supports_negated_flags else []
        elif value is not None:
            # A dotted flag sets one field of a JSON object, so its list is one JSON argument.
            values = value if isinstance(value, list) and "." not in name else [value]
            arguments += [f"--{name}", *map(_format_value, values)]
    return arguments


def format_server_arguments(plan: Plan, flags: Flags) -> list[str]:
    """Append `--host` and `--port`. They come last, to override even an abbreviated flag."""
    return format_arguments(plan, flags | {"host": LOOPBACK_HOST, "port": PORT_PLACEHOLDER})


def check_world_size(plan: Plan, flags: Flags, parallel_flags: Sequence[str]) -> None:
    """Reject `engine_options` whose world size differs from the recipe's `num_gpus`."""
    sizes = {flag: str(flags[flag]) for flag in parallel_flags if flags.get(flag) is not None}
    world_size = math.prod(int(size) if size.isdecimal() else 0 for size in sizes.values())
    if world_size != plan.recipe.num_gpus:
        product = " times ".join(f"{flag} {size}" for flag, size in sizes.items()) or "one rank"
        section = f"engine_options.{plan.recipe.engine}"
        reason = f"{product} does not equal scenario.num_gpus={plan.recipe.num_gpus}"
        raise InputError(f"{section}: {reason}. Change one of them.", section)


def _apply_rule(rule: OptionRule | None, value: Any, native_flags: Flags, engine: str) -> Flags:
    if rule is None:
        raise UnsupportedOptionError(
            f"there is no translation for it. If {engine} has an equivalent flag, set that under "
            f"engine_options.{engine}"
        )
    if isinstance(rule, str):
        return {rule: value}
    if not isinstance(rule, NativeFlagRule):
        return rule(value)
    if not any(name.partition(".")[0] in (rule.flag, *rule.alternatives) for name in native_flags):
        raise UnsupportedOptionError(f"it requires {rule.flag} under engine_options.{engine}")
    return {}


def _format_value(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)


def build_memory_rules(
    flag: str, target: LaunchTarget, *, uses_total_memory: bool
) -> dict[str, OptionRule]:
    """Return the rules for both memory fractions. `uses_total_memory` is the base of `flag`."""

    def convert_utilization(utilization: float) -> Flags:
        if uses_total_memory or target.memory_fraction:
            return {flag: target.memory_fraction or utilization}
        raise UnsupportedOptionError(UNCONVERTED_UTILIZATION_REASON)

    return {
        FREE_FRACTION: lambda fraction: {flag: target.memory_fraction or fraction},
        "gpu_memory_utilization": convert_utilization,
    }


def describe_memory_conversion(
    plan: Plan, target: LaunchTarget, flag: str, *, has_other_base: bool = False
) -> list[str]:
    """Return a note if `flag` receives a converted fraction, or one that has another base."""
    option = "gpu_memory_utilization" if plan.utilization else FREE_FRACTION
    fraction = plan.utilization or plan.free_memory_fraction
    if not fraction or FREE_FRACTION in plan.flag_values:
        return []
    if target.memory_fraction:
        return [
            f"{option} {fraction:g} is passed as {flag} {target.memory_fraction:g}, converted for "
            "this GPU and limited to what the engine can spare."
        ]
    if has_other_base:
        return [
            f"{option} {fraction:g} is passed as {flag} {fraction:g}, which has another base. A "
            "run on a GPU converts it, if the model can be sized."
        ]
    return []


def check_moe_tensor_parallel(plan: Plan, size: int) -> Flags:
    """Check `moe_tensor_parallel_size` for an engine that derives it from the other sizes."""
    if size * plan.options.moe_expert_parallel_size != plan.recipe.tensor_parallel_size:
        raise UnsupportedOptionError("it must be tensor_parallel_size / moe_expert_parallel_size")
    return {}
