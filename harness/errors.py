"""The errors that are shown to users as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class RecipeBenchError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


class InputError(RecipeBenchError):
    """A recipe, test list, file or flag is invalid."""

    def __init__(self, message: str, field_path: str | None = None) -> None:
        super().__init__(message)
        self.field_path = field_path
        """The dotted recipe field at fault, whose source location is prefixed to the message."""


class HubUnreachableError(InputError):
    """A file is not in the Hugging Face cache, and the hub cannot be asked for it."""


class EngineError(RecipeBenchError):
    """An engine is not installed, or its server failed to start, exited or timed out."""


class DeviceError(RecipeBenchError):
    """A device cannot be queried, or is in use."""


class InvalidMeasurementError(RecipeBenchError):
    """A case ran, but not with the requested workload."""


class RequestFailureError(InvalidMeasurementError):
    """Requests failed, so the server may be unhealthy."""


class ClientLagError(InvalidMeasurementError):
    """Only the client's timing was at fault, so the sample says nothing against the server."""


class CaseSkippedError(RecipeBenchError):
    """A case does not apply to this machine, or the run ended before it."""


class DeadlineExceededError(CaseSkippedError):
    PREFIX = "The run's time budget ran out."

    def __init__(self, remedy: str = "Resume the run to measure this case.") -> None:
        super().__init__(f"{self.PREFIX} {remedy}")


class RunStoppedError(CaseSkippedError):
    def __init__(self) -> None:
        super().__init__("Not run: the run was stopped.")


def format_suggestions(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest `choices`, or "" if none is similar."""
    matches = difflib.get_close_matches(name, list(choices), n=3)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""
