"""How a file was read, for its owner to check."""

from dataclasses import dataclass, field

import numpy as np

from flower_ppfl.errors import DataError
from flower_ppfl.logs import logger
from flower_ppfl.records.names import counted, folded, listed, quoted
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.times import format_time

TOO_FEW_CELLS = "with too few cells"
_FIRST_ROWS = 5


@dataclass(repr=False)
class Description:
    """The columns, time zone and unit that were used, and what was left out."""

    time: str = ""
    signals: dict[str, None] = field(default_factory=dict)
    label: str = ""
    machines: dict[str, None] = field(default_factory=dict)
    devices: dict[str, None] = field(default_factory=dict)
    #: The columns of quality flags, and how many readings they flagged as bad.
    flags: list[str] = field(default_factory=list)
    flagged: int = 0
    #: The columns that were not read.
    left_out: list[str] = field(default_factory=list)
    #: Those of them that hold text, and that nobody asked to leave out.
    text: list[str] = field(default_factory=list)
    #: How many rows were not read, for each reason.
    skipped: dict[str, int] = field(default_factory=dict)
    #: Why the last line waits for a later run, if it does.
    held_back: str = ""
    #: The last row may be half written.
    unended: bool = False
    rows: int = 0
    span: tuple[int, int] | None = None
    #: The first rows, as cells of text.
    first_rows: list[list[str]] = field(default_factory=list)

    def add(self, readings: Readings) -> None:
        self.rows += len(readings)
        self.unended |= bool(readings.doubt.any())
        self.signals |= dict.fromkeys(readings.signals)
        if readings.labelled_whole:
            self.label = f"{quoted(readings.labels[0])}, for the whole file"
        if readings.machine:
            self.machines[readings.machine] = None
        if readings.device:
            self.devices[readings.device] = None
        if readings.times is not None:
            counts = readings.times.view(np.int64)
            times = [*(self.span or ()), int(counts.min()), int(counts.max())]
            self.span = min(times), max(times)
        for row in range(min(len(readings), _FIRST_ROWS - len(self.first_rows))):
            values = zip(readings.signals[:20], readings.values[row].tolist(), strict=False)
            key = readings.positions if readings.times is None else readings.times.view(np.int64)
            self.first_rows.append(
                [
                    f"row {key[row]}" if readings.times is None else format_time(int(key[row])),
                    *filter(None, (readings.machine, readings.device)),
                    *(f"{name}={'missing' if np.isnan(x) else x}" for name, x in values),
                    *([f"label {quoted(label)}"] if (label := readings.labels[row]) else []),
                ]
            )

    def skip(self, count: int, reason: str) -> None:
        if count:
            self.skipped[reason] = self.skipped.get(reason, 0) + count

    def hold_back(self, cause: str) -> None:
        self.held_back = (
            f"{cause} This is the last row, and may be half written. "
            "Ingest the file again when it has grown, or give --finished."
        )

    def require_any(self, devices: list[str]) -> None:
        """Refuse a file whose device column names none of these devices."""
        if (
            self.devices
            and devices
            and {*map(folded, self.devices)}.isdisjoint(map(folded, devices))
        ):
            raise DataError(
                f"the file has the devices {listed(list(self.devices))}, not {listed(devices)}. "
                "Check --device-column and the factory config, or leave out --device."
            )

    def warn(self) -> None:
        """Log what a caller who does not see the description must still hear of."""
        if self.text:
            logger.warning("Columns of text are left out: %s.", listed(self.text))
        if self.flagged:
            logger.warning("%s flagged as bad.", counted(self.flagged, "reading"))
        if short := self.skipped.get(TOO_FEW_CELLS):
            logger.warning("Left out %s %s.", counted(short, "row"), TOO_FEW_CELLS)
        if self.held_back:
            logger.warning("Held back: %s", self.held_back)

    def lines(self) -> list[str]:
        """Return a line for each fact."""
        span = " to ".join(map(format_time, self.span or ()))
        unended = self.unended and not self.held_back
        flagged = f"with {counted(self.flagged, 'reading')} flagged as bad"
        facts = [
            ("Rows", f"{self.rows:,}, from {span}" if span else f"{self.rows:,}"),
            ("Time", self.time or "none, so rows are known by their position"),
            ("Signals", listed(list(self.signals))),
            ("Label", self.label or "none"),
            ("Machines", listed(list(self.machines))),
            ("Devices", listed(list(self.devices))),
            ("Quality", f"{listed(self.flags)}, {flagged}" if self.flags else ""),
            ("Columns left out", listed(self.left_out)),
            *(("Left out", f"{counted(n, 'row')} {why}") for why, n in self.skipped.items()),
            ("Held back", self.held_back),
            ("Last row", "may be half written, and can be completed later" if unended else ""),
        ]
        return [f"{title}: {text}" for title, text in facts if text]
