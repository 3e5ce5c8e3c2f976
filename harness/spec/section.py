"""Base classes and numeric types for the sections of a recipe."""

import difflib
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from harness.spec.document import format_key_hint

MAX_TOKENS = 2**24
MAX_CONCURRENCY = 2**16
MAX_REQUESTS = 10**7
ENGINE_OPTIONS_PLACEHOLDER = "engine_options.ENGINE"
"""Used in an error message until the recipe's engine is known."""


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not yes or no")
    return value


_NOT_BOOLEAN = BeforeValidator(_reject_boolean)
Count = Annotated[int, Field(ge=1), _NOT_BOOLEAN]
NonNegativeInt = Annotated[int, Field(ge=0), _NOT_BOOLEAN]
TokenCount = Annotated[int, Field(ge=1, le=MAX_TOKENS), _NOT_BOOLEAN]
Concurrency = Annotated[int, Field(ge=1, le=MAX_CONCURRENCY), _NOT_BOOLEAN]
PositiveFloat = Annotated[float, Field(gt=0), _NOT_BOOLEAN]
TokenStdev = Annotated[float, Field(ge=0, le=MAX_TOKENS), _NOT_BOOLEAN]
PositiveFraction = Annotated[float, Field(gt=0, le=1), _NOT_BOOLEAN]


class FieldError(ValueError):
    """A validation error for one `key` of a section, reported with that key's source location."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """A frozen mapping that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            fields = cls.model_fields
            for key in data:
                if key not in fields and (message := cls._check_unknown_key(str(key))):
                    raise FieldError(key, message)
        return data

    @classmethod
    def _check_unknown_key(cls, key: str) -> str | None:
        return f"unknown key.{format_key_hint(key, cls.model_fields)}"


class PassthroughSection(Section):
    """A section that also accepts the keys in `passthrough_keys`, with any value."""

    model_config = ConfigDict(extra="allow")
    passthrough_keys: ClassVar[frozenset[str]] = frozenset()
    """Valid option names that the harness forwards without reading."""

    @classmethod
    def _check_unknown_key(cls, key: str) -> str | None:
        if key in cls.passthrough_keys:
            return None
        names = [*cls.model_fields, *cls.passthrough_keys]
        matches = difflib.get_close_matches(key.lower().replace("-", "_"), names, n=1, cutoff=0.87)
        hint = f" Did you mean {matches[0]!r}?" if matches else ""
        return f"unknown key.{hint} Put engine-specific options under {ENGINE_OPTIONS_PLACEHOLDER}."
