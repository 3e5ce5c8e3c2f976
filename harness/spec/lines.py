"""Parse a line of a test list or a waives file: a test reference, followed by markers."""

import re
from dataclasses import dataclass
from pathlib import Path

from harness.files import read_text
from harness.spec.document import MAX_FILE_MIB, Node

_MARKER_NAMES = "SKIP|XFAIL|UNSTABLE|TIMEOUT|ISOLATION"
_FIRST_MARKER = re.compile(rf"\s(?=({_MARKER_NAMES})($|[\s(]))")
_MARKER = re.compile(rf"({_MARKER_NAMES})(?:\s*+\((.*?)\))?(?:$|\s++(?=(?:{_MARKER_NAMES})\b))")
# A reason may contain a URL with a #.
_BEFORE_COMMENT = re.compile(r"(?:\((?:[^()]|\([^()]*\))*+\)|[^#])*+")
_PLATFORM = re.compile(r"full:([^/]+)/(.*)")


@dataclass(frozen=True)
class ListLine:
    reference: str
    source_location: str
    platform: str | None = None
    """It applies only to this GPU, or this SM version (`sm90`)."""
    skip_reason: str | None = None
    expected_failure: str | None = None
    timeout_s: float | None = None
    is_isolated: bool = False


def read_lines(path: Path) -> list[Node]:
    """Return the non-empty lines of a file, without comments."""
    lines = enumerate(read_text(path, MAX_FILE_MIB).splitlines(), start=1)
    return [
        Node(text, f"{path}:{line_number}")
        for line_number, line in lines
        if (match := _BEFORE_COMMENT.match(line)) and (text := match[0].strip())
    ]


def parse_line(node: Node) -> ListLine:
    text, markers = node.get_text("an entry"), {}
    start = _FIRST_MARKER.search(text)
    test, rest = (text[: start.start()].strip(), text[start.end() :]) if start else (text, "")
    while rest:
        if not (marker := _MARKER.match(rest)):
            name, *parts = re.split(r"[\s()]+", rest)
            node.raise_error(
                f"put the argument of {name} in parentheses: {name} ({' '.join(parts)})."
            )
        if marker[1] in markers:
            node.raise_error(f"{marker[1]} appears twice. Keep one.")
        markers[marker[1]] = marker[2] or f"{marker[1]} at {node.source_location}"
        rest = rest[marker.end() :]
    minutes = markers.get("TIMEOUT")
    if minutes and not (re.fullmatch(r"\s*\d+(\.\d+)?\s*", minutes) and float(minutes)):
        node.raise_error("TIMEOUT takes a number of minutes: TIMEOUT (90).")
    platform_match = _PLATFORM.fullmatch(test)
    return ListLine(
        reference=platform_match[2] if platform_match else test,
        source_location=node.source_location,
        platform=platform_match[1] if platform_match else None,
        skip_reason=markers.get("SKIP"),
        expected_failure=markers.get("XFAIL") or markers.get("UNSTABLE"),
        timeout_s=60 * float(minutes) if minutes else None,
        is_isolated="ISOLATION" in markers,
    )
