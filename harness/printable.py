"""Make untrusted text, such as a server's log, safe to print."""

import re

_COLOR_CODES = re.compile(r"\x1b\[[0-9;]*m")
# Control characters are interpreted by terminals and invalid in XML; bidi controls reorder text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def make_printable(text: str) -> str:
    """Remove color codes, and replace unprintable characters except line breaks with spaces."""
    lines = _COLOR_CODES.sub("", text).splitlines()
    return "\n".join(_UNPRINTABLE.sub(" ", line) for line in lines) + "\n" * text.endswith("\n")


def truncate_text(text: str, max_length: int) -> str:
    """Keep both ends: a log ends with its error, and a case id with its parameters."""
    half_length = max_length // 2
    return text if len(text) <= max_length else f"{text[:half_length]} … {text[-half_length:]}"
