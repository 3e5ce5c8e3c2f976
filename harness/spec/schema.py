"""JSON Schemas for editors. They accept the same shorthand as the parser."""

from typing import Any

from harness.spec.layers import NULLABLE_KEYS, SHORT_NAMES
from harness.spec.options import CudaGraphConfig, EngineOptions, KvCacheConfig
from harness.spec.recipe import INFINITE_RATE_PATTERN, Recipe
from harness.spec.synonyms import SYNONYMS

Schema = dict[str, Any]

_DIALECT = {"$schema": "http://json-schema.org/draft-07/schema#"}
_SCALAR = {"type": ["string", "number", "boolean", "null"]}


def build_recipe_schema() -> Schema:
    schema = _convert_to_draft7(Recipe.model_json_schema(ref_template="#/definitions/{model}"))
    definitions, properties = schema.pop("$defs"), schema["properties"]
    fields = {name: section["properties"] for name, section in definitions.items()}
    fields["Benchmark"]["rate"]["anyOf"].append(
        {"type": "string", "pattern": INFINITE_RATE_PATTERN}
    )
    fields["Scenario"] |= fields["Benchmark"]
    fields["Scenario"]["gpu"]["anyOf"].append({"type": "integer"})
    for section in (EngineOptions, KvCacheConfig, CudaGraphConfig):
        for name in sorted(section.passthrough_keys):
            synonym = SYNONYMS.get(name)
            annotations = {"description": f"Sets `{synonym.option}`."} if synonym else {}
            fields[section.__name__].setdefault(name, annotations)
        definitions[section.__name__]["additionalProperties"] = False
    properties["env"]["additionalProperties"] = _SCALAR
    for name in NULLABLE_KEYS - {"scenario"}:
        properties[name].pop("default", None)
        properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
    properties["output_check"]["anyOf"].append({"type": "boolean"})
    return _DIALECT | {"title": "A recipebench recipe", **schema, "definitions": definitions}


def build_list_schema() -> Schema:
    short_names = {name: {"description": " and ".join(keys)} for name, keys in SHORT_NAMES.items()}
    override_fields: Schema = {
        "properties": short_names | {name: {} for name in Recipe.model_fields}
    }
    bounds = {name: {"type": ["number", "string"]} for name in ("gte", "lte", "gt", "lt")}
    reference = {
        "type": "string",
        "description": "A recipe's name or path, or a test id; then markers.",
    }
    entry = _build_object(
        recipe=reference,
        name={"type": ["string", "number"], "description": "The name of the case."},
        overrides={
            "type": ["object", "null"],
            "description": "Overridden fields.",
            **override_fields,
        },
        matrix={"type": ["object", "null"], "description": "Values to combine.", **override_fields},
    )
    condition = _build_object(
        ranges=_build_fact_mapping(_build_object(**bounds)),
        wildcards=_build_fact_mapping(_allow_array(_SCALAR)),
        terms=_build_fact_mapping(_allow_array(_SCALAR)),
    )
    block = _build_object(
        condition=condition | {"type": ["object", "null"]},
        tests=_allow_array({"anyOf": [_build_ref("entry"), {"type": "null"}]}),
    )
    headings = {
        "type": "object",
        "properties": {"version": _SCALAR},
        "propertyNames": {"not": {"enum": ["tests", "condition", "recipe", "scenario"]}},
        "additionalProperties": _build_ref("items"),
    }
    return _DIALECT | {
        "title": "A recipebench test list",
        "anyOf": [_build_ref("items"), headings],
        "definitions": {
            "entry": {"anyOf": [reference, entry | {"required": ["recipe"]}]},
            "items": _allow_array({"anyOf": [_build_ref("entry"), _build_ref("block")]}),
            "block": block | {"required": ["tests"]},
        },
    }


SCHEMA_BUILDERS = {"recipe": build_recipe_schema, "list": build_list_schema}


def _build_object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _build_fact_mapping(value: Schema) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": value}


def _allow_array(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _build_ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _convert_to_draft7(schema: Any) -> Any:
    """Drop the redundant titles. Draft 7, which editors support best, has no `prefixItems`."""
    if isinstance(schema, list):
        return [_convert_to_draft7(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        "items" if key == "prefixItems" else key: _convert_to_draft7(value)
        for key, value in schema.items()
        if key != "title"
    }
