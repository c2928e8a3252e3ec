import pytest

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
