"""The pytest-xdist scheduler for a test list."""

from collections.abc import Mapping
from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling


class LaunchGroupScheduling(LoadScopeScheduling):  # type: ignore[misc]
    """Assign each launch group to one worker. Leases prevent workers from sharing a device."""

    def __init__(
        self, config: pytest.Config, log: Any, scope_by_node_id: Mapping[str, str]
    ) -> None:
        config.option.loadscopereorder = False  # The items are already sorted by GPU count.
        super().__init__(config, log)
        self._scope_by_node_id = scope_by_node_id

    def _split_scope(self, nodeid: str) -> str:
        return self._scope_by_node_id.get(nodeid, nodeid)
