"""Model references: a local path, a hub id, or `HUB_ID@REVISION`.

Every function of this package that takes `model` accepts a reference.
"""

from pathlib import Path
from typing import Any

from harness.spec.recipe import Recipe


def get_model_reference(recipe: Recipe) -> str:
    """Return `scenario.model` at the revision that the recipe's engine loads."""
    return _append_revision(recipe.scenario.model, _merge_options(recipe).get("revision"))


def get_tokenizer_reference(recipe: Recipe) -> str:
    """Return the tokenizer that builds prompts. A revision applies only to its own repository."""
    model, options = recipe.scenario.model, _merge_options(recipe)
    tokenizer = recipe.benchmark.tokenizer or model
    engine_tokenizer = options.get("tokenizer") or model
    if tokenizer == engine_tokenizer and (revision := options.get("tokenizer_revision")):
        return _append_revision(tokenizer, revision)
    return get_model_reference(recipe) if tokenizer == model else tokenizer


def split_revision(reference: str) -> tuple[str, str | None]:
    """Return the hub id or path, and the revision or None. A hub id cannot contain `@`."""
    if is_local_path(reference):
        return reference, None
    hub_id, _, revision = reference.partition("@")
    return hub_id, revision or None


def is_local_path(reference: str) -> bool:
    return reference.startswith(("/", ".", "~")) or Path(reference).exists()


def _append_revision(name: str, revision: object) -> str:
    return name if not revision or is_local_path(name) else f"{name}@{revision}"


def _merge_options(recipe: Recipe) -> dict[str, Any]:
    """Return `llm_api_options` overridden by the engine's options, with snake_case keys."""
    options = recipe.llm_api_options.dump_configured()
    overrides = recipe.engine_options.get(recipe.engine, {})
    return {
        # hf_revision is TensorRT-LLM's alias of revision.
        key.lstrip("-").replace("-", "_").replace("hf_revision", "revision"): value
        for key, value in (*options.items(), *overrides.items())
    }
