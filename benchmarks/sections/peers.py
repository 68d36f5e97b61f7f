"""Our server beside other Python MCP servers, doing the same work."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache

import uvloop

from benchmarks import environment, report
from benchmarks.comparisons import COMPARISONS, MCPZ_SETTINGS, Comparison, Row
from benchmarks.load import CONNECTIONS, Figures, run_round
from benchmarks.operations import Operation
from benchmarks.options import Options
from benchmarks.processes import Server, serve
from benchmarks.sites import Site, open_site

PACKAGES = [
    "django-mcp-tools",
    "mcp",
    "fastmcp",
    "aiohttp-tiny-mcp",
    "django-mcpz",
    "django",
    "pydantic",
    "psycopg",
    "uvicorn",
    "uvloop",
    "aiohttp",
]


def run(options: Options) -> None:
    chosen = _chosen_rows(options.rows)
    python = environment.prepare(options.python)
    rounds, seconds = _schedule(options)
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    with open_site(python) as site:
        site_of = _site_finder(site)
        report.heading("Against other servers")
        report.paragraph(
            f"{report.versions(python, PACKAGES)}, PostgreSQL {site.postgres_version()}."
        )
        report.paragraph(
            f"One worker and {CONNECTIONS} keep-alive connections on loopback. After a warm-up, "
            f"the servers take turns for {rounds} rounds of {seconds:g} s, and each figure is the "
            "median. Every response is checked. CPU is that of the server's process, without "
            "PostgreSQL's. All run on uvicorn with uvloop, but aiohttp-tiny-mcp, which runs on "
            "aiohttp with uvloop. Django has `startproject`'s middleware and a pool of PostgreSQL "
            "connections. Ours has its default settings: it checks a token, counts a rate limit "
            "(raised, so that it is never reached) and writes an audit row."
        )
        if options.profile:
            report.paragraph("These servers ran under cProfile, which slows them several times.")
        for name, rows in chosen.items():
            _show(COMPARISONS[name], _measure(site_of, name, rows, options))


def _site_finder(site: Site) -> Callable[[Row], Site]:
    """Each further database is filled only if a row needs it."""
    on_sqlite = cache(site.on_sqlite)

    @cache
    def mcpz() -> Site:
        token = site.run("benchmarks.peers.mcpz.seed", env=site.env(module=MCPZ_SETTINGS))
        return replace(site, token=token)

    def site_of(row: Row) -> Site:
        if row.sqlite:
            return on_sqlite()
        return mcpz() if row.module == MCPZ_SETTINGS else site

    return site_of


def _schedule(options: Options) -> tuple[int, float]:
    rounds, seconds = (2, 0.4) if options.quick else (15, 0.4)
    return rounds, options.seconds or seconds


def _chosen_rows(patterns: list[str]) -> dict[str, dict[str, Row]]:
    known = [(name, key) for name, each in COMPARISONS.items() for key in each.rows]
    paths = [f"{name}/{key}" for name, key in known]
    for pattern in patterns:
        if not any(fnmatch(path, pattern) for path in paths):
            sys.exit(f"No row matches {pattern!r}. Choose from: {', '.join(paths)}.")
    chosen: dict[str, dict[str, Row]] = {}
    for name, key in known:
        if any(fnmatch(f"{name}/{key}", pattern) for pattern in patterns or ["*"]):
            chosen.setdefault(name, {})[key] = COMPARISONS[name].rows[key]
    return chosen


def _measure(
    site_of: Callable[[Row], Site], name: str, rows: Mapping[str, Row], options: Options
) -> dict[str, Figures]:
    comparison, (rounds, seconds) = COMPARISONS[name], _schedule(options)
    servers: dict[str, Server] = {}
    operations: dict[str, Operation] = {}

    def take_turn(key: str, seconds: float) -> Figures:
        token = "" if "ALLOW_ANONYMOUS" in comparison.settings else site_of(rows[key]).token
        try:
            return uvloop.run(run_round(servers[key], operations[key], seconds, token))
        except Exception as error:
            error.add_note(f"In the row {name}/{key}.")
            raise

    with ExitStack() as stack:
        for key, row in rows.items():
            site, tools = site_of(row), comparison.tools
            env = site.env(
                comparison.settings,
                tools=tools,
                module=row.module,
                own_middleware=comparison.own_middleware,
            )
            profile = options.profile and options.profile / f"{name}-{key}.prof"
            server = serve(site.python, row.command, env, profile)
            servers[key] = stack.enter_context(server)
            operations[key] = row.operation or comparison.operation(tools)
            report.progress(f"{name}/{key} is process {servers[key].pid}")
            for _ in range(2):  # The warm-up. The first turn may go on loading code.
                take_turn(key, seconds)
        results: dict[str, list[Figures]] = {key: [] for key in rows}
        for number in range(rounds):
            for key in reversed(list(rows)) if number % 2 else rows:
                results[key].append(take_turn(key, seconds))
        for key in servers:
            if "Traceback" in servers[key].log():  # A failure to write an audit row fails no call.
                raise RuntimeError(f"The server of {name}/{key} logged an error.")
    return {key: Figures.median(each) for key, each in results.items()}


def _show(comparison: Comparison, results: Mapping[str, Figures]) -> None:
    against = [key for key in comparison.against if key in results]
    ratios = [f"÷ {comparison.rows[key].label}" for key in against]
    report.heading(comparison.title, level=3)
    report.paragraph(comparison.note)
    report.table(
        ["Server", "CPU per call (µs)", *ratios, "Calls a second", "p99 (ms)"],
        (
            [
                comparison.rows[key].label,
                f"{figures.cpu * 1e6:,.0f}",
                *(f"{figures.cpu / results[other].cpu:.2f}" for other in against),
                f"{figures.throughput:,.0f}",
                f"{figures.p99 * 1e3:,.1f}",
            ]
            for key, figures in results.items()
        ),
    )
