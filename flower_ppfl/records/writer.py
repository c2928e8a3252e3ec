"""Adds a feed's rows to the store, and knows which are there already."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, FromClause, Select, bindparam, select

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import schema
from flower_ppfl.records.feed import Extent, Feed, Rows
from flower_ppfl.records.names import folded
from flower_ppfl.records.overlap import record_overlap
from flower_ppfl.records.schema import Tables
from flower_ppfl.records.store import annotate, insert_columns, new_salts, parse_readings
from flower_ppfl.records.summary import Summary

#: Says where a row came from, for a message.
Place = Callable[[int], str]


_ORIGIN = select(schema.origins.c.id).where(
    *(column == bindparam(column.name) for column in schema.origins.c if not column.primary_key)
)


class Writer:
    """Writes one feed's rows inside the caller's transaction, and counts them in ``summary``.

    Rows that it looks up must be of one source. In a dry run ``connection`` leads to a scratch
    store, and the ``real`` one is only read. A connection that only reads needs its ``tables``.
    """

    def __init__(
        self,
        connection: Connection,
        real: Connection | None,
        feed: Feed,
        summary: Summary,
        *,
        test: bool,
        tables: Tables = schema.CURRENT,
    ) -> None:
        self.connection, self.feed, self.summary, self._test = connection, feed, summary, test
        self.machine, self.device = feed.machine, feed.device.name
        self._stores = [(schema.tables(real), real)] if real else []
        self._stores.append((tables, connection))
        self._origins: dict[tuple[str, bool], int] = {}

    def select(self, query: Callable[[Tables], Select[Any]], **parameters: object) -> list[Any]:
        """Return a query's rows, from the real store too. It may bind the machine and device."""
        parameters |= {"machine": self.machine, "device": self.device}
        found = (one.execute(query(tables), parameters).all() for tables, one in self._stores)
        return [row for rows in found for row in rows]

    def own(self, table: FromClause, *columns: str) -> Select[Any]:
        """Begin a query of what a table has for this machine and device."""
        own = table.c.machine == self.machine, table.c.device == self.device
        return select(*table.c[columns]).where(*own)

    def add_raw(self, rows: Rows, place: Place) -> None:
        """Store the rows that are new, without noise."""
        if self.feed.previous is None and not self._test:
            record_overlap(self.connection, self.feed.device, raw=True)
        if not len(rows := self.new(rows, place)):
            return
        noised = select(schema.header.c.one).where(schema.header.c.noised == 1)
        if not self._test and self.select(lambda _: noised):
            raise ConfigError(
                "This store holds noised records, but no [device_noise] is configured now. "
                "Restore the factory config, or store raw records in another --db."
            )
        self._insert(rows, noised=False, block=1)
        self._mark_unfinished(rows)
        if rows.windows:
            self._remember(rows)

    def add_noised(self, rows: Rows, members: Rows) -> None:
        """Store released rows, and remember every reading that went into them."""
        self.connection.execute(schema.header.update().values(noised=1))
        block = len(members) // len(rows)
        self._insert(rows, noised=True, block=block)
        if block > 1 or members.windows:
            self._remember(members)

    def new(
        self,
        rows: Rows,
        place: Place,
        *,
        noised: bool = False,
        private_labels: bool = False,
        waiting: Rows | None = None,
    ) -> Rows:
        """Return the rows whose readings are neither stored nor ``waiting`` for their block.

        A row that has a record already can give it a later label, or the rest of its line.
        """
        stored, revisions = self._records(rows)
        rows, repeated = replace(rows, revisions=revisions), np.isin(rows.keys, list(stored))
        if stored:
            # A later label is stored as it is, which only a public one may be.
            shown = replace(rows, labels=np.full(len(rows), None)) if private_labels else rows
            self._take_repeats(shown, repeated, stored, place, noised)
        used = self._used(rows, self.feed.previous)
        if waiting:
            used |= rows.sharing(set(waiting.near(rows).extents()), self.feed.previous)
        self.feed.previous = int(rows.keys[-1]), int(rows.lasts[-1])
        self.summary.duplicates += int((used & ~repeated).sum())
        return rows[~(used | repeated)]

    def unstored(self, rows: Rows) -> Rows:
        """Return the rows, of any sources, that have no reading in the store."""
        stored = np.zeros(len(rows), dtype=bool)
        for source in set(rows.sources.tolist()):
            own = rows[rows.sources == source]
            has_record = np.isin(own.keys, list(self._records(own)[0]))
            stored[rows.sources == source] = self._used(own) | has_record
        return rows[~stored]

    def _find(self, rows: Rows, table: str, *columns: str) -> list[Any]:
        """Return the position and these columns of what a table has under the rows' keys."""
        keys, source, most = rows.keys.tolist(), rows.sources[0], 2 * len(rows)
        # A range is far faster than a list, unless it holds many other records.
        ends = {"first": int(rows.keys.min()), "last": int(rows.keys.max()), "most": most}
        found = self.select(lambda t: _by_key(t, table, columns, False), source=source, **ends)
        if len(found) >= most:
            return self.select(lambda t: _by_key(t, table, columns, True), source=source, keys=keys)
        wanted = set(keys) if found else ()
        return [row for row in found if row[0] in wanted]

    def _records(self, rows: Rows) -> tuple[dict[int, Any], NDArray[np.int64]]:
        """Return the records under the rows' keys, and the revision that is each row's."""
        columns = (
            "readings",
            "label",
            "noised",
            "revision",
            "id",
            "block",
            "batch",
            "time",
            "origin",
        )
        stored: dict[int, Any] = {}
        revisions: dict[int, int] = {}
        for record in self._find(rows, "records", *columns):
            key, _, _, noised, revision, *_, voided = record
            # A noised record keeps its place when it is voided, or it could be noised again.
            if voided and not noised:
                revision += 1
            else:
                stored[key] = record
            if revision:
                revisions[key] = max(revision, revisions.get(key, 0))
        if not revisions:
            return stored, rows.revisions
        return stored, np.array([revisions.get(key, 0) for key in rows.keys.tolist()])

    def _used(self, rows: Rows, previous: Extent | None = None) -> NDArray[np.bool_]:
        """Tell which rows have a reading that went into a stored window or block."""
        if not rows.windows:
            found = self._find(rows, "members")
            return np.isin(rows.keys, [key for (key,) in found])
        first, last = int(rows.keys.min()), int(rows.lasts.max())

        def members(tables: Tables) -> Select[Any]:
            table = tables.members
            return self.own(table, "position", "last").where(table.c.source == rows.sources[0])

        def before(tables: Tables) -> Select[Any]:
            position = tables.members.c.position
            return members(tables).where(position < first).order_by(position.desc()).limit(1)

        among = self.select(lambda t: members(t).where(t.members.c.position.between(first, last)))
        return rows.sharing(set(map(tuple, self.select(before) + among)), previous)

    def _take_repeats(
        self,
        rows: Rows,
        repeated: NDArray[np.bool_],
        stored: dict[int, Any],
        place: Place,
        noised: bool,
    ) -> None:
        summary, relabelled = self.summary, {}
        marks = self._find(rows, "unfinished")
        unfinished = {key for (key,) in marks}
        keys, texts, labels = rows.keys.tolist(), rows.texts(), rows.labels.tolist()
        for row in np.flatnonzero(repeated).tolist():
            key, label = keys[row], labels[row]
            record = stored[key]
            if record[1:3] == (texts[row], label) and key not in unfinished:
                summary.duplicates += 1
                continue
            other_label = bool(label) and folded(label) != folded(record.label or "")
            # A noised record has nothing left to compare.
            other_values = not (
                record.noised or record.readings == texts[row] or _same(rows, row, record)
            )
            if key in unfinished and not noised:
                # A whole line may also bring a label that comes later, which changes no record.
                changed = other_values or (other_label and bool(record.label or rows.doubt[row]))
                if changed and record.batch is None:
                    self._complete(rows[np.array([row])], changed=True)
                    summary.completed += 1
                    continue
                if other_values:
                    summary.incomplete += 1
                    continue
                if not changed:
                    self._complete(rows[np.array([row])], changed=False)
            if other_values and not rows.doubt[row] and key not in unfinished:
                raise DataError(f"{place(row)}: {self._conflict(record, rows.sources[0])}")
            may_label = record.block == 1 and not record.voided and (noised or not record.noised)
            if other_label and may_label and not other_values:
                relabelled[row] = record
            else:
                summary.duplicates += 1
        if relabelled:
            added = self._add_labels(rows, relabelled, unfinished, place)
            summary.labelled += added
            summary.duplicates += len(relabelled) - added

    def _conflict(self, record: Any, source: str) -> str:
        whose = f"the device {self.device!r}" + (f" of {self.machine!r}" if self.machine else "")
        known_by, option = ("position", "--source") if source else ("time", "--machine")
        problem = f"{whose} already has other readings for this {known_by}"
        for origin in self.select(lambda t: select(t.origins).filter_by(id=record.origin)):
            if other := self.feed.device.other_steps(origin.steps, origin.sample_rate):
                problem += f", made {other}"
        return (
            f"{problem}. Stored records never change, so correct the file, use another {option}, "
            "or take back the stored ones with flower-ppfl void."
        )

    def _add_labels(
        self, rows: Rows, records: dict[int, Any], unfinished: set[int], place: Place
    ) -> int:
        """Label the records that have none. A log that comes again must not undo a correction."""
        later = defaultdict(set)
        found = self._find(rows, "labels", "revision", "label")
        for position, revision, label in found:
            later[position, revision].add(folded(label))
        new, owner = [], (self.machine, self.device, rows.sources[0])
        for row, record in records.items():
            label = rows.labels[row]
            had = later[record.position, record.revision] | {folded(record.label or "")}
            if folded(label) in had:
                continue
            # An anchored record may have the start of its label, from a half-written line.
            was_cut = record.position in unfinished and all(map(folded(label).startswith, had))
            if had == {""} or was_cut:
                new.append((*owner, record.position, record.revision, record.time, label))
            elif not rows.doubt[row]:
                raise DataError(
                    f"{place(row)}: this record is stored with another label than {label!r}. "
                    "Correct the file, or change the record's label with flower-ppfl label."
                )
        annotate(self.connection, schema.labels.c.label, new)
        return len(new)

    def _complete(self, row: Rows, *, changed: bool) -> None:
        """Take one row in place of its unfinished record, which must not be anchored if changed."""
        identity = {name: column.tolist()[0] for name, column in self._identity(row).items()}
        if changed:
            label = {"label": row.labels[0]} if row.labels[0] else {}
            update = schema.records.update().filter_by(**identity)
            self.connection.execute(update.values(readings=row.texts()[0], **label))
        self.connection.execute(schema.unfinished.delete().filter_by(**identity))
        self._mark_unfinished(row)

    def _identity(self, rows: Rows) -> dict[str, Any]:
        machines, devices = (np.full(len(rows), x, object) for x in (self.machine, self.device))
        columns = machines, devices, rows.sources, rows.keys, rows.revisions
        return dict(zip(schema.IDENTITY, columns, strict=True))

    def _remember(self, rows: Rows) -> None:
        columns = self._identity(rows) | {"last": rows.lasts}
        del columns["revision"]
        insert_columns(self.connection, schema.members, columns)

    def _mark_unfinished(self, rows: Rows) -> None:
        if rows.doubt.any():
            marked = rows[rows.doubt > 0]
            columns = self._identity(marked) | {"doubt": marked.doubt}
            insert_columns(self.connection, schema.unfinished, columns)

    def _insert(self, rows: Rows, *, noised: bool, block: int) -> None:
        insert_columns(
            self.connection,
            schema.records,
            self._identity(rows)
            | {
                "time": rows.times,
                "readings": rows.texts(),
                "label": rows.labels,
                "salt": new_salts(len(rows)),
                "middle": rows.middles,
                "counted": rows.counted,
            },
            test=int(self._test),
            noised=int(noised),
            block=block,
            origin=self._origin(rows.zone, noised),
        )
        self.summary.stored += len(rows)
        self.summary.replaced += int(np.count_nonzero(rows.revisions))

    def _origin(self, zone: str, noised: bool) -> int:
        """Return the row of `schema.origins` that says how the records are made now."""
        if (zone, noised) not in self._origins:
            fields = {
                "machine": self.machine,
                "device": self.device,
                "steps": self.feed.device.stored_steps,
                "sample_rate": self.feed.device.sample_rate or 0.0,
                "zone": zone,
                "noised": int(noised),
            }
            if (origin := self.connection.scalar(_ORIGIN, fields)) is None:
                self.connection.execute(schema.origins.insert(), fields)
                origin = self.connection.execute(_ORIGIN, fields).scalar_one()
            self._origins[zone, noised] = origin
        return self._origins[zone, noised]


@cache
def _by_key(tables: Tables, name: str, columns: tuple[str, ...], listed: bool) -> Select[Any]:
    """Build each query of `Writer._find` only once, since every live reading runs it."""
    table = getattr(tables, name).c
    own = (table[column] == bindparam(column) for column in ("machine", "device", "source"))
    query = select(*table["position", *columns]).where(*own)
    if name == "records":
        query = query.add_columns(tables.voided.label("voided"))
    if listed:
        return query.where(table.position.in_(bindparam("keys", expanding=True)))
    between = table.position.between(bindparam("first"), bindparam("last"))
    return query.where(between).limit(bindparam("most"))


def _same(rows: Rows, row: int, record: Any) -> bool:
    """Allow for a spreadsheet's 15 digits and spelling, and for features from another NumPy."""
    stored = parse_readings(record.id, record.readings)
    values = {folded(name): value for name, value in stored.items()}
    return len(values) == len(rows.signals) and all(
        math.isclose(values.get(folded(name), math.nan), value, rel_tol=1e-13)
        for name, value in zip(rows.signals, rows.values[row].tolist(), strict=True)
    )
