"""The `recipebench` fixture."""

from collections import Counter
from dataclasses import replace
from typing import Any

import pytest

from harness.api import MEASUREMENT_LOCK, CaseResult, RecipeArgument, build_api_case
from harness.plugin.session import RunSession


class RecipeBench:
    def __init__(self, session: RunSession, item: pytest.Item) -> None:
        self._session, self._item = session, item
        self._id_counts: Counter[str] = Counter()

    def measure_recipe(
        self,
        recipe: RecipeArgument,
        *,
        url: str | None = None,
        name: str | None = None,
        **overrides: Any,
    ) -> CaseResult:
        """Like `harness.api.measure_recipe`, with the run and the servers of the pytest session."""
        session = self._session
        case = build_api_case(
            recipe,
            overrides,
            session.settings,
            url=url or session.url,
            name=name,
            flags=session.flags,
        )
        with MEASUREMENT_LOCK:
            # The id must be unique in the run, and independent of which other tests are selected.
            self._id_counts[case.id] += 1
            suffix = f"-{count}" if (count := self._id_counts[case.id]) > 1 else ""
            case_id, unredacted_id = (
                f"{self._item.nodeid}::{text}{suffix}"
                for text in (case.id, case.unredacted_id or case.id)
            )
            case = replace(case, id=case_id, unredacted_id=unredacted_id)
            result = session.run_entry(case, self._item)
            return CaseResult.from_stored(result, session.open_context().run)
