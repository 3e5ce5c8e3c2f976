"""Exclusion files, which remove a run from every baseline."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from harness.results.review_files import read_review_files, write_review_file
from harness.results.store import EXCLUDED_DIRECTORY, make_slug


class Exclusion(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    run: str
    reason: str


def write_exclusion(root: Path, exclusion: Exclusion) -> Path:
    path = root / EXCLUDED_DIRECTORY / f"{make_slug(exclusion.run)}.yaml"
    write_review_file(path, exclusion, "history exclude")
    return path


def read_excluded_run_ids(root: Path) -> frozenset[str]:
    exclusions = read_review_files(root / EXCLUDED_DIRECTORY, Exclusion, "history exclude")
    return frozenset(exclusion.run for exclusion in exclusions)
