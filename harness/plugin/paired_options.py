"""The options that turn a list session into a paired comparison."""

from collections.abc import Sequence

import pytest

from harness.errors import InputError
from harness.orchestration.variants import Variant, VariantPair
from harness.spec.benchmark import DEFAULT_MAX_PAIRS, MAX_PAIRS, MIN_PAIRS
from harness.spec.case import Case, ListEntry
from harness.spec.settings import Settings


class PairedOptions:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        for name in ("--perf-url", "--perf-history"):
            if config.getoption(name):
                raise InputError(f"{name} cannot be used with --perf-baseline or --perf-candidate.")
        variants = (
            Variant.from_options(flag, config.getoption(flag), config.getoption(f"{flag}-set"))
            for flag in ("--perf-baseline", "--perf-candidate")
        )
        self._variants, self._settings = VariantPair(*variants), settings
        self.url = self._variants.baseline.url or self._variants.candidate.url
        count = config.getoption("perf_max_pairs")
        self._max_pair_count: int = DEFAULT_MAX_PAIRS if count is None else count
        if not MIN_PAIRS <= self._max_pair_count <= MAX_PAIRS:
            raise InputError(f"--perf-max-pairs {count}: should be {MIN_PAIRS} to {MAX_PAIRS}.")

    def pair_entries(self, entries: Sequence[ListEntry]) -> list[ListEntry]:
        return [
            self._variants.pair_case(entry, self._settings, self._max_pair_count)
            if isinstance(entry, Case)
            else entry
            for entry in entries
        ]

    def check_selection(self, entries: Sequence[ListEntry]) -> None:
        self._variants.check_engines([entry for entry in entries if isinstance(entry, Case)])
