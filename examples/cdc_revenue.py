"""Join orders with customers into a live table of revenue per country.

    python examples/cdc_revenue.py SOURCE_DSN TARGET_DSN

It needs the postgres extra, and a source with wal_level=logical and the tables of shop/tables.sql.
`make demo-cdc` runs it on a throwaway server.
"""

import sys

import tailrace as tr

if len(sys.argv) != 3:
    sys.exit(__doc__)
source_dsn, target_dsn = sys.argv[1:]

env = tr.StreamExecutionEnvironment()
env.enable_checkpointing("1s")
shop = tr.PostgresCDC(source_dsn)
orders = env.from_source(shop.table("public.orders"))
customers = env.from_source(shop.table("public.customers"))
(
    orders.join(customers, left_on="customer_id", right_on="id")
    .key_by("country")
    .agg(orders=tr.count(), revenue=tr.sum("amount"))
    .sink_to(tr.PostgresSink(target_dsn, "revenue", key="country"))
)
env.execute("revenue")
