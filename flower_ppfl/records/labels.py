"""Labels that come after their records. They stand beside the records, which never change."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import schema
from flower_ppfl.records.factory import Factory, node_factory
from flower_ppfl.records.names import checked_name, folded, listed
from flower_ppfl.records.store import new_salts, newest_label, open_store
from flower_ppfl.records.times import format_time, microseconds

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


def add_label(
    folder: str | os.PathLike[str],
    label: str,
    start: datetime,
    end: datetime,
    db: str | None = None,
    *,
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
        UTC, unless they have a zone. A window goes by the time of its first reading.
    device
        Whose records to label. It is needed if there are several devices, unless the config
        lists them as the parts of one record.
    dry_run
        Count the records, and label none.
    """
    factory = factory or node_factory(Path(folder))
    label = _as_class(checked_name(label, "label"), factory)
    table, first, until = schema.records.c, microseconds(start), microseconds(end)
    if first >= until:
        raise ConfigError("The time range is empty. Give a --from before --until.")
    within = (table.time >= first) & (table.time < until)
    with (
        open_store(folder, db, factory=factory) as store,
        store.reading() if dry_run else store.writing() as connection,
    ):
        kinds = connection.execute(
            select(table.device, table.test, table.noised, table.block).where(within).distinct()
        ).all()
        if not kinds:
            raise DataError(
                f"No record is stored from {format_time(first)} to {format_time(until)}. Check "
                "the times and their zone against flower-ppfl records, or ingest the log first."
            )
        devices = _devices({kind.device for kind in kinds}, device, factory)
        _require_budget([kind for kind in kinds if kind.device in devices], factory)
        # The newest label of any part counts, so a part's own does not show the record's.
        always = device is not None and len(factory.devices) > 1
        # Joined to a text, the device keeps the database from sorting its records for each page.
        chosen = within & (table.device + "").in_(devices)
        return _label(connection, chosen, label, always=always, dry_run=dry_run)


def insert_labels(connection: Connection, labelled: Sequence[tuple[Any, str]]) -> None:
    """Store each label beside its row of the records' table, inside the caller's transaction."""
    if not labelled:
        return
    table = schema.labels.c
    last = connection.scalar(select(table.added).order_by(table.id.desc()).limit(1))
    # The newest label counts, even if the clock was set back.
    added = max(microseconds(datetime.now(UTC)), (last or 0) + 1)
    connection.execute(
        schema.labels.insert(),
        [
            {
                "device": record.device,
                "source": record.source,
                "position": record.position,
                "time": record.time,
                "label": label,
                "added": added,
                "salt": salt,
            }
            for (record, label), salt in zip(labelled, new_salts(len(labelled)), strict=True)
        ],
    )


def _label(
    connection: Connection, chosen: ColumnElement[bool], label: str, *, always: bool, dry_run: bool
) -> Labelled:
    table = schema.records.c
    columns = *table["id", "device", "source", "position", "time"], newest_label(connection)
    query = select(*columns).where(chosen).order_by(table.id).limit(_PAGE)
    added = replaced = unchanged = 0
    after = (connection.scalar(select(func.min(table.id))) or 0) - 1
    while page := connection.execute(query.where(table.id > after)).all():
        after = page[-1].id
        new = [record for record in page if folded(record.newest_label or "") != folded(label)]
        added += len(new)
        replaced += sum(record.newest_label is not None for record in new)
        unchanged += len(page) - len(new)
        if not dry_run:
            insert_labels(connection, [(record, label) for record in (page if always else new)])
    return Labelled(label, added, replaced, unchanged)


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
