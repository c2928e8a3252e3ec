"""Real database servers, each on a Unix socket in a folder of its own."""

import os
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy


def _program(name, *folders):
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))


def _lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextmanager
def _server(set_up, command, url, user=None):
    """Yield a function that makes an empty database and returns its URL."""
    # A socket's path is too long in pytest's own folders.
    with tempfile.TemporaryDirectory(prefix="ppfl-db-") as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        subprocess.run([part.format(folder) for part in set_up], check=True, **options)
        process = subprocess.Popen([part.format(folder) for part in command], **options)
        engine = sqlalchemy.create_engine(url.format(folder), isolation_level="AUTOCOMMIT")

        def new_database():
            name = f"db_{uuid.uuid4().hex}"
            with engine.connect() as connection:
                connection.exec_driver_sql(f"CREATE DATABASE {name}")
            return str(engine.url.set(database=name, drivername=engine.url.get_backend_name()))

        try:
            _wait(engine, process)
            yield new_database
        finally:
            engine.dispose()
            process.terminate()
            process.wait(60)


def _wait(engine, process):
    deadline = time.monotonic() + 120
    while True:
        try:
            return engine.connect().close()
        except sqlalchemy.exc.OperationalError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextmanager
def mariadb():
    server, install = _program("mariadbd", "/usr/sbin"), _program("mariadb-install-db")
    if not server or not install:
        _lacking("MariaDB is not installed: run .ci/install-mariadb")
    common = ["--no-defaults", "--datadir={}/data", "--innodb-log-file-size=16M"]
    common += ["--user=root"] if os.geteuid() == 0 else []
    with _server(
        [install, *common, "--auth-root-authentication-method=normal", "--skip-test-db"],
        [server, *common, "--skip-networking", "--socket={}/socket"],
        "mysql+pymysql://root@/mysql?unix_socket={}/socket&ssl_disabled=true",
    ) as new_database:
        yield new_database


@contextmanager
def postgresql():
    initdb = _program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))
    if not initdb:
        _lacking("PostgreSQL is not installed: run .ci/install-postgresql")
    with _server(
        [initdb, "--no-sync", "--auth=trust", "--username=ppfl", "--encoding=UTF8", "{}/data"],
        [str(Path(initdb).with_name("postgres")), "-D", "{}/data", "-k", "{}", "-h", "", "-F"],
        "postgresql+psycopg://ppfl@/postgres?host={}",
        user="nobody" if os.geteuid() == 0 else None,  # PostgreSQL refuses to run as root.
    ) as new_database:
        yield new_database
