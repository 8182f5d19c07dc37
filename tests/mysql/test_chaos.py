"""Transfers in the source while all else is killed."""

import random
import time
from contextlib import suppress

import pymysql

from tests.support.cdc_chaos import FORMS, TABLES, run_chaos
from tests.support.servers import Postgres
from tests.support.servers.mysql import series


@FORMS
def test_every_read_of_the_target_balances_and_it_ends_equal(db, cluster, tmp_path, rounds):
    sizes = dict(zip(TABLES, (30_000 + 100_000 * rounds, 20, 2), strict=True))
    for table, (key, balance) in TABLES.items():
        db.run(
            f"CREATE TABLE {table} ({key} INT PRIMARY KEY, {balance} INT, filler CHAR(84))",
            f"INSERT INTO {table} SELECT n, 0, '' FROM {series(sizes[table])} ORDER BY n",
            f"ANALYZE TABLE {table}",
        )
    chance = random.Random(rounds)

    def traffic():
        with suppress(pymysql.OperationalError), db.connect() as link, link.cursor() as cursor:
            for _ in range(100):
                amount = chance.randint(-5000, 5000)
                link.begin()
                for table, (key, balance) in TABLES.items():
                    change = f"UPDATE {table} SET {balance} = {balance} + %s WHERE {key} = %s"
                    cursor.execute(change, (amount, chance.randrange(sizes[table])))
                link.commit()
                time.sleep(0.005)

    with Postgres(tmp_path) as target:
        run_chaos(
            cluster, "MySQLCDC", db, target.new_database(), traffic, rounds, seed=db.server.name
        )
    cluster.run("cancel", "bank")
