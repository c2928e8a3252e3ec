"""The columns in which a historian or an OPC server says whether a reading can be trusted."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import folded, quoted
from flower_ppfl.records.reading.numbers import is_missing, is_numeric, whole
from flower_ppfl.records.reading.options import ReadOptions

_NAMES = "quality(?:code|flag|status)?|qual|qc|validity|valid|isgood|questionable"
# These name other things more often, so their cells must speak for them.
_LOOSE_NAMES = "statuscode|status|state|flag"
_NAME = re.compile(rf"(.*?)\W*(?:({_NAMES})|{_LOOSE_NAMES})")
_OPC_WORD = re.compile(r"good|bad|uncertain", re.IGNORECASE)
_GOOD_WORD = re.compile(r"good.*|g|ok|valid|true|yes")
_BAD_WORD = re.compile(r"(bad|uncertain).*|b|questionable|invalid|false|no")
_OPC_DA_GOOD = range(192, 256)


@dataclass(frozen=True)
class Flags:
    """A column of quality flags, and the columns of readings that it speaks for."""

    column: int
    name: str
    signals: tuple[int, ...]
    #: Tells from a folded cell whether it is good, or gives None if that is not known.
    rule: Callable[[str], bool | None]

    def is_good(self, cell: str) -> bool:
        good = is_missing(cell) or self.rule(folded(whole(cell)))
        if good is None:
            raise DataError(
                f"{quoted(cell)} in the column {quoted(self.name)} could flag a reading as good or "
                "as bad. Name the good flags with --good. If these are no flags, name the column "
                "with --signals, --label-column or --ignore."
            )
        return good


def flagged_name(name: str, cells: Sequence[str], options: ReadOptions) -> str | None:
    """Tell whether a column holds flags: ``""`` for the whole row, or else its signal's name."""
    if (found := _NAME.fullmatch(folded(name))) is None:
        return None
    present = [whole(cell) for cell in cells if not is_missing(cell)]
    if found[2]:
        # A quality of 6.5 is a measurement.
        flags = not any(is_numeric(cell) and not cell.lstrip("-").isdigit() for cell in present)
    elif present and {*map(folded, present)} <= {*map(folded, options.classes)}:
        flags = False
    else:
        words = any(map(_OPC_WORD.match, present)) and (
            all(map(_OPC_WORD.match, present))
            or any(re.match("(?i:bad|uncertain)[_A-Z]", cell) for cell in present)
        )
        codes = "192" in present or found[0].endswith("statuscode")
        flags = words or codes or bool(options.good and not options.quality_column)
    return found[1] if flags else None


def flag_rule(
    name: str, cells: Sequence[str], good: Sequence[str] | None
) -> Callable[[str], bool | None]:
    """Choose how to read a column's flags. A number alone says nothing: 0 is good in OPC UA."""
    if good:
        named = {folded(whole(str(flag))) for flag in good}
        return named.__contains__
    key, opc_da = folded(name), "192" in map(whole, cells)

    def rule(cell: str) -> bool | None:
        if key.endswith("questionable"):
            return {"false": True, "0": True, "true": False, "1": False}.get(cell)
        if not cell.isdecimal() or len(cell) > 20:
            return (
                True if _GOOD_WORD.fullmatch(cell) else False if _BAD_WORD.fullmatch(cell) else None
            )
        if opc_da:
            return int(cell) % 256 in _OPC_DA_GOOD
        return cell == "1" if key.endswith(("validity", "valid", "isgood")) else None

    return rule
