"""pgbench against the source while all else is killed."""

import subprocess

from tests.support.cdc_chaos import FORMS, run_chaos
from tests.support.servers import Postgres


@FORMS
def test_every_read_of_the_target_balances_and_it_ends_equal(
    postgres, db, cluster, tmp_path, rounds
):
    pgbench = [postgres.bin / "pgbench", db.dsn]
    subprocess.run([*pgbench, "-i", "-q", "-s", str(1 + rounds)], check=True, capture_output=True)

    def traffic():
        subprocess.run([*pgbench, "-n", "-c", "2", "-T", "1", "-R", "200"], capture_output=True)

    with Postgres(tmp_path) as other:
        target = other.new_database()
        run_chaos(cluster, "PostgresCDC", db, target, traffic, rounds, seed=rounds)
    cluster.run("cancel", "bank")
