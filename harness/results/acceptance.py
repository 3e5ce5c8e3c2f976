"""Acceptance files, which record that a regression or a skip is intended."""

from pathlib import Path

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from harness.results.review_files import read_review_files, write_review_file
from harness.results.store import ACCEPTED_DIRECTORY, make_slug
from harness.spec.section import PositiveFloat


class AcceptedBaseline(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    previous_value: float | None = Field(None, alias="was")
    value: PositiveFloat = Field(alias="now")


class Acceptance(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    case: str
    engine: str
    device: str
    reason: str
    levels: dict[str, AcceptedBaseline] = {}
    """The new baseline of each gated metric; empty for a skip."""
    commit: str | None = None
    run: str
    started: AwareDatetime
    series: str
    setup: str | None = None
    """The setup key of an experiment, whose acceptance applies only to the same flags."""

    @property
    def variant_key(self) -> str:
        return format_variant_key(self.series, self.setup)


def format_variant_key(series: str, experiment_setup: str | None) -> str:
    """A variant is the part of a series with the same engine flags, or with none."""
    return f"{series}-{experiment_setup}" if experiment_setup else series


def write_acceptance(root: Path, acceptance: Acceptance) -> Path:
    """Write one file per variant, so that a later acceptance appears as a diff of that file."""
    suffix = format_variant_key(acceptance.series[:8], (acceptance.setup or "")[:8])
    path = root / ACCEPTED_DIRECTORY / f"{make_slug(acceptance.case)}-{suffix}.yaml"
    write_review_file(path, acceptance, "history accept")
    return path


def read_acceptances(root: Path) -> dict[str, Acceptance]:
    """Return the latest acceptance by variant key."""
    acceptances = read_review_files(root / ACCEPTED_DIRECTORY, Acceptance, "history accept")
    return {item.variant_key: item for item in sorted(acceptances, key=lambda item: item.started)}
