"""How long the admin's pages take with many tools and a long audit log."""

import json
import statistics
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import psycopg

from benchmarks import environment, report
from benchmarks.host.admin_pages import BUSY_KEY, OBJECT
from benchmarks.options import Options
from benchmarks.sites import RELEASE, Site, open_site
from benchmarks.workload import catalog_names
from mcp_tools.declarations.registry import DEFAULT_KEY

TOOLS, DAYS = 1_000, 14
MAX_SECONDS = 1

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
    rows, repeats = (100_000, 3) if options.quick else (1_000_000, 9)
    with open_site(environment.prepare(options.python)) as site:
        released = site.twin(sqlite=False, released=True)
        report.progress(f"Writing {rows:,} audit rows, for this code and for {RELEASE}")
        _fill(site, rows, with_changes=True)
        _fill(released, rows, with_changes=False)
        report.progress("Opening the admin's pages")
        visits = _visit(site, released, 1 + repeats)
        version = site.postgres_version()
    report.heading("Admin pages")
    report.paragraph(
        f"{TOOLS:,} tools, as many tokens and sessions, and {rows:,} audit rows spread evenly over "
        f"the last {DAYS} days, each with one change, on PostgreSQL {version} with its default "
        "settings. The much-changed object's calls are among the oldest. A superuser opens each "
        f"page through Django's test client, taking turns with the first release, {RELEASE}, which "
        "has the same calls and records no changes. The first visit also loads templates and "
        f"fills caches; the targets apply to the median of the next {repeats}."
    )
    table, medians = [], {}
    for label, ((first, _), *later) in visits.items():
        median = medians[label] = statistics.median(seconds for seconds, _ in later)
        figures = [f"{first * 1e3:,.0f}", f"{median * 1e3:,.0f}", later[-1][1]]
        verdict = "" if label.startswith(RELEASE) else report.verdict(median < MAX_SECONDS)
        table.append([label, *figures, verdict])
    report.table(
        ["Page", "First visit (ms)", "Median (ms)", "Queries", f"Under {MAX_SECONDS} s"], table
    )
    slowest: defaultdict[str, float] = defaultdict(float)
    for label, median in medians.items():
        subject = RELEASE if label.startswith(RELEASE) else label.partition(", by ")[0]
        slowest[subject] = max(slowest[subject], median)
    report.targets(
        [
            (
                f"{subject}: no search is slower than {RELEASE}'s slowest",
                f"{median / slowest[RELEASE]:.2f}x",
                median <= slowest[RELEASE],
            )
            for subject, median in slowest.items()
            if subject.startswith(OBJECT)
        ]
    )


def _fill(site: Site, rows: int, *, with_changes: bool) -> None:
    values = {"rows": rows, "days": DAYS, "registry": DEFAULT_KEY, "tools": catalog_names(TOOLS)}
    server = site.database.info.dsn
    with psycopg.connect(server, dbname=site.database_name, autocommit=True) as database:
        database.execute(_INSERT_CALLS, values)
        if with_changes:
            database.execute(_INSERT_CHANGES, [BUSY_KEY])
        database.execute("VACUUM ANALYZE")
        database.execute("CHECKPOINT")  # Or it would be written during the measurements.


def _visit(current: Site, released: Site, rounds: int) -> dict[str, list[tuple[float, int]]]:
    """Each page's seconds and queries in each round. The sites take turns."""
    visits = defaultdict(list)
    with ExitStack() as stack:
        browsers: dict[str, Any] = {}
        for prefix, site in (("", current), (f"{RELEASE}, ", released)):
            browser = subprocess.Popen(
                [site.python, "-m", "benchmarks.host.admin_pages", site.database_name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=site.env(tools=TOOLS),
                cwd=site.code,
                text=True,
            )
            browsers[prefix] = stack.enter_context(browser)
        for _ in range(rounds):
            for prefix, process in browsers.items():
                print(file=process.stdin, flush=True)
                for label, visit in json.loads(process.stdout.readline()).items():
                    visits[prefix + label].append(visit)
    return visits
