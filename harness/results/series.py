"""The keys that determine which results are comparable."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness.errors import InputError
from harness.models.hub import fetch_data_file
from harness.redaction.names import CREDENTIAL_SUFFIX
from harness.redaction.text import HIDDEN, URL_LOGIN
from harness.redaction.values import iterate_leaves
from harness.results.result import Result
from harness.spec.case import Case
from harness.spec.data_files import DataFile
from harness.spec.recipe import SETUP_SECTIONS, Recipe

NON_WORKLOAD_FIELDS = {
    *("timeouts", "api_key_env", "repeats", "slo", "concurrency"),
    *("prompt_seed", "server_name", "headers"),
}
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def compute_digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def compute_workload_key(case: Case, device: str, is_shared_node: bool) -> str:
    """Hash the requests, the model and the hardware type.

    Stored histories depend on this exact value. Fields at their defaults are excluded, so that a
    new recipe field does not restart every series.
    """
    recipe, scenario = case.recipe, case.recipe.scenario
    benchmark = recipe.benchmark.model_dump(
        mode="json", exclude_defaults=True, exclude=NON_WORKLOAD_FIELDS
    )
    for field in benchmark.keys() & {"dataset", "trace"}:
        benchmark[field] = _compute_file_key(getattr(recipe.benchmark, field))
    if "tokenizer" in benchmark:
        benchmark["tokenizer"] = normalize_model_name(benchmark["tokenizer"])
    model = normalize_model_name(scenario.model)
    lengths = scenario.target_isl, scenario.target_osl
    hardware = device, is_shared_node, normalize_host(case.url)
    return compute_digest(model, lengths, recipe.concurrency, benchmark, hardware)


def compute_series_key(case_id: str, engine: str, workload: str) -> str:
    """`case_id` distinguishes two cases of one list that differ only in engine options."""
    return compute_digest(case_id, engine, workload)


def compute_skip_key(case_id: str, engine: str, hostname: str) -> str:
    """Return the key under which earlier releases stored and accepted a skip."""
    return compute_digest("skipped", case_id, engine, hostname)


def compute_setup_key(recipe: Recipe) -> str:
    """Hash the model, the engine and its options, with credentials masked.

    Stored histories depend on exactly this masking, so it does not follow the allow-list.
    """
    data = recipe.dump_resolved()
    api_key = {"api_key": os.environ.get(recipe.benchmark.api_key_env, "")}
    credentials = {
        str(value)
        for tree in (os.environ, data, api_key)
        for path, value in iterate_leaves(tree)
        if isinstance(value, str | int) and CREDENTIAL_SUFFIX.search(path[-1])
    }
    longest_first = sorted((text for text in credentials if len(text) >= 6), key=len, reverse=True)

    def mask_value(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {name: mask_value(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [mask_value(item) for item in value]
        if not isinstance(value, str):
            return value
        for credential in longest_first:
            value = value.replace(credential, HIDDEN)
        return HIDDEN if CREDENTIAL_SUFFIX.search(key) else URL_LOGIN.sub(HIDDEN, value)

    return _hash_setup(mask_value(data))


def get_setup_key(result: Result) -> str:
    """A result without `setup` stored its recipe masked as in `compute_setup_key`."""
    return result.setup or _hash_setup(result.recipe)


def _hash_setup(recipe: Mapping[str, Any]) -> str:
    model = normalize_model_name(recipe.get("scenario", {}).get("model", ""))
    return compute_digest(model, [recipe.get(section) for section in ("engine", *SETUP_SECTIONS)])


def normalize_model_name(model: str) -> str:
    """Reduce an absolute path to its last component, because it differs between checkouts."""
    return Path(model).name if Path(model).is_absolute() else model


def _compute_file_key(file: DataFile) -> str:
    try:
        path = fetch_data_file(file)
        return _hash_file(path, path.stat().st_mtime_ns)
    except (OSError, InputError):  # The case reports this error when it runs.
        return file.name


@cache
def _hash_file(path: Path, _modified_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def normalize_host(url: str | None) -> str | None:
    """Keep the host, which identifies the hardware, and drop the port, which does not."""
    host = None if url is None else parse_hostname(url)
    return "localhost" if host in LOOPBACK_HOSTS else host


def parse_hostname(url: str) -> str | None:
    try:
        return urlsplit(url if "//" in url else f"//{url}").hostname
    except ValueError:  # The case reports this error when it runs.
        return None
