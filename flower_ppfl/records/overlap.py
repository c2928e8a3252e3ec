"""Windows that share readings. An epsilon covers a reading only if one record holds it.

Device noise takes windows that do not overlap, and DP-SGD thins out stored ones. Version 1 of the
store did neither, so the node's ledger is told how far its windows overlap.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import Connection, func, select

from flower_ppfl.errors import ConfigError
from flower_ppfl.records import schema
from flower_ppfl.records.factory import DeviceSettings, Factory
from flower_ppfl.records.steps import Step, Window
from flower_ppfl.records.times import SECOND


def overlap(device: DeviceSettings) -> int:
    """Return the most windows that the device's steps put one reading in."""
    window = _window(device)
    return math.ceil(window.size / (window.hop or window.size)) if window else 1


def steps_without_overlap(device: DeviceSettings) -> Sequence[Step]:
    """Keep every nth window. A multiple of the hop leaves it in step with other devices."""
    return [
        step.model_copy(update={"hop": step.hop * overlap(device)})
        if isinstance(step, Window) and step.hop
        else step
        for step in device.steps
    ]


def record_overlap(connection: Connection, device: DeviceSettings, *, raw: bool) -> None:
    """Call this before storing a device's records, since its config may change afterwards."""
    table, now = schema.overlaps, overlap(device) if raw else 1
    own = table.c.device == device.name
    known = connection.scalar(select(table.c.raw).where(own))
    if known is None:
        inherited = _inherited(connection, device)
        connection.execute(table.insert().values(device=device.name, inherited=inherited, raw=now))
    elif known < now:
        connection.execute(table.update().where(own).values(raw=now))


def stored_overlap(connection: Connection, factory: Factory) -> int:
    """Return n, such that every nth training record shares no reading with the others taken."""
    stride = 1
    for device in factory.devices:
        inherited, raw = _stored(connection, device)
        stride = max(stride, inherited, 1 if factory.device_noise else raw)
    return stride


def thinning(connection: Connection, factory: Factory) -> int:
    """Return `stored_overlap` for DP-SGD, which cannot thin out the members of a block."""
    stride = stored_overlap(connection, factory)
    if stride > 1 and factory.device_noise and _largest_block(connection) > 1:
        raise ConfigError(
            "This store holds block means of windows that overlap, and DP-SGD's epsilon would not "
            "cover a reading that is in several. Train without DP-SGD, or start a new database."
        )
    return stride


def tell_ledger(connection: Connection, folder: Path, factory: Factory, store_id: str) -> None:
    """Raise the ledger's figures to what the windows of version 1 really cost."""
    windows = max((_stored(connection, device)[0] for device in factory.devices), default=1)
    if windows > 1:
        from flower_ppfl.noise import Ledger

        block = _largest_block(connection)
        Ledger(folder).record_overlap(f"store {store_id}", windows=windows, block=block)


def _stored(connection: Connection, device: DeviceSettings) -> tuple[int, int]:
    """Return the overlap of the windows from version 1, and of later raw ones."""
    table = schema.tables(connection).overlaps.c
    query = select(table.inherited, table.raw).where(table.device == device.name)
    if row := connection.execute(query).first():
        return row.inherited, row.raw
    return _inherited(connection, device), 1


def _inherited(connection: Connection, device: DeviceSettings) -> int:
    """Version 1 kept each window's hop, and only the config has its size."""
    records, members = schema.records.c, schema.members.c
    training = select(records.id).where(records.device == device.name, records.test == 0)
    window = _window(device)
    if window is None or connection.scalar(training.limit(1)) is None:
        return 1
    most = overlap(device)
    spans = select(func.avg(members.last - members.position)).where(
        members.device == device.name, members.last > members.position
    )
    # The config's hop may have been widened since.
    per_microsecond = (device.sample_rate or 0) / SECOND
    for kind, rows in ((members.source != "", 1), (members.source == "", per_microsecond)):
        if rows and (span := connection.scalar(spans.where(kind))):
            hop = float(span) * rows + 1
            # A clock that drifts a little must not count as an overlap.
            most = max(most, math.ceil(window.size / hop - 0.05))
    return most


def _largest_block(connection: Connection) -> int:
    return int(connection.scalar(select(func.max(schema.records.c.block))) or 1)


def _window(device: DeviceSettings) -> Window | None:
    return next((step for step in device.steps if isinstance(step, Window)), None)
