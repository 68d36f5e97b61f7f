"""How long the admin's pages take with many tools and a long audit log."""

import json
import statistics
import sys

from benchmarks import report
from benchmarks.host.admin_pages import BUSY_KEY
from benchmarks.options import Options
from benchmarks.sites import Site, open_site
from benchmarks.workload import catalog_names
from mcp_tools.declarations.registry import DEFAULT_KEY

TOOLS, DAYS = 1_000, 14

# Oldest first, as a real log is written. 997 is prime, so failures fall on every tool.
_INSERT_CALLS = """
INSERT INTO mcp_tools_toolcall (
    started_at, registry, tool, username, token_name, client, revision, arguments,
    outcome, detail, reference, duration_ms, result_size
)
SELECT
    oldest + (now() - oldest) * n / %(rows)s,
    %(registry)s,
    (%(tools)s::text[])[1 + mod(n, cardinality(%(tools)s::text[]))],
    'user' || mod(n, 200),
    'token' || mod(n, 300),
    'client' || mod(n, 7),
    '2026-07-28',
    jsonb_build_object('query', md5(n::text), 'limit', 20),
    CASE WHEN roll < 30 THEN 'error' WHEN roll < 50 THEN 'invalid'
         WHEN roll < 60 THEN 'denied' ELSE 'ok' END,
    CASE WHEN roll < 60 THEN 'The call did not succeed.' ELSE '' END,
    CASE WHEN roll < 30 THEN left(md5(n::text), 12) ELSE '' END,
    1 + mod(n, 499),
    100 + mod(n, 4999)
FROM generate_series(1, %(rows)s) AS n,
    LATERAL (SELECT mod(n, 997) AS roll) AS dice,
    (SELECT date_trunc('day', now(), 'UTC') - make_interval(days => %(days)s - 1) AS oldest) AS span
"""

# One change for each call, so that a search for an object has as many rows again to go through.
# A tenth of the oldest 70,000 calls changed one object, and the others share 50,000 objects.
_INSERT_CHANGES = """
INSERT INTO mcp_tools_change (
    call_id, action, database, model, object_pk, name, keywords, search_text, fields
)
SELECT id, 'updated', 'default', 'host.Product', key, 'Item ' || word,
    'Item ' || word || E'\\nSKU-' || key,
    regexp_replace('sku-' || key || E'\\nitem ' || word, '([0-9]+)', '<\\1>', 'g'),
    '[{"name": "stock", "old": 5, "new": 4}]'
FROM mcp_tools_toolcall,
    LATERAL (SELECT id <= 70000 AND mod(id, 10) = 0 AS is_busy) AS dice,
    LATERAL (SELECT CASE WHEN is_busy THEN %s ELSE mod(id, 50000)::text END AS key) AS product,
    LATERAL (SELECT left(md5('name' || key), 10) AS word) AS naming
"""


def run(options: Options) -> None:
    rows, repeats = 100_000 if options.quick else 1_000_000, 3
    with open_site(sys.executable) as site:
        report.progress(f"Writing {rows:,} audit rows")
        fill(site, rows)
        report.progress("Opening the admin's pages")
        output = site.run(
            "benchmarks.host.admin_pages", str(1 + repeats), env=site.env(tools=TOOLS)
        )
    _, *rounds = json.loads(output)
    report.heading("Admin pages")
    report.paragraph(
        f"{TOOLS:,} tools, as many tokens and sessions, and {rows:,} audit rows spread evenly over "
        f"the last {DAYS} days, each with one change, on PostgreSQL with its default settings. The "
        "much-changed object's calls are among the oldest. A superuser opens each page through "
        f"Django's test client. Each figure is the median of {repeats} visits, after a warm-up."
    )
    report.table(
        ["Page", "Time (ms)", "Queries"],
        (
            [label, f"{statistics.median(each[label][0] for each in rounds) * 1e3:,.0f}", queries]
            for label, (_, queries) in rounds[-1].items()
        ),
    )


def fill(site: Site, rows: int) -> None:
    values = {"rows": rows, "days": DAYS, "registry": DEFAULT_KEY, "tools": catalog_names(TOOLS)}
    site.database.execute(_INSERT_CALLS, values)
    site.database.execute(_INSERT_CHANGES, [BUSY_KEY])
    site.database.execute("VACUUM ANALYZE")
    site.database.execute("CHECKPOINT")  # Or it would be written during the measurements.
