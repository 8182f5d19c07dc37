"""A new database on MySQL and on MariaDB, and captures of its tables."""

import pytest

from tests.mysql.capture import Capture


@pytest.fixture(params=["mysql", "mariadb"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def db(server):
    return server.new_database()


@pytest.fixture
def capture(db):
    """Makes a Capture of tables of `db`, and closes it afterwards."""
    made = []

    def make(*tables, **how):
        made.append(Capture(how.pop("dsn", db.dsn), tables, **how))
        return made[-1]

    yield make
    for each in made:
        each.close()
