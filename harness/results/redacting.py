"""Redact a stored result when it is read, because older versions stored more values."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

from harness.redaction.commands import redact_command, redact_reproduce_command
from harness.redaction.text import Redactor
from harness.redaction.values import FREE_FORM_SECTIONS, AllowList, redact_recipe
from harness.results.result import Result
from harness.results.series import get_setup_key
from harness.results.servers import get_server
from harness.spec.matrix import redact_case_id

UNSET = "unset"
_COMMAND = re.compile(r"^(?:Find the commit|Profile): recipebench .*", re.MULTILINE)


def redact_result(result: Result, allow_list: AllowList | None = None) -> Result:
    """Return a redacted copy. The values to mask in its log go to `allow_list.hidden_values`."""
    allow_list = allow_list or AllowList(result.recipe.get("public_names", ()))
    recipe, engine_info = redact_recipe(result.recipe, allow_list), result.engine_info
    command = engine_info.command and redact_command(engine_info.command, allow_list)
    reproduce = redact_reproduce_command(result.reproduce, allow_list)
    changes = tuple(_redact_change(change, allow_list) for change in result.changes)
    case_id = redact_case_id(result.case, result.recipe)
    reason, notes = result.reason, result.notes
    if reason or notes:
        redactor = Redactor(allow_list.hidden_values)
        quoted_fields = [
            (f"Reproduce: {result.reproduce}", f"Reproduce: {reproduce}"),
            *(
                (line, redact_reproduce_command(line, allow_list))
                for line in _COMMAND.findall(reason)
            ),
            (f"since: {'; '.join(result.changes)}", f"since: {'; '.join(changes)}"),
            *([(result.case, case_id)] if case_id != result.case else []),
        ]
        reason = _redact_reason(reason, quoted_fields, redactor)
        notes = tuple(map(redactor.redact, notes))
    return result.replace(
        case=case_id,
        setup=result.setup if recipe == result.recipe else get_setup_key(result),
        recipe=recipe,
        engine_info=engine_info.replace(command=command),
        reproduce=reproduce,
        server=get_server(result),
        changes=changes,
        reason=reason,
        notes=notes,
    )


def _redact_reason(text: str, quoted_fields: Sequence[tuple[str, str]], redactor: Redactor) -> str:
    """Replace each quoted field by its redacted form, and redact the rest as free text."""
    if not quoted_fields:
        return redactor.redact(text)
    (original, redacted), *rest = quoted_fields
    return redacted.join(_redact_reason(part, rest, redactor) for part in text.split(original))


def _redact_change(change: str, allow_list: AllowList) -> str:
    """`change` has the form `name: before -> after`."""
    name, _, values = change.partition(": ")
    section, path = name.partition(".")[0], (name,)
    if section not in FREE_FORM_SECTIONS:
        return change

    def redact_value(text: str) -> str:
        if text in (UNSET, "None"):
            return text
        if text.startswith("[") and section != "env":
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                redacted = allow_list.redact(path, items := ast.literal_eval(text))
                return text if redacted == items else str(redacted)
        return str(allow_list.redact(path, text))

    return f"{name}: {' -> '.join(map(redact_value, values.split(' -> ', 1)))}"
