"""Numbers as loggers and spreadsheets write them."""

import math
import re
from collections.abc import Iterable

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import quoted
from flower_ppfl.records.reading.options import DecimalMark

MISSING = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "null", "none"})
_SWITCHES = {"false": 0.0, "true": 1.0, "off": 0.0, "on": 1.0}
_NUMERIC = re.compile(r"[-+\u2212(]? *[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[-)]?")
_WHOLE = re.compile(r"-?\d+(\.0+|,0|[.,]\d+[eE][-+]\d\d)")
_MAYBE_GROUPED = re.compile(r"[-+\u2212]? *[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}'\s]\d{{3}})+([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


class Missing:
    """The words and numbers that a user names as standing for no reading."""

    def __init__(self, named: Iterable[str | float] | None) -> None:
        self._words: set[str] = set()
        self.numbers: list[float] = []
        for name in map(str, [named] if isinstance(named, str) else named or ()):
            try:
                self.numbers.append(float(name.replace(",", ".")))
            except ValueError:
                self._words.add(name.strip().casefold())

    def is_word(self, cell: str) -> bool:
        return cell.strip().casefold() in self._words


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in MISSING


def is_numeric(cell: str) -> bool:
    """Tell whether a cell is a number in some spelling."""
    return _NUMERIC.fullmatch(cell.strip()) is not None


def is_switch(cell: str) -> bool:
    return cell.strip().casefold() in _SWITCHES


def whole(cell: str) -> str:
    """Return a name without spaces around it, and a whole number without a fraction.

    A data frame writes 1 as 1.0 once any cell of the column is empty, and NumPy as 1.000e+00.
    """
    text = cell.strip()
    if _WHOLE.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return (
            text.partition(".")[0].partition(",")[0] if "e" not in text.lower() else f"{number:.0f}"
        )
    return text


def parse_number(cell: str, mark: DecimalMark) -> float:
    """Return a cell's value, NaN if it is empty. Raises ValueError if it is no number."""
    if is_missing(cell):
        return math.nan
    if is_switch(cell):
        return _SWITCHES[cell.strip().casefold()]
    # Some loggers pad between the sign and the digits.
    text = re.sub(r"^([-+]) +", r"\1", cell.strip().replace("\u2212", "-"))
    if _GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^-+\d{mark}]", "", text)
    if "_" in text or (mark == "," and "." in text):
        raise ValueError
    return float(text.replace(mark, "."))


def decimal_mark(cells: Iterable[str], separator: str) -> DecimalMark:
    """Find a file's decimal mark, from the first number that can be read in only one way."""
    doubtful = ""
    for cell in cells:
        marks = [character for character in cell if character in ".,"]
        if not marks or not is_numeric(cell):
            continue
        if marks == ["."] and separator == ",":
            return "."
        if not _MAYBE_GROUPED.fullmatch(cell.strip()):
            # A mark that comes twice groups thousands. Otherwise the last one is the decimal mark.
            return "." if (marks[-1] == ".") == (marks.count(marks[-1]) == 1) else ","
        if marks == [","] or separator == ";":
            doubtful = doubtful or cell
    if doubtful:
        raise DataError(
            f"the mark in {quoted(doubtful)} could separate decimals or thousands, and no other "
            "number settles it. Give --decimal point or --decimal comma."
        )
    return "."
