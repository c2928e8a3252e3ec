"""A PostgreSQL user who does not own the database."""

import re
import uuid

import pytest
import sqlalchemy

from flower_ppfl.errors import StorageError
from flower_ppfl.records import open_store

pytestmark = pytest.mark.parametrize("new_database", ["postgresql"], indirect=True)


def as_owner(db, *statements):
    engine = sqlalchemy.create_engine(
        db.replace("://", "+psycopg://"), poolclass=sqlalchemy.NullPool
    )
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


@pytest.fixture
def guest(db):
    """The URL of a user with all rights on the database, and a name that needs quotes."""
    url, name = sqlalchemy.make_url(db), f"Plant-{uuid.uuid4().hex}"
    as_owner(db, f'CREATE USER "{name}"', f'GRANT ALL ON DATABASE {url.database} TO "{name}"')
    return str(url.set(username=name))


@pytest.mark.parametrize(
    "rights",
    [
        "REVOKE CREATE ON SCHEMA public FROM PUBLIC",  # The default from PostgreSQL 15.
        "REVOKE ALL ON SCHEMA public FROM PUBLIC",
        "CREATE SCHEMA plant; GRANT USAGE ON SCHEMA plant TO PUBLIC; "
        "ALTER DATABASE {} SET search_path = plant",
    ],
    ids=["default", "no usage", "another schema"],
)
def test_the_grant_that_the_error_names_is_enough(tmp_path, db, guest, rights):
    as_owner(db, rights.format(sqlalchemy.make_url(db).database))
    with pytest.raises(StorageError, match="ON SCHEMA") as caught:
        open_store(tmp_path, guest, create=True)
    as_owner(db, re.search("GRANT [^;]+", str(caught.value))[0])
    with open_store(tmp_path, guest, create=True) as store:
        assert list(store.records()) == []


def test_another_users_store_is_not_taken_for_a_stopped_server(tmp_path, db, guest):
    open_store(tmp_path, db, create=True).close()
    with pytest.raises(StorageError, match="Connect as the owner"):
        open_store(tmp_path, guest)
