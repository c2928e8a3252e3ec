"""What follows training in the demo: rewards, a dispute, and a sealed detection report."""

import json
import shutil
from pathlib import Path

from flower_ppfl.audit import audit_export, audit_store, export
from flower_ppfl.chain.accounts import node_account
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.core import storage
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.roster import write_roster
from flower_ppfl.demo.factories import factory_folders, write_fresh_readings
from flower_ppfl.demo.narrator import Narrator
from flower_ppfl.demo.source import Source
from flower_ppfl.detection.centre import Centre, centre_folder
from flower_ppfl.detection.detector import detect
from flower_ppfl.detection.sealed import seal_report
from flower_ppfl.errors import VerificationError
from flower_ppfl.records import load_factory, open_store, schema
from flower_ppfl.records.store import STORE_FILE, parse_readings

EXPORT, EDITED_STORE, FRESH_READINGS = "export.csv", "edited.sqlite", "fresh-readings.csv"


def show_rewards(narrator: Narrator) -> dict[str, float]:
    """Return each factory's tokens by address."""
    on_chain = open_chain(create=False).rewards.balances()
    balances: dict[str, float] = {}
    for name, folder in factory_folders().items():
        address = node_account(folder, create=False).address
        if not on_chain.get(address):
            raise VerificationError(f"{name} was not paid. See `flower-ppfl rewards`.")
        balances[address] = float(on_chain[address])
        narrator.say(f"{name}  {address}  {balances[address]:,.0f} tokens")
    return balances


def dispute(name: str, narrator: Narrator) -> tuple[int, list[str]]:
    """Audit a factory's export, and then its database with one reading edited.

    Returns the number of rows that passed the first audit, and the findings of the second.
    """
    folder = factory_folders()[name]
    honest, edited = storage.home() / EXPORT, storage.home() / EDITED_STORE
    export(folder, honest)
    verdict = audit_export(honest)
    if verdict.status != 0:
        raise VerificationError(
            f"The audit of {honest} did not pass. Run `flower-ppfl audit` on it."
        )
    narrator.say(
        f"{name} exports its {verdict.records:,} stored rows, one for each device's part of a "
        "record. All match the chain."
    )
    shutil.copy(folder / STORE_FILE, edited)
    signal = _edit_first_reading(edited)
    findings = audit_store(folder, str(edited)).findings
    if not findings:
        raise VerificationError(f"The audit missed the edit in {edited}.")
    narrator.say(f"We add 0.001 to one {signal} in a copy of its database. The audit finds:")
    for finding in findings:
        narrator.say(finding)
    return verdict.records, findings


def detect_fault(name: str, source: Source, narrator: Narrator) -> dict[str, int]:
    """Have a factory report to the centre, and return the counts that the centre reads."""
    centre, folders = Centre(centre_folder()), factory_folders()
    write_roster(centre.roster, {load_identity(f).public: who for who, f in folders.items()})
    readings, sealed = storage.home() / FRESH_READINGS, storage.home() / "detection.sealed"
    write_fresh_readings(readings, source)
    findings = detect(readings, load_factory(folders[name]), folders[name])
    sealed.write_bytes(seal_report(findings, load_identity(folders[name]), centre.key))
    narrator.say(f"A machine at {name} is healthy for half a file, then has an inner-race fault.")
    report = centre.accept(sealed)
    narrator.say(f"The centre opens the report of {report.factory}. {report.findings.summary()}")
    try:
        centre.accept(sealed)
    except VerificationError:
        narrator.say("Sent again, the same report is refused as a replay.")
        return report.findings.counts()
    raise VerificationError(f"The centre accepted {sealed} twice.")


def _edit_first_reading(database: Path) -> str:
    """Change a stored value behind the store's back, and return its signal's name."""
    table = schema.records
    with open_store(database.parent, str(database)) as store, store.writing() as connection:
        first = connection.execute(table.select().order_by(table.c.id).limit(1)).one()
        readings = parse_readings(first.id, first.readings)
        signal = next(iter(readings))
        readings[signal] += 0.001
        edit = table.update().where(table.c.id == first.id)
        connection.execute(edit.values(readings=json.dumps(readings, separators=(",", ":"))))
    return signal
