"""What a row means that comes again: nothing, a later label, or the rest of its line."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import DataError
from flower_ppfl.records import schema
from flower_ppfl.records.labels import insert_labels
from flower_ppfl.records.names import folded
from flower_ppfl.records.rows import Rows
from flower_ppfl.records.store import parse_readings
from flower_ppfl.records.summary import Summary
from flower_ppfl.records.writer import Writer

_COLUMNS = "id", "device", "source", "time", "readings", "label", "noised", "block", "batch"
Place = Callable[[int], str]


def take_repeats(
    writer: Writer, rows: Rows, place: Place, summary: Summary, *, noised: bool
) -> NDArray[np.bool_]:
    """Tell which rows have a record already, and take from them what that record lacks.

    ``noised`` says that the rows are under device noise. Their private labels must be left out.
    """
    stored = {record.position: record for record in writer.find(schema.records, rows, *_COLUMNS)}
    repeated = np.isin(rows.keys, list(stored))
    if not stored:
        return repeated
    unfinished = {key for (key,) in writer.find(schema.unfinished, rows)}
    relabelled = {}
    keys, texts = rows.keys.tolist(), rows.texts()
    for row in np.flatnonzero(repeated).tolist():
        key, label = keys[row], rows.labels[row]
        record = stored[key]
        other_label = bool(label) and folded(label) != folded(record.label or "")
        # A noised record has nothing left to compare.
        other_values = not (
            record.noised or record.readings == texts[row] or _same(rows, row, record)
        )
        if key in unfinished and not noised:
            # A whole line may also bring a label that comes later, which changes no record.
            changed = other_values or (other_label and bool(record.label or rows.doubt[row]))
            if changed and record.batch is None:
                writer.complete(rows[np.array([row])], changed=True)
                summary.completed += 1
                continue
            if other_values:
                summary.incomplete += 1
                continue
            if not changed:
                writer.complete(rows[np.array([row])], changed=False)
        if other_values and not rows.doubt[row] and key not in unfinished:
            known_by, option = ("position", "--source") if record.source else ("time", "--device")
            raise DataError(
                f"{place(row)}: the device {writer.device!r} already has other readings for this "
                f"{known_by}. Stored records never change, so correct the file or use another "
                f"{option}."
            )
        may_label = record.block == 1 and (noised or not record.noised)
        if other_label and may_label and not other_values:
            relabelled[row] = record
        else:
            summary.duplicates += 1
    if relabelled:
        added = _add_labels(writer, rows, relabelled, unfinished, place)
        summary.labelled += added
        summary.duplicates += len(relabelled) - added
    return repeated


def _add_labels(
    writer: Writer, rows: Rows, records: dict[int, Any], unfinished: set[int], place: Place
) -> int:
    """Label the records that have no label. A log that comes again must not undo a correction."""
    later = defaultdict(set)
    for position, label in writer.find(schema.labels, rows, "label"):
        later[position].add(folded(label))
    new = []
    for row, record in records.items():
        label, had = rows.labels[row], later[record.position] | {folded(record.label or "")}
        if folded(label) in had:
            continue
        # An anchored record may have the start of its label, from a half-written line.
        was_cut = record.position in unfinished and all(map(folded(label).startswith, had))
        if had == {""} or was_cut:
            new.append((record, label))
        elif not rows.doubt[row]:
            raise DataError(
                f"{place(row)}: this record is stored with another label than {label!r}. "
                "Correct the file, or change the record's label with flower-ppfl label."
            )
    insert_labels(writer.connection, new)
    return len(new)


def _same(rows: Rows, row: int, record: Any) -> bool:
    """Allow for a spreadsheet's 15 digits and spelling, and for features from another NumPy."""
    stored = parse_readings(record.id, record.readings)
    values = {folded(name): value for name, value in stored.items()}
    return len(values) == len(rows.signals) and all(
        math.isclose(values.get(folded(name), math.nan), value, rel_tol=1e-13)
        for name, value in zip(rows.signals, rows.values[row].tolist(), strict=True)
    )
