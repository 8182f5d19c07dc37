"""Keep every change to a table as Parquet, with the row before and after, and when it committed.

    tailrace run -D s3.endpoint=URL examples/cdc_audit_log.py SOURCE_DSN s3://bucket/audit

It needs the postgres extra, and a source with wal_level=logical and the tables of shop/tables.sql.
S3's keys come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. A local folder works too.
"""

import sys

import tailrace as tr

if len(sys.argv) != 3:
    sys.exit(__doc__)
source_dsn, folder = sys.argv[1:]

env = tr.StreamExecutionEnvironment()
orders = env.from_source(tr.PostgresCDC(source_dsn).table("public.orders"))
orders.changelog().sink_to(tr.FileSink(folder, format="parquet"))
env.execute("audit-log")
