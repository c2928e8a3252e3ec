"""Gives a store today's tables, whether it has none or those of an earlier version."""

import secrets

from sqlalchemy import Connection, Table, UniqueConstraint, inspect, select
from sqlalchemy.schema import CreateColumn

from flower_ppfl.records import schema


def migrate(connection: Connection) -> None:
    """Change no value that is stored. The caller keeps other writers out, and commits.

    MySQL commits after each table. A store that is left so still reads as its old version, and
    the next call goes on from there.
    """
    found = inspect(connection)
    for table in schema.metadata.sorted_tables:
        if not found.has_table(table.name):
            table.create(connection)
            continue
        kept = [column["name"] for column in found.get_columns(table.name)]
        if len(kept) < len(table.c):
            (_rebuild if connection.dialect.name == "sqlite" else _alter)(connection, table, kept)
    if connection.scalar(select(schema.header.c.one)) is None:
        row = {"one": 1, "version": schema.VERSION, "id": secrets.token_hex(16), "noised": 0}
        connection.execute(schema.header.insert(), row)
    outdated = schema.header.update().where(schema.header.c.version < schema.VERSION)
    connection.execute(outdated.values(version=schema.VERSION))


def _rebuild(connection: Connection, table: Table, kept: list[str]) -> None:
    """Copy the table, as SQLite cannot change a key in place."""
    for index in table.indexes:
        index.drop(connection)
    connection.exec_driver_sql(f"ALTER TABLE {table.name} RENAME TO ppfl_outdated")
    table.create(connection)
    names = ", ".join(kept)
    connection.exec_driver_sql(
        f"INSERT INTO {table.name} ({names}) SELECT {names} FROM ppfl_outdated"
    )
    connection.exec_driver_sql("DROP TABLE ppfl_outdated")


def _alter(connection: Connection, table: Table, kept: list[str]) -> None:
    """Add the columns and widen the key in one statement, which is atomic in MySQL too."""
    mysql = connection.dialect.name == "mysql"
    changes = [
        f"ADD COLUMN {CreateColumn(column).compile(connection)}"
        for column in table.c
        if column.name not in kept
    ]
    for key in table.constraints:
        if isinstance(key, UniqueConstraint):
            changes += (
                f"DROP {'INDEX' if mysql else 'CONSTRAINT'} {key.name}",
                f"ADD CONSTRAINT {key.name} UNIQUE ({', '.join(key.columns.keys())})",
            )
    if "machine" in (primary := table.primary_key.columns.keys()):
        changes += (
            "DROP PRIMARY KEY" if mysql else f"DROP CONSTRAINT {table.name}_pkey",
            f"ADD PRIMARY KEY ({', '.join(primary)})",
        )
    connection.exec_driver_sql(f"ALTER TABLE {table.name} {', '.join(changes)}")
