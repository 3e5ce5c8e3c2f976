"""Checks for imported cells that are valid alone, but that the other rows show to be misread."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError

_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_MIN_SEPARATOR_RATIO = 300
"""Two values of one case and metric differ by this factor only if one was divided by 1,000."""
_MAX_TRUNCATED_FRACTION = 0.9


class Cell(NamedTuple):
    line_number: int
    column: str
    case: str
    text: str
    value: float | None
    """None for a label or a missing value."""


def check_last_cell(path: Path, column_cells: Sequence[Cell]) -> None:
    """Reject the last cell of a file without a final line break if it appears to be truncated.

    Complete files lack that line break too: Google Sheets writes none.
    """
    *cells, last = column_cells
    if last.value is None:
        texts = {cell.text for cell in cells}
        is_truncated = last.text not in texts and any(text.startswith(last.text) for text in texts)
    else:
        cells = [cell for cell in cells if cell.value]
        cells = [cell for cell in cells if cell.case == last.case] or cells
        min_value = min((cell.value or 0 for cell in cells), default=0)
        is_truncated = (
            last.text.rstrip(".,").isdigit()
            and last.value < _MAX_TRUNCATED_FRACTION * min_value
            and all(len(last.text) < len(cell.text) for cell in cells)
        )
    if is_truncated:
        raise InputError(
            f"{path}:{last.line_number}: {last.column}: {last.text!r} may be truncated: it is "
            "shorter than the cells above it, and the file ends without a line break. Correct the "
            "row, or add a line break if it is complete."
        )


def check_thousands_separators(
    path: Path, metric_columns: Iterable[Sequence[Cell]], expects_separators: bool
) -> None:
    """Reject a number such as `1.003` if the other cells indicate that it is 1003.

    With `expects_separators`, also reject it unless another cell has an unambiguous decimal point.
    """
    first_ambiguous_cell, has_decimal_point = None, False
    for cells in metric_columns:
        max_value_by_case: dict[str, float] = defaultdict(float)
        ambiguous_cells = []
        for cell in cells:
            if _GROUPED_NUMBER.fullmatch(cell.text):
                ambiguous_cells.append(cell)
            else:
                max_value_by_case[cell.case] = max(max_value_by_case[cell.case], cell.value or 0)
                has_decimal_point |= "." in cell.text
        for cell in ambiguous_cells:
            first_ambiguous_cell = first_ambiguous_cell or cell
            if max_value_by_case[cell.case] > _MIN_SEPARATOR_RATIO * (cell.value or 0):
                raise _build_separator_error(path, cell)
    if expects_separators and first_ambiguous_cell and not has_decimal_point:
        raise _build_separator_error(path, first_ambiguous_cell)


def _build_separator_error(path: Path, cell: Cell) -> InputError:
    return InputError(
        f"{path}:{cell.line_number}: {cell.column}: {cell.text!r} may contain a thousands "
        f"separator. Write {re.sub('[.,]', '', cell.text)}, or {cell.text}0 if it is a decimal."
    )
