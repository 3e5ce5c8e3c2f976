"""Comparison of engine version strings."""

import re


def is_older_version(version: str | None, *release: int) -> bool:
    """Return whether `version` precedes `release`.

    None stands for the newest version, and a string without digits for the oldest.
    """
    if version is None:
        return False
    return tuple(int(part) for part in re.findall(r"\d+", version)[: len(release)]) < release
