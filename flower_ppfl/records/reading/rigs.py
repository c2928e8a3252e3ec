"""The files of test rigs: Case Western Reserve's, Southeast University's and LabVIEW's."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flower_ppfl.errors import DataError
from flower_ppfl.records.reading.roles import ColumnRoles
from flower_ppfl.records.reading.table import Row
from flower_ppfl.records.readings import Readings

CWRU_RATE = 12_000
MAX_SAMPLES = 20_000_000
_CWRU_CHANNELS = ("DE", "FE", "BA")
_CWRU_VARIABLE = re.compile(r"X(\d{1,6})_(DE|FE|BA)_time")
_CWRU_HEALTHY = range(97, 101)
# No file stores its rate. These record numbers are the healthy and the 48 kHz drive-end series.
_CWRU_48_KHZ = frozenset(
    number
    for first in (97, 109, 122, 135, 148, 161, 174, 189, 201, 213, 226, 238, 250, 262)
    for number in range(first, first + 4)
) | {173, 217}
_CWRU_LABELS = {"normal": "normal", "ir": "inner", "or": "outer", "b": "ball"}
_SEU_LABELS = {"health": "normal", "comb": "combined"}


def read_cwru(path: Path) -> Readings:
    """Read a recording at 12 kHz. Its record number is its source, so renaming changes nothing."""
    from scipy import io

    recordings: defaultdict[int, dict[str, str]] = defaultdict(dict)
    with path.open("rb") as file:
        for name, shape, _ in _from_matlab(io.whosmat, file):
            if (variable := _CWRU_VARIABLE.fullmatch(name)) and min(shape) == 1:
                if np.prod(shape, dtype=float) > MAX_SAMPLES:
                    raise DataError(f"{name} has over {MAX_SAMPLES:,} samples. Split it.")
                recordings[int(variable[1])][variable[2]] = name
        if not recordings:
            raise DataError("no variable is named like X105_DE_time. Export other data as CSV.")
        # Some files also hold a copy of the recording before, or one channel of another.
        number = max(recordings, key=lambda n: (str(n) == path.stem, len(recordings[n]), n))
        channels = [channel for channel in _CWRU_CHANNELS if channel in recordings[number]]
        names = [recordings[number][channel] for channel in channels]
        file.seek(0)
        variables = _from_matlab(io.loadmat, file, variable_names=names)
    if len({variables[name].size for name in names}) > 1:
        raise DataError(f"the channels of recording {number} differ in length.")
    readings = Readings(channels, np.column_stack([variables[name].ravel() for name in names]))
    values = readings.values
    if number in _CWRU_48_KHZ:
        from scipy.signal import resample_poly

        values = resample_poly(values, 1, 4, padtype="mean")
    fault = re.match(r"(normal)|(ir|or|b)0\d\d", path.name.casefold())
    label = _CWRU_LABELS[fault[1] or fault[2]] if fault else None
    if number in _CWRU_HEALTHY:
        label = "normal"
    return Readings(channels, values, None, label, f"cwru-{number}", CWRU_RATE)


def _from_matlab(read: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return read(*arguments, **options)
    except Exception:  # SciPy raises a dozen unrelated types for a damaged file.
        raise DataError(
            "this is not a whole MATLAB file of version 7 or older. Copy or save it again."
        ) from None


def seu_roles(sample: Sequence[Row], signals: Sequence[str] | None) -> ColumnRoles | None:
    """Recognise the rig's header. Its title and row count are often wrong, so neither is used."""
    starts = [cells[0].strip().casefold() for _, cells in sample[:20]]
    if "legend" not in starts or "data" not in starts:
        return None
    legend = sample[starts.index("legend")][1][1:]
    names = [name.strip().casefold() for name in legend if name.strip()]
    body = sample[starts.index("data") + 1 :]
    if not names or not body:
        raise DataError("there are no rows of readings below the header.")
    for signal in signals or ():
        if signal.casefold() not in names:
            raise DataError(f"the rig has no signal {signal!r}, only {', '.join(names)}.")
    columns = tuple(names.index(signal.casefold()) for signal in signals or names)
    return ColumnRoles(
        names, body[0][0], time=(), label=None, signals=columns, asked=tuple(signals or ())
    )


def seu_label(path: Path) -> str | None:
    """Return the condition in a name like ``inner_20_0.csv``."""
    name = re.search(r"([a-z]+)_\d\d_\d", path.stem.casefold())
    return _SEU_LABELS.get(name[1], name[1]) if name else None


def labview_rows(sample: Sequence[Row]) -> Sequence[Row]:
    """Skip the settings above a LabVIEW table, whose rows leave out an empty last column."""
    if sample and sample[0][1][0] == "LabVIEW Measurement":
        for n, (line, names) in enumerate(sample):
            if names[0] == "X_Value":
                return [
                    (line, ["" if name == "Comment" else name for name in names]),
                    *sample[n + 1 :],
                ]
    return sample
