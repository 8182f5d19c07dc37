"""Drivers of the sink operator, and a new PostgreSQL database to write to."""

import pytest

from tests.sinks.driving import Driver


@pytest.fixture
def drive(tmp_path):
    drivers = []

    def start(*sinks, **options):
        drivers.append(Driver(tmp_path, *sinks, **options))
        return drivers[-1]

    yield start
    for driver in drivers:
        for operator in driver.attempts:
            operator.close()


@pytest.fixture
def db(postgres):
    return postgres.new_database()
