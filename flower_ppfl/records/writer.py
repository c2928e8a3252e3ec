"""Adds one device's rows to the store, and knows which are there already."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, Table, select

from flower_ppfl.errors import ConfigError
from flower_ppfl.records import schema
from flower_ppfl.records.names import folded
from flower_ppfl.records.rows import Extent, Rows
from flower_ppfl.records.store import new_salts, parse_readings


class Writer:
    """Works inside the caller's transaction. Rows that it looks up must be of one source.

    In a dry run ``connection`` leads to a scratch store, and the ``real`` one is only read.
    """

    def __init__(
        self, connection: Connection, real: Connection | None, device: str, *, test: bool
    ) -> None:
        self.connection, self.device = connection, device
        self._real, self._test = real, test

    def select(self, table: Table, query: Any) -> list[Any]:
        """Return the rows of a query of this table, from the real store too."""
        found = list(self.connection.execute(query))
        if self._real and (table in schema.FIRST_TABLES or schema.is_current(self._real)):
            found += self._real.execute(query)
        return found

    def find(self, table: Table, rows: Rows, *columns: str) -> list[Any]:
        """Return ``position`` and these columns of what a table has under the rows' keys."""
        keys = rows.keys
        query = select(*(table.c[name] for name in ("position", *columns))).where(
            table.c.device == self.device, table.c.source == rows.sources[0]
        )
        # A file that follows on from the store is settled by one look at the index.
        nearby = query.where(table.c.position.between(int(keys.min()), int(keys.max()))).limit(1)
        if not self.select(table, nearby):
            return []
        return self.select(table, query.where(table.c.position.in_(keys.tolist())))

    def used(self, rows: Rows, previous: Extent | None = None) -> NDArray[np.bool_]:
        """Tell which rows have a reading that went into a stored window or block."""
        if not rows.windows:
            return np.isin(rows.keys, [key for (key,) in self.find(schema.members, rows)])
        table, first = schema.members.c, int(rows.keys.min())
        own = select(table.position, table.last).where(
            table.device == self.device, table.source == rows.sources[0]
        )
        before = own.where(table.position < first).order_by(table.position.desc()).limit(1)
        among = own.where(table.position.between(first, int(rows.lasts.max())))
        taken = [*self.select(schema.members, before), *self.select(schema.members, among)]
        return rows.sharing({(key, last) for key, last in taken}, previous)

    def complete(self, row: Rows, *, changed: bool) -> None:
        """Take one row in place of its unfinished record, which must not be anchored if changed."""
        identity = {"device": self.device, "source": row.sources[0], "position": int(row.keys[0])}
        if changed:
            fields = {"readings": row.texts()[0]} | (
                {"label": row.labels[0]} if row.labels[0] else {}
            )
            self.connection.execute(schema.records.update().filter_by(**identity).values(fields))
        self.connection.execute(schema.unfinished.delete().filter_by(**identity))
        self._mark_unfinished(row)

    def add_raw(self, rows: Rows) -> None:
        noised = select(schema.header.c.one).where(schema.header.c.noised == 1)
        if not self._test and self.select(schema.header, noised):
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

    def require_same_steps(self, outputs: Sequence[str]) -> None:
        """Readings that were noised alone are not found among windows, nor the other way round."""
        table = schema.records.c
        query = select(table.id, table.readings).where(
            table.device == self.device, table.noised == 1
        )
        for record in self.select(schema.records, query.limit(1)):
            stored = parse_readings(record.id, record.readings)
            if {*map(folded, stored)}.isdisjoint(map(folded, outputs)):
                raise ConfigError(
                    f"The device {self.device!r} has noised records of other signals or steps "
                    "than the config has now, so a reading could be noised twice. Restore the "
                    "config, or start a new database."
                )

    def _remember(self, rows: Rows) -> None:
        self.connection.execute(
            schema.members.insert(),
            [
                {"device": self.device, "source": source, "position": key, "last": last}
                for source, (key, last) in zip(rows.sources.tolist(), rows.extents(), strict=True)
            ],
        )

    def _mark_unfinished(self, rows: Rows) -> None:
        for row in np.flatnonzero(rows.doubt):
            fields = {"position": int(rows.keys[row]), "doubt": int(rows.doubt[row])}
            self.connection.execute(
                schema.unfinished.insert(),
                {"device": self.device, "source": rows.sources[row], **fields},
            )

    def _insert(self, rows: Rows, *, noised: bool, block: int) -> None:
        shared = {
            "device": self.device,
            "test": int(self._test),
            "noised": int(noised),
            "block": block,
        }
        columns = (rows.sources, rows.keys, rows.times, rows.labels)
        self.connection.execute(
            schema.records.insert(),
            [
                {
                    **shared,
                    "source": source,
                    "position": key,
                    "time": time,
                    "readings": text,
                    "label": label,
                    "salt": salt,
                }
                for source, key, time, label, text, salt in zip(
                    *(column.tolist() for column in columns),
                    rows.texts(),
                    new_salts(len(rows)),
                    strict=True,
                )
            ],
        )
