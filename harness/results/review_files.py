"""The YAML files that commands write for review and commit."""

from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from harness.errors import InputError
from harness.files import read_text, write_text

_ModelT = TypeVar("_ModelT", bound=BaseModel)


def write_review_file(path: Path, content: BaseModel, command: str) -> None:
    header = f"# Written by `recipebench {command}`. Commit it; delete it to revert.\n"
    data = content.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    try:
        write_text(path, header + yaml.safe_dump(data, sort_keys=False, allow_unicode=True))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def read_review_files(directory: Path, model: type[_ModelT], command: str) -> list[_ModelT]:
    remedy = f"Restore the file, or delete it and run `recipebench {command}` again."
    return [_read_review_file(path, model, remedy) for path in directory.glob("*.yaml")]


def _read_review_file(path: Path, model: type[_ModelT], remedy: str) -> _ModelT:
    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    try:
        return model.model_validate(yaml.load(read_text(path, limit_mib=1), loader))
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {' '.join(str(error).split())}. {remedy}") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        raise InputError(f"{path}: {field}: {first_error['msg']}. {remedy}") from None
