"""Group the cases that can share a server, so that they run consecutively."""

from collections.abc import Sequence
from contextlib import suppress

from harness.errors import RecipeBenchError
from harness.spec.case import Case, DeselectedCase, ListEntry
from harness.spec.settings import Settings

LaunchGroup = list[ListEntry]


def group_by_launch_config(
    entries: Sequence[ListEntry], settings: Settings, accelerator: str | None
) -> list[LaunchGroup]:
    """Return the groups in the order of their first entries."""
    from harness.preparation import prepare_case_offline  # `--collect-only` does not need it.

    groups: dict[str, LaunchGroup] = {}
    for entry in entries:
        key = entry.id
        # A shard that lost a GPU must compute the same groups as the other shards.
        case = entry.case if isinstance(entry, DeselectedCase) else entry
        if isinstance(case, Case) and not (case.is_isolated or case.url):
            with suppress(RecipeBenchError):  # The case reports the error when it runs.
                config = prepare_case_offline(case, settings, accelerator).launch_config
                key = repr((config.command, config.num_gpus, config.env, config.files))
        groups.setdefault(key, []).append(entry)
    return list(groups.values())


def get_gpu_count(group: LaunchGroup) -> int:
    return group[0].recipe.num_gpus if isinstance(group[0], Case) else 0
