"""Tell what a spreadsheet does to a cell from what a person does."""

import unicodedata
from contextlib import suppress
from decimal import ROUND_DOWN, ROUND_HALF_EVEN, ROUND_HALF_UP, Context, Decimal, InvalidOperation
from enum import Enum

from flower_ppfl.audit.export_format import as_text
from flower_ppfl.errors import DataError
from flower_ppfl.records.reading.numbers import parse_number
from flower_ppfl.records.reading.time_column import TimeColumn
from flower_ppfl.records.times import SECOND

# A spreadsheet keeps 15 digits, and saves no fewer than 6, or 3 in scientific notation.
MOST_DIGITS = 15
_LOSS, _LOSS_SCIENTIFIC = Decimal("1e-5"), Decimal("1e-2")
# pandas reads 17 digits, leading zeros included, and gets the last bits wrong.
_DECIMALS, _BITS = Decimal("1e-16"), Decimal("1e-15")
_DAY = 86_400 * SECOND
_SERIAL_OF_1970 = 25_569


class Likeness(Enum):
    SAME = "the same value, in any spelling"
    ROUNDED = "a number that lost digits"
    INEXACT = "a long number that was read a few bits off, as pandas does by default"
    BLURRED = "a value that lost precision, or can be read in two ways"
    CHANGED = "another value"


def compare_number(cell: str, exact: float, separator: str) -> Likeness:
    text = cell.strip() if separator == "," else cell.strip().replace(",", ".")
    with suppress(ValueError, InvalidOperation):
        if float(text) == exact:
            return Likeness.SAME
        shown, true = Decimal(text), Decimal(repr(exact))
        loss = _LOSS_SCIENTIFIC if "e" in text.lower() else _LOSS
        roundings = (
            Context(prec=max(1, min(digits(text), MOST_DIGITS)), rounding=rule).plus(value)
            for rule in (ROUND_HALF_UP, ROUND_HALF_EVEN, ROUND_DOWN)
            for value in (true, Decimal(exact))
        )
        error = abs(shown - true)
        if error < _DECIMALS and error <= _LOSS * abs(true):
            return Likeness.INEXACT
        if shown in roundings and error <= loss * abs(true):
            return Likeness.ROUNDED
        # Short numbers of everyday size are read exactly.
        if error <= _BITS * abs(true) and (
            digits(repr(exact)) >= MOST_DIGITS or "e" in repr(exact)
        ):
            return Likeness.INEXACT
    readings = set()
    for mark in (".", ","):
        with suppress(ValueError):
            readings.add(parse_number(cell, mark))
    if readings == {exact}:
        return Likeness.SAME
    # Only a comma shows that a locale was at work: 1234 edited to 1.234 is a change.
    return Likeness.BLURRED if exact in readings and "," in cell else Likeness.CHANGED


def compare_time(cell: str, exact: int) -> Likeness:
    readings = []
    for order in ("dmy", "mdy"):
        with suppress(DataError):
            readings.append(TimeColumn("", tuple, date_order=order).parse(cell))
    if exact in readings:
        return Likeness.SAME
    # A spreadsheet that took the cell for a date does not write our "Z" back.
    if not cell.strip().endswith("Z"):
        units = (1000, SECOND, 60 * SECOND)
        if any(t % unit == 0 and abs(t - exact) < unit for t in readings for unit in units):
            return Likeness.BLURRED
        with suppress(ValueError):
            if abs((float(cell.replace(",", ".")) - _SERIAL_OF_1970) * _DAY - exact) < SECOND:
                return Likeness.BLURRED
    return Likeness.CHANGED


def compare_text(cell: str, exact: str) -> Likeness:
    spellings = [as_text(exact), as_text(exact).removeprefix("'"), exact]
    if exact.isdecimal():  # A data frame writes the class 1 as 1.0 once any label is missing.
        spellings += f"{exact}.0", f"{exact},0"
    same = unicodedata.normalize("NFC", cell.strip()) in spellings
    return Likeness.SAME if same else Likeness.CHANGED


def digits(number: str) -> int:
    """Count the significant digits of a number as it is written."""
    mantissa = number.lower().partition("e")[0]
    return len("".join(filter(str.isdigit, mantissa)).strip("0"))
