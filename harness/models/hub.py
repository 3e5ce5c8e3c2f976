"""Model files, model configuration and data files, local or from the Hugging Face hub."""

import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from harness.errors import HubUnreachableError, InputError
from harness.files import read_text
from harness.models.references import is_local_path, split_revision
from harness.spec.data_files import DataFile

_CONFIG_FILE = "config.json"
_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "model_max_length",
)
_MAX_HUB_TIMEOUT_S = 86_400


def fetch_model_file(model: str, filename: str) -> Path | None:
    """Return the file's path, or None if `model` has none. A cached file is never fetched again."""
    path = Path(model)
    if path.is_dir():
        return path / filename if (path / filename).is_file() else None
    if path.is_file():
        # A JSON file with any name is the config of a model without other files.
        return path if filename == _CONFIG_FILE and path.suffix == ".json" else None
    if is_local_path(model):
        raise InputError(f"{model}: no such model directory.")
    return _fetch_hub_file(model, filename)


def fetch_data_file(file: DataFile) -> Path:
    """Return the local path of a dataset or trace. A cached file is never fetched again."""
    if isinstance(file, Path):
        return file
    reference = f"{file.repository}@{file.revision}" if file.revision else file.repository
    if (path := _fetch_hub_file(reference, file.path, "dataset")) is None:
        raise InputError(
            f"{file}: dataset {reference!r} has no file {file.path!r}. Check the path."
        )
    return path


def read_config(model: str) -> dict[str, Any]:
    path = fetch_model_file(model, _CONFIG_FILE)
    if path is None:
        raise InputError(f"{model} has no {_CONFIG_FILE}. Use a model in Hugging Face's format.")
    return _read_json_object(path)


def read_model_json(model: str, filename: str) -> dict[str, Any]:
    """Return the JSON object in `filename`, or {} if `model` has no such file."""
    path = fetch_model_file(model, filename)
    return _read_json_object(path) if path else {}


def read_text_config(model: str) -> dict[str, Any]:
    """Return the config with the language model's section merged in, or {} without a config."""
    config = read_model_json(model, _CONFIG_FILE)
    for section in _TEXT_SECTIONS:
        if isinstance(config.get(section), dict):
            config |= config[section]
    return config


def read_context_length(model: str) -> int | None:
    """Return the limit on prompt plus output tokens, or None if the config is ambiguous."""
    config = read_text_config(model)
    # Longer workloads are rejected, so use the largest value if several keys are set.
    length = max((config[key] for key in _CONTEXT_KEYS if _is_positive(config.get(key))), default=0)
    return _apply_rope_scaling(int(length), config) if length else None


def get_rope_config(config: Mapping[str, Any]) -> Any:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def get_cache_directory(name: str) -> Path:
    """Return the cache directory `name`, for data derived from model files."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home.absolute() / "recipebench" / name


def fetch_weight_files(model: str) -> list[Path]:
    """Return the paths of the model's safetensors files, downloading any that are not cached."""
    if path := fetch_model_file(model, "model.safetensors"):
        return [path]
    index_path = fetch_model_file(model, "model.safetensors.index.json")
    if index_path is None:
        raise InputError(
            f"{model} has no safetensors weights. Convert them, or measure random weights with "
            "llm_api_options.load_format: dummy.",
            "llm_api_options.load_format",
        )
    weight_map = _read_json_object(index_path).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise InputError(f"{index_path}: has no weight_map. Download the model again.")
    shard_paths = []
    for name in sorted(set(map(str, weight_map.values()))):
        if (path := fetch_model_file(model, name)) is None:
            raise InputError(f"{index_path}: shard {name} is missing. Download the model again.")
        shard_paths.append(path)
    return shard_paths


def _apply_rope_scaling(length: int, config: Mapping[str, Any]) -> int | None:
    rope = get_rope_config(config)
    # Gemma 3's configured length is already scaled, although its scaling type is linear.
    if not rope or str(config.get("model_type")).startswith("gemma3"):
        return length
    if not isinstance(rope, dict):
        return None
    factor = rope.get("factor")
    original = rope.get("original_max_position_embeddings", length)
    match rope.get("rope_type") or rope.get("type"):
        case "default" | "mrope" | "llama3" | "longrope" | "su":
            return length
        case "yarn" | "linear" | "dynamic" if factor and all(map(_is_positive, (factor, original))):
            return max(length, int(original * factor))
    return None


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < 2**40


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path, limit_mib=64))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply.") from None
    if not isinstance(data, dict):
        raise InputError(f"{path}: must contain a JSON object.")
    return data


def limit_hub_timeouts() -> None:
    """Cap the hub client's timeouts, in this process and in the engines that it starts.

    Users of hub mirrors set them to years. httpcore2 2.19 overflows above 2**31 milliseconds.
    """
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if getattr(constants, name) > _MAX_HUB_TIMEOUT_S:
            setattr(constants, name, _MAX_HUB_TIMEOUT_S)
            os.environ[name] = str(_MAX_HUB_TIMEOUT_S)


@cache
def _fetch_hub_file(reference: str, name: str, repo_type: str = "model") -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    limit_hub_timeouts()
    hub_id, revision = split_revision(reference)
    is_model = repo_type == "model"
    local_alternative = "a local directory" if is_model else "a local file"
    subject = f"{repo_type.capitalize()} {reference!r}"
    try:
        cache_entry = try_to_load_from_cache(hub_id, name, revision=revision, repo_type=repo_type)
        if cache_entry is not None:
            # An entry that is not a path records that the repository has no such file.
            return Path(cache_entry) if isinstance(cache_entry, str) else None
        return Path(hf_hub_download(hub_id, name, revision=revision, repo_type=repo_type))
    except errors.GatedRepoError:
        url = f"https://huggingface.co/{'' if is_model else 'datasets/'}{hub_id}"
        reason = f"is gated. Accept its licence at {url}, then set HF_TOKEN."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = (
            f"is {'neither a directory nor a model' if is_model else 'not'} on the Hugging Face "
            f"hub. Check the name; a private {repo_type} needs HF_TOKEN."
        )
    except errors.RevisionNotFoundError:
        setting = "the recipe's revision or tokenizer_revision" if is_model else "@REVISION"
        reason = (
            f"has no revision {revision or 'main'!r}. Set {setting} to a branch, tag or commit of "
            "the repository."
        )
    except errors.LocalEntryNotFoundError as error:
        # Neither an offline cache miss nor a mirror's 404 shows whether the file or the model is
        # missing. If the config can be fetched, only this file is missing.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if is_model and name != _CONFIG_FILE and (status == 404 or constants.HF_HUB_OFFLINE):
            _fetch_hub_file(reference, _CONFIG_FILE)
            return None
        raise HubUnreachableError(
            f"{subject} has no {name} in the local cache, and the hub is unreachable or refused "
            "it. Check the name, the network, HF_TOKEN and HF_HUB_OFFLINE, or use "
            f"{local_alternative}."
        ) from None
    except errors.EntryNotFoundError:
        return None
    # huggingface_hub's HTTP library, and thus its exception types, vary with its major version.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        reason = f"could not be fetched ({cause}). Try again, or use {local_alternative}."
    raise InputError(f"{subject} {reason}")
