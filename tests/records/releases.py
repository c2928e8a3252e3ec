"""What releases stored, put back as they left it."""

import gzip
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import sqlalchemy

from flower_ppfl.audit.merkle import verify_inclusion
from flower_ppfl.chain.roots import Anchor

SAMPLES = Path(__file__).parents[1] / "samples/records"
_DRIVERS = {"mysql": "mysql+pymysql", "postgresql": "postgresql+psycopg"}


def restore(name, folder, db=None):
    """Make a node's folder of a sample. On a server, its store gets the tables of its release."""
    packed = SAMPLES / f"{name}.sqlite.gz"
    if not packed.exists():
        shutil.copytree(SAMPLES / name, folder, dirs_exist_ok=True)
        packed = folder / "records.sqlite.gz"
    (file := folder / "records.sqlite").write_bytes(gzip.decompress(packed.read_bytes()))
    if db is None:
        return
    url, tables = sqlalchemy.make_url(db), sqlalchemy.MetaData()
    source = sqlalchemy.create_engine(f"sqlite:///{file}")
    server = sqlalchemy.create_engine(url.set(drivername=_DRIVERS[url.drivername]))
    tables.reflect(source)
    with source.connect() as old, server.begin() as new:
        # The tables of version 1 are among those of version 2.
        for statement in (SAMPLES / f"tables-v2.{url.drivername}.sql").read_text().splitlines():
            if re.search(r"(?:TABLE|ON) (\w+)", statement)[1] in tables.tables:
                new.exec_driver_sql(statement)
        for name, table in tables.tables.items():
            rows = [row._asdict() for row in old.execute(table.select())]
            for row in rows:
                if name not in ("ppfl_store", "ppfl_batches"):
                    row.pop("id", None)  # The server numbers them, as it did for the release.
                new.execute(sqlalchemy.table(name, *map(sqlalchemy.column, row)).insert(), row)
    source.dispose()
    server.dispose()
    file.unlink()


def frozen_chain(folder):
    """Return a chain that has a sample's anchors, and the address that made them."""
    proof = json.loads((folder / "proof.json").read_text())
    stated = json.loads((folder / "anchors.json").read_text())
    anchors = [Anchor(**one | {"root": bytes.fromhex(one["root"])}) for one in stated]

    def verify(_, root, leaf, index, path):
        verify_inclusion(leaf, index, next(a.count for a in anchors if a.root == root), path, root)

    roots = SimpleNamespace(address=proof["registry"], anchors=lambda _: anchors, verify=verify)
    return SimpleNamespace(chain_id=int(proof["chain"]), roots=roots), proof["organisation"]
