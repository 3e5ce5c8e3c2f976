"""The on-disk cache of converted GGUF files. Only a conversion imports torch and gguf."""

import hashlib
import re
from pathlib import Path

from filelock import FileLock

from harness.errors import InputError
from harness.files import replace_atomically, write_text
from harness.models.hub import fetch_model_file, fetch_weight_files, get_cache_directory

PRECISIONS = ("float32", "float16", "bfloat16", "q8_0", "q4_0")
_FORMAT_VERSION = 1  # Increment when the converter's output changes.
_METADATA_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")


def get_gguf_path(model: str, precision: str) -> Path:
    """Return the cache path. `precision="auto"` means the checkpoint's precision."""
    digest = hashlib.sha256(model.encode()).hexdigest()[:12]
    name = re.sub(r"[^\w.-]", "_", f"{Path(model).name[:64]}-{digest}-{precision}.gguf")
    return get_cache_directory("gguf") / name


def ensure_gguf_file(model: str, precision: str) -> Path:
    """Return the path of the GGUF file, converting `model` if it is missing or stale."""
    path = get_gguf_path(model, precision)
    fingerprint_path = path.with_suffix(".source")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            is_cached = path.is_file() and fingerprint_path.is_file()
            if not is_cached or fingerprint_path.read_text() != _compute_fingerprint(model):
                from harness.models.gguf import convert_to_gguf

                with replace_atomically(path) as temporary_path:
                    convert_to_gguf(model, precision, temporary_path)
                write_text(fingerprint_path, _compute_fingerprint(model))
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. Set XDG_CACHE_HOME to a "
            "directory with enough free space for a copy of the model."
        ) from None
    return path


def _compute_fingerprint(model: str) -> str:
    metadata_paths = filter(None, (fetch_model_file(model, name) for name in _METADATA_FILES))
    paths = [*metadata_paths, *fetch_weight_files(model)]
    file_stats = ((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
    return ascii([_FORMAT_VERSION, *file_stats])
