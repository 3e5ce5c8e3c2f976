"""A checkpoint's tensor shapes and dtypes, read from its safetensors headers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from harness.errors import InputError
from harness.models.hub import fetch_weight_files, limit_hub_timeouts
from harness.models.references import split_revision
from harness.sizing.structure import get_cache_path, read_cache, write_cache

_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


class TensorHeader(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]

    @property
    def byte_count(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


def read_tensor_headers(model: str, config: Mapping[str, Any]) -> dict[str, TensorHeader]:
    """Return {} if a header is unreadable, as with pickles, Git LFS pointers or no network."""
    if not Path(model).exists():
        return _fetch_hub_headers(model, config)
    try:
        file_headers = map(_read_file_header, fetch_weight_files(model))
        return {name: tensor for header in file_headers for name, tensor in header.items()}
    except (InputError, OSError, ValueError, msgspec.DecodeError):
        return {}


def _read_file_header(path: Path) -> dict[str, TensorHeader]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length if length <= _MAX_HEADER_BYTES else 0))
    entries = msgspec.convert(entries, dict[str, Any])
    entries.pop("__metadata__", None)
    return msgspec.convert(entries, dict[str, TensorHeader])


def _fetch_hub_headers(model: str, config: Mapping[str, Any]) -> dict[str, TensorHeader]:
    from huggingface_hub import get_safetensors_metadata, try_to_load_from_cache

    limit_hub_timeouts()
    hub_id, revision = split_revision(model)
    config_path = try_to_load_from_cache(hub_id, "config.json", revision=revision)
    snapshot_directory = str(Path(config_path).parent) if isinstance(config_path, str) else None
    if snapshot_directory and (tensors := read_tensor_headers(snapshot_directory, config)):
        return tensors
    path = get_cache_path(model, config)
    if cached_tensors := read_cache(path, dict[str, TensorHeader]):
        return dict(cached_tensors)
    try:
        metadata = get_safetensors_metadata(hub_id, revision=revision)
    except Exception:  # The exception types depend on huggingface_hub's HTTP library.
        return {}
    tensors = {
        name: TensorHeader(tensor.dtype, tuple(tensor.shape), tensor.data_offsets)
        for file in metadata.files_metadata.values()
        for name, tensor in file.tensors.items()
    }
    write_cache(path, tensors)
    return tensors
