"""The reference outputs: accepted files, and the copies that results carry forward.

A result stores the reference that it was compared with, never its own matching outputs. So a
slow drift is measured from its start, even after the first run has been deleted.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pydantic import AwareDatetime, BaseModel, ConfigDict

from harness.errors import InputError
from harness.results.history import History, HistoryRecord
from harness.results.open_regressions import select_latest_records
from harness.results.result import Output, OutputCheck, Outputs
from harness.results.review_files import read_review_files, write_review_file
from harness.results.series import compute_digest
from harness.results.store import ACCEPTED_DIRECTORY, make_slug

_OUTPUTS_DIRECTORY = Path(ACCEPTED_DIRECTORY, "outputs")


class AcceptedOutputs(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    model: str
    engine: str
    reason: str
    model_key: str
    created: AwareDatetime
    outputs: Outputs


class Reference(NamedTuple):
    key: str
    """The model key, and a digest of its accepted file, which obsoletes the earlier copies."""
    outputs: Outputs


class ReferenceStore:
    def __init__(self, root: Path) -> None:
        files = read_review_files(root / _OUTPUTS_DIRECTORY, AcceptedOutputs, "history accept")
        self._accepted = {item.model_key: item for item in sorted(files, key=lambda f: f.created)}
        self._references: dict[tuple[str, bool], Reference] = {}

    def find_reference(self, model_key: str, history: History, is_experiment: bool) -> Reference:
        """For each prompt, take the accepted output, or else the one that is stored earliest."""
        if (model_key, is_experiment) not in self._references:
            key, accepted = self._get_reference_key(model_key), self._accepted.get(model_key)
            outputs = dict(accepted.outputs if accepted else {})
            for prompt_id, output in _iterate_stored_outputs(key, history, is_experiment):
                outputs.setdefault(prompt_id, output)
            self._references[model_key, is_experiment] = Reference(key, outputs)
        return self._references[model_key, is_experiment]

    def add_earlier_outputs(self, generated: AcceptedOutputs) -> AcceptedOutputs:
        """Keep what the same library generated for other cases of the model."""
        sources = {output.source for output in generated.outputs.values()}
        earlier = self._accepted.get(generated.model_key, generated).outputs
        outputs = {key: output for key, output in earlier.items() if output.source in sources}
        return generated.model_copy(update={"outputs": outputs | generated.outputs})

    def find_open_mismatches(self, history: History) -> list[HistoryRecord]:
        """Return the last check of each variant, if it is a mismatch with the current reference."""
        variants: dict[str, list[HistoryRecord]] = {}
        for record in chain.from_iterable(history.cases.values()):
            if not record.is_excluded and (
                record.entry.reference_key or record.entry.status == "ok"
            ):
                variants.setdefault(record.variant_key, []).append(record)
        mismatches = []
        for records in variants.values():
            latest = select_latest_records(records, history.git_state.branch)
            mismatches += [record for record in latest if self._is_open_mismatch(record)][:1]
        return sorted(mismatches, key=lambda record: record.entry.started)

    def _is_open_mismatch(self, record: HistoryRecord) -> bool:
        key = record.entry.reference_key
        is_current = key == self._get_reference_key(get_model_key(key))
        return is_current and record.entry.output_check == "mismatch"

    def _get_reference_key(self, model_key: str) -> str:
        if not (accepted := self._accepted.get(model_key)):
            return model_key
        return f"{model_key}-{compute_digest(accepted.model_dump(mode='json')['outputs'])}"


def get_model_key(reference_key: str) -> str:
    return reference_key.partition("-")[0]


def _iterate_stored_outputs(
    key: str, history: History, is_experiment: bool
) -> Iterator[tuple[str, Output]]:
    """Read each case's last result. The default branch comes first, and takes from no other."""
    labels = history.git_state.baseline_labels
    groups: dict[tuple[int, bool, str], list[HistoryRecord]] = {}
    for record in history.output_checks.get(key, ()):
        if record.run.git_label in labels and (is_experiment or not record.entry.experiment):
            rank = labels.index(record.run.git_label), record.entry.experiment
            groups.setdefault((*rank, record.entry.series), []).append(record)
    for group in sorted(groups, key=lambda group: group[:2]):
        result = history.find_readable_result(groups[group])
        stored = result.output_check.reference if result else {}
        for prompt_id, output in stored.items():
            if output.source.removeprefix("run ") not in history.exclusions:
                yield prompt_id, output


def set_output_source(outputs: Outputs, source: str) -> Outputs:
    return {prompt_id: output.replace(source=source) for prompt_id, output in outputs.items()}


def attach_reference(
    check: OutputCheck, reference: Reference, prompt_ids: set[str], run_id: str
) -> OutputCheck:
    """Return `check` as it is stored. Unless it failed, its outputs fill the reference's gaps."""
    outputs = set_output_source(check.outputs, f"run {run_id}")
    stored = {key: value for key, value in reference.outputs.items() if key in prompt_ids}
    if check.status != "mismatch":
        with_logprobs = {key: output for key, output in stored.items() if output.tokens}
        upgrades = {key: output for key, output in outputs.items() if output.tokens}
        stored, outputs = outputs | stored | upgrades | with_logprobs, {}
    return check.replace(reference_key=reference.key, reference=stored, outputs=outputs)


def build_accepted_outputs(record: HistoryRecord, reason: str) -> AcceptedOutputs:
    result = record.read_result()
    if not result.output_check.outputs:
        raise InputError(f"{result.case}: cannot be accepted: {result.output_check.reason}.")
    return AcceptedOutputs(
        model=result.recipe["scenario"]["model"],
        engine=result.engine,
        reason=reason,
        model_key=get_model_key(result.output_check.reference_key),
        created=result.started,
        outputs=result.output_check.outputs,
    )


def write_accepted_outputs(root: Path, accepted: AcceptedOutputs, command: str) -> Path:
    """Write one file per model key, so that a later acceptance appears as a diff of that file."""
    name = make_slug(f"{Path(accepted.model).name}-{accepted.engine}")
    path = root / _OUTPUTS_DIRECTORY / f"{name}-{accepted.model_key[:8]}.yaml"
    write_review_file(path, accepted, command)
    return path
