"""Placeholders for text that only executing the script would produce.

A placeholder is an error only where its value is used, so `--result-dir $(date +%F)` is harmless.
"""

import re

from harness.errors import InputError

_PLACEHOLDER = re.compile("\0([0-9a-f]+)\0")


def make_unknown(reason: str) -> str:
    """Return a placeholder that holds `reason`, and that field splitting leaves intact."""
    return f"\0{reason.encode().hex()}\0"


def find_unknown_reason(text: str) -> str | None:
    match = _PLACEHOLDER.search(text)
    return bytes.fromhex(match[1]).decode() if match else None


def require_known(text: str, description: str, source_location: str) -> str:
    if reason := find_unknown_reason(text):
        raise InputError(
            f"{source_location}: {description} cannot be known without running the script: "
            f"{reason}. Write the value in the script."
        )
    return text
