"""What is said later about the records of a time range: a label, or that they are void.

Both stand beside the records, which never change.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Connection, bindparam, case, func, select

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import schema
from flower_ppfl.records.factory import Factory, node_factory
from flower_ppfl.records.names import checked_name, folded, listed
from flower_ppfl.records.overlap import steps_without_overlap
from flower_ppfl.records.reading.options import time_zone
from flower_ppfl.records.schema import Tables
from flower_ppfl.records.steps import Window
from flower_ppfl.records.store import annotate, choose_machine, newest_label, open_store
from flower_ppfl.records.times import SECOND, format_time, microseconds

_PAGE = 5000


@dataclass(frozen=True)
class Labelled:
    """What `add_label` did with the records in its range, counted for each device."""

    #: The label, as the config spells it.
    label: str
    #: Records that now have it, and did not before.
    added: int
    #: Those among them that had another label.
    replaced: int
    #: Records that had it already.
    unchanged: int
    #: The range in UTC, for a person to check.
    span: str


@dataclass(frozen=True)
class Voided:
    """What `void_records` did, counted for each device."""

    records: int
    #: Those among them that have noise, and whose readings cannot be stored again.
    noised: int
    #: The range in UTC, for a person to check.
    span: str


@dataclass(frozen=True)
class _Range:
    """The records of one machine that a time range chooses, inside a transaction."""

    connection: Connection
    tables: Tables
    chosen: ColumnElement[bool]
    #: Their distinct ``device``, ``test``, ``noised`` and ``block``.
    kinds: Sequence[Any]
    span: str

    def pages(self, extra: Any) -> Iterator[Sequence[Any]]:
        """Yield each record's identity, time, ``extra`` and id, some records at a time."""
        table = self.tables.records.c
        columns = *table[*schema.IDENTITY, "time"], extra, table.id
        query = select(*columns).where(self.chosen).order_by(table.id).limit(_PAGE)
        after = (self.connection.scalar(select(func.min(table.id))) or 0) - 1
        while page := self.connection.execute(query.where(table.id > after)).all():
            after = page[-1].id
            yield page


def add_label(
    folder: str | os.PathLike[str],
    label: str,
    start: datetime,
    end: datetime,
    db: str | None = None,
    *,
    machine: str | None = None,
    device: str | None = None,
    factory: Factory | None = None,
    dry_run: bool = False,
) -> Labelled:
    """Give a label to the stored records from ``start`` to before ``end``, all or none.

    Parameters
    ----------
    folder, db, factory
        As for `open_store`.
    label
        One of the config's classes, if it lists any.
    start, end
        A window goes by the time of its middle reading. Times without a zone are in the one that
        the machine's logs were read in, or the config's. They are refused if that leaves a doubt.
    machine
        Whose records to label. It is needed if the store has several; ``""`` is the unnamed one.
    device
        Needed if there are several devices, unless the config lists them as parts of one record.
    dry_run
        Count the records, and label none.
    """
    factory = factory or node_factory(Path(folder))
    label = _as_class(checked_name(label, "label"), factory)
    with _range(
        folder, db, factory, (start, end), machine, device, by_middle=True, dry_run=dry_run
    ) as found:
        _require_budget(found.kinds, factory)
        # The newest label of any part counts, so a part's own does not show the record's.
        always = device is not None and len(factory.devices) > 1
        added = replaced = unchanged = 0
        for page in found.pages(newest_label(found.tables)):
            new = [record for record in page if folded(record[-2] or "") != folded(label)]
            added += len(new)
            replaced += sum(record[-2] is not None for record in new)
            unchanged += len(page) - len(new)
            if not dry_run:
                rows = [(*record[:-2], label) for record in (page if always else new)]
                annotate(found.connection, schema.labels.c.label, rows)
        return Labelled(label, added, replaced, unchanged, found.span)


def void_records(
    folder: str | os.PathLike[str],
    reason: str,
    start: datetime,
    end: datetime,
    db: str | None = None,
    *,
    machine: str | None = None,
    device: str | None = None,
    factory: Factory | None = None,
    dry_run: bool = False,
) -> Voided:
    """Take back the records from ``start`` to before ``end``, which were stored by mistake.

    Training leaves them out, and readings without noise can be stored in their place. They stay
    in the store, and are anchored and exported together with the ``reason``. A window goes by its
    own time, which is its first reading's. The other parameters are those of `add_label`.
    """
    factory, reason = factory or node_factory(Path(folder)), checked_name(reason, "reason")
    with _range(
        folder, db, factory, (start, end), machine, device, by_middle=False, dry_run=dry_run
    ) as found:
        count = noised = 0
        for page in found.pages(found.tables.records.c.noised):
            raw = [record for record in page if not record.noised]
            count, noised = count + len(page), noised + len(page) - len(raw)
            if not dry_run:
                rows = [(*record[:-2], reason) for record in page]
                annotate(found.connection, schema.voids.c.reason, rows)
                _free(found.connection, raw)
        return Voided(count, noised, found.span)


def _free(connection: Connection, records: Sequence[Any]) -> None:
    """Forget that these records' readings went into windows, or were half written."""
    names = schema.IDENTITY[:4]
    keys = [dict(zip(names, record, strict=False)) for record in records]
    for table in (schema.members, schema.unfinished) if keys else ():
        if connection.scalar(select(table.c.position).limit(1)) is not None:
            same = (table.c[name] == bindparam(name) for name in names)
            connection.execute(table.delete().where(*same), keys)


@contextmanager
def _range(
    folder: str | os.PathLike[str],
    db: str | None,
    factory: Factory,
    ends: tuple[datetime, datetime],
    machine: str | None,
    device: str | None,
    *,
    by_middle: bool,
    dry_run: bool,
) -> Iterator[_Range]:
    with (
        open_store(folder, db, factory=factory) as store,
        store.reading() if dry_run else store.writing() as connection,
    ):
        tables = schema.tables(connection)
        table, machine = tables.records.c, choose_machine(connection, machine)
        # Joined to a text, a name keeps the database from sorting its records for each page.
        own = (table.machine + "" == machine) & ~tables.voided
        if any(getattr(end, "tzinfo", UTC) is None for end in ends):
            zone = _zone(connection, tables, own, factory)
            ends = (
                ends[0].replace(tzinfo=ends[0].tzinfo or zone),
                ends[1].replace(tzinfo=ends[1].tzinfo or zone),
            )
        first, until = map(microseconds, ends)
        if first >= until:
            raise ConfigError("The time range is empty. Give a --from before --until.")
        span = f"from {format_time(first)} to before {format_time(until)}"
        time = table.time + (_middle(connection, tables, factory) if by_middle else 0)
        within = own & (time >= first) & (time < until)
        columns = table["device", "test", "noised", "block"]
        if not (kinds := connection.execute(select(*columns).where(within).distinct()).all()):
            raise DataError(
                f"No record is stored {span}. Check the times and their zone against "
                "flower-ppfl records, or ingest the log first."
            )
        devices = _devices({kind.device for kind in kinds}, device, factory)
        chosen = within & (table.device + "").in_(devices)
        yield _Range(connection, tables, chosen, [k for k in kinds if k.device in devices], span)


def _zone(
    connection: Connection, tables: Tables, own: ColumnElement[bool], factory: Factory
) -> tzinfo:
    """Return the zone that a time without one must be in, or refuse if there are two."""
    used = set(connection.scalars(select(tables.records.c.origin).where(own).distinct()))
    origins = connection.execute(select(*tables.origins.c["id", "zone"]))
    zones = {zone for origin, zone in origins if origin in used}
    if configured := factory.reading.timezone:
        # A log in UTC or with offsets says nothing against the zone that the plant works in.
        if not any(_named_zone(zone) for zone in zones - {"UTC", str(configured)}):
            return configured
    elif 0 not in used and len(zones) < 2 and (only := _named_zone(min(zones, default="UTC"))):
        return only
    read_in = sorted(zones) + ["a zone that the store did not keep"] * (0 in used)
    raise ConfigError(
        f"These times have no zone, and the logs were read in {' and '.join(read_in)}. "
        "Give --timezone, or times with an offset like 2025-01-31T08:00+01:00."
    )


def _named_zone(name: str) -> tzinfo | None:
    try:
        return UTC if name == "UTC" else time_zone(name)
    except ValueError:
        return None


def _middle(connection: Connection, tables: Tables, factory: Factory) -> ColumnElement[int]:
    """Return how long after a record's time its middle reading lies.

    Versions 1 and 2 did not keep that, so it comes from the config's window, and from the sample
    rate or else the usual distance of those records.
    """
    table, cases = tables.records.c, []
    for device in factory.devices:
        steps = steps_without_overlap(device) if factory.device_noise else device.steps
        old = (table.origin == 0) & (table.machine == "") & (table.device == device.name)
        for window in (step for step in steps if isinstance(step, Window)):
            times = connection.scalars(select(table.time).where(old).limit(1000)).all()
            if device.sample_rate:
                step = SECOND / device.sample_rate
            elif len(times) > 1:
                step = float(np.median(np.diff(np.sort(times)))) / (window.hop or window.size)
            else:
                continue
            cases.append((old, round(window.size // 2 * step)))
    return case(*cases, else_=table.middle) if cases else table.middle


def _as_class(label: str, factory: Factory) -> str:
    spelling = {folded(name): name for name in factory.classes}
    if spelling and folded(label) not in spelling:
        raise DataError(
            f"The label {label!r} is not one of {', '.join(factory.classes)}. "
            "Correct it, or add it to [labels] classes."
        )
    return spelling.get(folded(label), label)


def _devices(found: set[str], wanted: str | None, factory: Factory) -> list[str]:
    if wanted is not None:
        alike = [name for name in found if folded(name) == folded(wanted)]
        chosen = [wanted] if wanted in found else alike
        if len(chosen) == 1:
            return chosen
    elif len(found) == 1 or found <= {device.name for device in factory.devices}:
        return sorted(found)
    raise ConfigError(
        f"The records of that time are from {listed(sorted(found))}. Choose one with --device."
    )


def _require_budget(kinds: Sequence[Any], factory: Factory) -> None:
    """A label costs nothing only where labels are public, and a record is one row or window."""
    training = [kind for kind in kinds if not kind.test]
    if any(kind.block > 1 for kind in training):
        raise ConfigError(
            "Records of that time are noised means of blocks, whose members may lie on both sides "
            "of the range. Blocks get their labels at ingest: from a column, or with --label."
        )
    protected = any(kind.noised or factory.device_noise for kind in training)
    if protected and not factory.public_labels:
        raise ConfigError(
            "Under device noise labels are private, and the budget cannot hide one that covers a "
            "whole range. If labels are no secret, set public = true in [labels] of the node's "
            "config, or of the one that --config names."
        )
