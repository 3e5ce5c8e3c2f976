"""A variant: one side of a comparison, as a build or a URL, and overrides of the recipe."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

from harness.engines.adapter import PORT_PLACEHOLDER
from harness.engines.adapters.custom import CustomAdapter
from harness.engines.launch import resolve_command_paths
from harness.engines.registry import get_adapter
from harness.engines.server_url import parse_server_url, set_server_url
from harness.errors import InputError
from harness.input_validation import validate_entries
from harness.redaction.commands import is_url, redact_arguments
from harness.redaction.text import HIDDEN
from harness.redaction.values import AllowList
from harness.spec.case import Build, Case, Pairing
from harness.spec.document import Node
from harness.spec.layers import apply_overrides, parse_assignments
from harness.spec.recipe import SETUP_SECTIONS
from harness.spec.settings import Settings


@dataclass(frozen=True)
class Variant:
    """Without `build` and `url`, it runs the engine's configured command."""

    flag: str
    """The option that defines it, for messages."""
    build: Build | None = None
    url: str | None = None
    overrides: Mapping[str, Node] = field(default_factory=dict)
    options: tuple[tuple[str, str], ...] = ()
    """The flags of `ab` that define it, with their unredacted values."""

    @classmethod
    def from_options(cls, flag: str, target: str | None, assignments: Sequence[str]) -> Self:
        """`target` is the value of `flag`: a command prefix or a URL."""
        overrides = parse_assignments(assignments, f"{flag}-set")
        ab_flag = flag.replace("perf-", "")
        options = [(ab_flag, target)] if target else []
        options += [(f"{ab_flag}-set", assignment) for assignment in assignments]
        variant = cls(flag, overrides=overrides, options=tuple(options))
        if target is None:
            return variant
        if is_url(target):
            parse_server_url(target)
            for key in overrides:
                if key.partition(".")[0] in ("engine", *SETUP_SECTIONS):
                    raise InputError(f"{flag}-set {key}: cannot change the server at a URL.")
            return replace(variant, url=target)
        prefix = resolve_command_paths(split_command(target, flag), Path.cwd())
        return replace(variant, build=Build(prefix))

    def format_label(self, public_names: Sequence[str]) -> str:
        values = self.redact_options(public_names)[1::2]
        return ", ".join(values) or "the recipe's engine"

    def redact_options(self, public_names: Sequence[str]) -> list[str]:
        arguments = ["recipebench", *chain.from_iterable(self.options)]
        return list(redact_arguments(arguments, AllowList(public_names)))[1:]

    def apply_to_case(self, case: Case, settings: Settings) -> Case:
        """Raise InputError if the variant does not fit `case`."""
        if self.overrides:
            case = apply_overrides(case, self.overrides, settings)
        case = set_server_url(replace(case, build=self.build), self.url)
        validate_entries([case], settings)
        if self.build:
            check_command_prefix(self.build.command_prefix, self.flag, case, settings)
        return case


class VariantPair(NamedTuple):
    baseline: Variant
    candidate: Variant

    @property
    def is_defined(self) -> bool:
        return any(variant.options for variant in self)

    def pair_case(self, case: Case, settings: Settings, max_pair_count: int) -> Case:
        """Return the candidate's case, with its `pairing`."""
        baseline, candidate = (variant.apply_to_case(case, settings) for variant in self)
        names = case.recipe.public_names
        options = [*self.baseline.redact_options(names), *self.candidate.redact_options(names)]
        labels = self.baseline.format_label(names), self.candidate.format_label(names)
        arguments = f"{case.recipe_arguments} {shlex.join(options)}"
        has_profiler = all(
            not side.url and get_adapter(side.recipe.engine, settings).has_profiler
            for side in (baseline, candidate)
        )
        pairing = Pairing(baseline, labels, max_pair_count, arguments, has_profiler)
        return replace(candidate, pairing=pairing)

    def check_engines(self, cases: Sequence[Case]) -> None:
        """Raise InputError if a command prefix would start the cases of several engines."""
        baselines = [case.pairing.baseline for case in cases if case.pairing]
        for variant, side_cases in zip(self, (baselines, cases), strict=True):
            engines = sorted({case.recipe.engine for case in side_cases})
            if variant.build and len(engines) > 1:
                raise InputError(
                    f"{variant.flag} is the command of one engine, but the cases are for "
                    f"{', '.join(engines)}. Pass --engine, or select the cases with -k."
                )


def check_command_prefix(prefix: Sequence[str], flag: str, case: Case, settings: Settings) -> None:
    is_custom = isinstance(get_adapter(case.recipe.engine, settings), CustomAdapter)
    if is_custom and PORT_PLACEHOLDER not in "".join(prefix):
        raise InputError(
            f"{flag}: {case.recipe.engine} is a custom engine, so give its whole command, "
            f"with {PORT_PLACEHOLDER}."
        )


def reject_redacted_command(text: str, flag: str) -> None:
    """A command copied from a report would pass the placeholder as a value."""
    if HIDDEN in text:
        raise InputError(f"{flag}: contains the redaction placeholder {HIDDEN}. Write its value.")


def split_command(text: str, flag: str) -> list[str]:
    """Split as a shell does. Leading `NAME=VALUE` arguments are passed to `env`."""
    try:
        arguments = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{flag}: cannot parse the command: {error}.") from None
    reject_redacted_command(text, flag)
    if not arguments:
        raise InputError(f"{flag}: is empty. Give the command that starts the engine.")
    name, equals, _ = arguments[0].partition("=")
    return ["env", *arguments] if equals and name.isidentifier() else arguments
