"""A model's tensor shapes, built by transformers in a subprocess and cached on disk."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from harness.files import replace_atomically
from harness.models.hub import get_cache_directory
from harness.sizing.model_size import ModelDimensions

_FORMAT_VERSION = 3  # Increment when the cached value for a config changes.
_BUILD_TIMEOUT_S = 180
# These config keys could make transformers fetch code or import a quantization library.
_EXCLUDED_KEY_PATTERN = re.compile(r"(auto_map|quantization_config|_implementation(_internal)?)\Z")


@dataclass(frozen=True)
class ModelStructure:
    architecture: str
    dimensions: ModelDimensions
    tensors: dict[str, tuple[int, ...]]
    """Tied tensors appear once."""


BuildResult = tuple[ModelStructure | str, bool]
"""The structure or the reason that it cannot be built, and whether that may be cached."""


def load_structures(configs: Sequence[Mapping[str, Any]]) -> list[ModelStructure | str]:
    """Return, for each config, its structure or the reason that it cannot be built."""
    configs = [_sanitize_config(config) for config in configs]
    paths = [get_cache_path(version("transformers"), config) for config in configs]
    results = [read_cache(path, ModelStructure | str) for path in paths]
    if missing_indices := [index for index, result in enumerate(results) if result is None]:
        try:
            new_results = _build_in_subprocess([configs[index] for index in missing_indices])
        except subprocess.TimeoutExpired:
            return [result or f"the build exceeded {_BUILD_TIMEOUT_S} s" for result in results]
        except subprocess.CalledProcessError as error:
            cause = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            reason = f"transformers failed ({cause or error.returncode})"
            return [result or reason for result in results]
        for index, (result, is_cacheable) in zip(missing_indices, new_results, strict=True):
            results[index] = result
            if is_cacheable:
                write_cache(paths[index], result)
    return results


def get_cache_path(*key: Any) -> Path:
    digest = sha256(json.dumps([_FORMAT_VERSION, *key], sort_keys=True).encode()).hexdigest()
    return get_cache_directory("sizes") / f"{digest[:32]}.json"


def read_cache(path: Path, value_type: Any) -> Any:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=value_type)
    return None


def write_cache(path: Path, value: Any) -> None:
    with suppress(OSError), replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(value))


def _sanitize_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _sanitize_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _EXCLUDED_KEY_PATTERN.search(key)
    }


def _build_in_subprocess(configs: Sequence[Mapping[str, Any]]) -> list[BuildResult]:
    env = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "USE_HUB_KERNELS": "0"}
    process = subprocess.run(
        # -P prevents imports from the working directory, which may contain a model's code.
        [sys.executable, "-P", "-m", "harness.sizing.structure_worker"],
        input=json.dumps(configs).encode(),
        capture_output=True,
        check=True,
        timeout=_BUILD_TIMEOUT_S,
        env=os.environ | env,
    )
    return msgspec.json.decode(process.stdout, type=list[BuildResult])
