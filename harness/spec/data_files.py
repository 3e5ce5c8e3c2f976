"""The value of `benchmark.dataset` or `benchmark.trace`: a local path or an `hf://` URL."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

_HUB_URL = re.compile(
    r"hf://(?:datasets/)?+(?P<repository>[\w.-]+/[\w.-]+)"
    # Only these two kinds of revision contain slashes. In any other, a slash is written %2F.
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?"
    r"/(?P<path>.*[^/])"
)


@dataclass(frozen=True)
class HubFile:
    """A file of a dataset repository on the Hugging Face hub."""

    url: str
    repository: str
    revision: str | None
    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def __str__(self) -> str:
        return self.url


def _parse_data_file(value: object) -> Path | HubFile:
    if isinstance(value, Path | HubFile):
        return value
    if not isinstance(value, str):
        raise ValueError("should be a path or an hf:// URL")
    if not value.startswith("hf:"):
        return Path(value)
    if not (match := _HUB_URL.fullmatch(value)) or "*" in value:
        raise ValueError("should name one file, as hf://datasets/OWNER/NAME[@REVISION]/PATH")
    revision = match["revision"] and unquote(match["revision"])
    return HubFile(value, match["repository"], revision, match["path"])


DataFile = Annotated[
    Path | HubFile,
    PlainValidator(_parse_data_file),
    PlainSerializer(str, return_type=str),
    WithJsonSchema({"type": "string", "format": "path"}),
]
