"""The entries of a test list, as pytest items."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from harness.errors import RecipeBenchError
from harness.plugin.benchmark_adapter import has_benchmark_options, install_virtual_clock
from harness.plugin.session import ENTRY_KEY
from harness.spec.case import ListEntry


class PerfTest(pytest.Function):
    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class ListCollector(pytest.File):
    def __init__(
        self,
        *,
        list_entries: Callable[[], list[ListEntry]],
        test_function: Callable[..., None],
        **keywords: Any,
    ) -> None:
        super().__init__(**keywords)
        self._list_entries, self._test_function = list_entries, test_function

    def collect(self) -> list[PerfTest]:
        self.add_marker("perf")
        is_benchmarked = has_benchmark_options(self.config)
        gc.disable()  # These objects live for the whole session, so a collection frees none.
        try:
            return [self._create_item(entry, is_benchmarked) for entry in self._list_entries()]
        except (OSError, RecipeBenchError) as error:
            raise self.CollectError(str(error)) from None
        finally:
            gc.freeze()
            gc.enable()

    def _create_item(self, entry: ListEntry, is_benchmarked: bool) -> PerfTest:
        item = PerfTest.from_parent(self, name=entry.id, callobj=self._test_function)
        item.stash[ENTRY_KEY] = entry
        if is_benchmarked:
            install_virtual_clock(item)
        return item
