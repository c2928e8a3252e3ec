import pytest

from flower_ppfl.cli import main
from tests.records import databases


@pytest.fixture(scope="session", params=["sqlite", "mariadb", "postgresql"])
def new_database(request):
    if request.param == "sqlite":
        yield lambda: None
    else:
        with getattr(databases, request.param)() as make:
            yield make


@pytest.fixture
def db(new_database):
    return new_database()


@pytest.fixture
def node(tmp_path):
    (folder := tmp_path / "node").mkdir()
    return folder


@pytest.fixture
def run(node, capsys):
    """Run a command for the node, and return what it printed."""

    def run(*arguments, status=0):
        found = main([*map(str, arguments), "--node", str(node)])
        said = "".join(capsys.readouterr())
        assert found == status, said
        return said

    return run


@pytest.fixture
def ingest(tmp_path, node, run):
    def ingest(content, *arguments, config=None, status=0, name="log.csv"):
        (path := tmp_path / name).write_text(content)
        if config:
            (node / "factory.toml").write_text(config)
        return run("ingest", path, *arguments, status=status)

    return ingest
