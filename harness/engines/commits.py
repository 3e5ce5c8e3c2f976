"""Determine the commit from which an engine was built."""

import json
import os
import re
from importlib.metadata import Distribution

from harness.errors import InputError

_COMMIT_VARIABLE = "RECIPEBENCH_ENGINE_COMMIT"
_COMMIT = "[0-9a-fA-F]{7,64}"
_VERSION_WITH_COMMIT = re.compile(rf"(?:[+.-]g(?:it\.?)?|^b\d+-)({_COMMIT})\b")
"""setuptools-scm's `0.36.0+g1a2b3c4`, `git describe`, and llama.cpp's `b1234-abcdef0`."""


def get_configured_commit() -> str | None:
    commit = os.environ.get(_COMMIT_VARIABLE, "").strip()
    if commit and not re.fullmatch(_COMMIT, commit):
        raise InputError(f"{_COMMIT_VARIABLE} must be a commit hash of 7 to 64 hexadecimal digits.")
    return commit or None


def resolve_engine_commit(
    version: str | None, installed_commit: str | None, *, is_configured_build: bool = True
) -> str | None:
    """The variable describes only the configured build, not the other side of a comparison."""
    match = _VERSION_WITH_COMMIT.search(version or "")
    configured_commit = get_configured_commit() if is_configured_build else None
    return configured_commit or installed_commit or (match[1] if match else None)


def read_installed_commit(package: Distribution) -> str | None:
    """Return the commit that pip recorded for `pip install git+URL` (PEP 610)."""
    try:
        return str(json.loads(package.read_text("direct_url.json") or "")["vcs_info"]["commit_id"])
    except (ValueError, LookupError, TypeError):
        return None
