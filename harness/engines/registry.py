"""Adapters by engine name: built-in, registered by a package, or defined in the settings."""

import logging
from collections.abc import Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from harness.engines.adapter import PORT_PLACEHOLDER, EngineAdapter
from harness.engines.adapters.custom import CustomAdapter
from harness.engines.adapters.embedded import EmbeddedAdapter
from harness.engines.adapters.llamacpp import LlamaCppAdapter
from harness.engines.adapters.sglang import SglangAdapter
from harness.engines.adapters.transformers import TransformersAdapter
from harness.engines.adapters.trtllm import TrtllmAdapter
from harness.engines.adapters.vllm import VllmAdapter
from harness.errors import InputError, format_suggestions
from harness.printable import make_printable
from harness.spec.settings import Settings

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "recipebench.engines"
BUILTIN_ADAPTERS: dict[str, EngineAdapter] = {
    "embedded": EmbeddedAdapter(),
    "vllm": VllmAdapter(),
    "trtllm": TrtllmAdapter(),
    "sglang": SglangAdapter(),
    "llamacpp": LlamaCppAdapter(),
    "transformers": TransformersAdapter(),
}


def get_adapter(name: str, settings: Settings, field_path: str = "engine") -> EngineAdapter:
    """Raise InputError for an unknown `name`. `field_path` is the field that contains it."""
    if adapter := BUILTIN_ADAPTERS.get(name):
        return adapter
    plugins = _find_entry_points()
    if name in plugins:
        return _load_adapter(plugins[name])
    if any(PORT_PLACEHOLDER in argument for argument in settings.engines.get(name, ())):
        return CustomAdapter(name)
    names = [other for other in (*BUILTIN_ADAPTERS, *plugins, *settings.engines) if other != name]
    hint = format_suggestions(name, names) or f" Known engines: {', '.join(dict.fromkeys(names))}."
    raise InputError(
        f"{field_path}: unknown engine {name!r}.{hint} A custom engine needs a command with <port> "
        f"in recipebench_engines: {name} = ./serve --model <model> --port <port>",
        field_path,
    )


def iter_adapters() -> Iterator[EngineAdapter]:
    """Yield the adapters that can identify an external server. A broken plugin is skipped."""
    # A plugin's server may be derived from a built-in engine, so plugins take precedence.
    for entry_point in _find_entry_points().values():
        try:
            yield _load_adapter(entry_point)
        except InputError as error:
            logger.warning("%s", make_printable(str(error)))
    yield from BUILTIN_ADAPTERS.values()


@cache
def _find_entry_points() -> dict[str, EntryPoint]:
    return {entry_point.name: entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}


@cache
def _load_adapter(entry_point: EntryPoint) -> EngineAdapter:
    label = f"The {ENTRY_POINT_GROUP} entry point '{entry_point.name} = {entry_point.value}'"
    try:
        adapter = entry_point.load()()
    except Exception as error:
        raise InputError(f"{label} failed to load: {error!r}. Fix or uninstall it.") from error
    if not isinstance(adapter, EngineAdapter) or getattr(adapter, "name", "") != entry_point.name:
        raise InputError(f"{label} must be an EngineAdapter class with name={entry_point.name!r}.")
    return adapter
