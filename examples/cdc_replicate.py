"""Keep copies of tables in another database. Its readers see only states that the source had.

    python examples/cdc_replicate.py SOURCE_DSN TARGET_DSN customers orders

It needs the postgres extra, and a source with wal_level=logical. Each table's key must be `id`, as
in shop/tables.sql.
"""

import sys

import tailrace as tr

if len(sys.argv) < 4:
    sys.exit(__doc__)
source_dsn, target_dsn, *tables = sys.argv[1:]

env = tr.StreamExecutionEnvironment()
env.enable_checkpointing("1s")
source = tr.PostgresCDC(source_dsn)
for table in tables:
    env.from_source(source.table(table)).sink_to(tr.PostgresSink(target_dsn, table, key="id"))
env.execute("replicate")
