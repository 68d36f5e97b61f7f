"""The tables of the peers section: the work, who does it, and the targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from benchmarks import operations
from benchmarks.operations import ListTools, Operation
from benchmarks.processes import PORT, daphne, uvicorn
from benchmarks.sites import ROUTER, VIEW
from benchmarks.wire import SESSION, STATELESS

MCPZ_SETTINGS = "benchmarks.peers.mcpz.settings"
UNREACHED_RATE = "100000/s"
LIKE_FOR_LIKE = {"AUDIT": "off", "THROTTLE": None}


@dataclass(frozen=True)
class Row:
    label: str
    command: list[str]
    settings: Mapping[str, object] = field(default_factory=dict)
    module: str = "benchmarks.host.settings"
    scale: int = 1  # Multiplies the comparison's number of tools.


@dataclass(frozen=True)
class Target:
    """Bounds the CPU per request of one row, divided by that of another."""

    text: str
    numerator: str
    denominator: str
    at_least: float = 0
    at_most: float = float("inf")


@dataclass(frozen=True)
class Comparison:
    title: str
    note: str
    operation: Callable[[int], Operation]  # Given the number of tools.
    rows: Mapping[str, Row]
    targets: list[Target]
    revision: str = STATELESS
    anonymous: bool = True
    tools: int = 0


_router = Row("**MCPRouter**", uvicorn(ROUTER), LIKE_FOR_LIKE)
_view = Row("Our view, default middleware", uvicorn(VIEW), LIKE_FOR_LIKE)
_sdk = Row("Official SDK", uvicorn("benchmarks.peers.sdk:json_application"))
_fastmcp = Row("FastMCP", uvicorn("benchmarks.peers.fast:application"))
_tiny = Row("aiohttp-tiny-mcp", ["-m", "benchmarks.peers.tiny", PORT, "memory"])
_mcpz = Row(
    "django-mcpz, default middleware",
    uvicorn("benchmarks.peers.mcpz.asgi:application"),
    module=MCPZ_SETTINGS,
)
_floor = Row("Floor: bare ASGI", uvicorn("benchmarks.peers.floor:application"))

COMPARISONS = {
    "add": Comparison(
        f"Anonymous async `add(a, b)`, {STATELESS}",
        "The default settings write an audit row to PostgreSQL and count the call against a rate "
        f"limit, which is set to {UNREACHED_RATE} here so that it is never reached. django-mcpz "
        "has only sync tools.",
        lambda tools: operations.add,
        {
            "router": _router,
            "defaults": Row(
                "MCPRouter, default settings", uvicorn(ROUTER), {"THROTTLE": UNREACHED_RATE}
            ),
            "daphne": Row("MCPRouter on daphne", daphne(ROUTER), LIKE_FOR_LIKE),
            "view": _view,
            "sdk": _sdk,
            "fastmcp": _fastmcp,
            "tiny": _tiny,
            "mcpz": _mcpz,
            "floor": _floor,
        },
        [
            Target("At least 3x as fast as the SDK", "sdk", "router", at_least=3),
            Target("At least 10x as fast as django-mcpz", "mcpz", "router", at_least=10),
            Target("Faster than aiohttp-tiny-mcp", "tiny", "router", at_least=1),
        ],
    ),
    "session": Comparison(
        f"The same in a session, {SESSION}",
        "Each connection has its own session. MCPRouter reads it from the database for each "
        "request. django-mcpz has no sessions.",
        lambda tools: operations.add,
        {
            "router": replace(_router, label="**MCPRouter**, PostgreSQL"),
            "sdk": Row(
                "Official SDK, in memory, SSE (its default)",
                uvicorn("benchmarks.peers.sdk:default_application"),
            ),
            "sdk-json": replace(_sdk, label="Official SDK, in memory, JSON"),
            "fastmcp": replace(_fastmcp, label="FastMCP, in memory, JSON"),
            "tiny": Row(
                "aiohttp-tiny-mcp, SQLite", ["-m", "benchmarks.peers.tiny", PORT, "sqlite"]
            ),
        },
        [Target("At least 1.5x as fast as the SDK's default", "sdk", "router", at_least=1.5)],
        revision=SESSION,
    ),
    "token": Comparison(
        "A token, then a sync tool that reads 20 rows",
        "PostgreSQL, with Django's connection pool. Each server checks its own kind of stored "
        "token. The floor makes the same two queries through the ORM, in one thread hop.",
        lambda tools: operations.list_products,
        {
            "router": _router,
            "audit": Row("MCPRouter, audit on", uvicorn(ROUTER), {"THROTTLE": None}),
            "view": _view,
            "mcpz": _mcpz,
            "floor": Row(
                "Floor: bare ASGI and the ORM", uvicorn("benchmarks.peers.orm_floor:application")
            ),
        },
        [
            Target("At least 2x as fast as django-mcpz", "mcpz", "router", at_least=2),
            Target("With audit on, at least 1.5x as fast", "mcpz", "audit", at_least=1.5),
            Target("Our view costs at most 1.2x django-mcpz", "view", "mcpz", at_most=1.2),
        ],
        anonymous=False,
    ),
    "list": Comparison(
        "`tools/list` with 1,000 tools",
        "Each tool has a description and two described parameters, and each list is one page. "
        "The floor encodes ready-made definitions for each request.",
        ListTools,
        {
            "router": _router,
            "router-10000": replace(_router, label="MCPRouter, 10,000 tools", scale=10),
            "sdk": _sdk,
            "fastmcp": _fastmcp,
            "tiny": _tiny,
            "mcpz": _mcpz,
            "floor": _floor,
        },
        [
            Target("Faster than django-mcpz", "mcpz", "router", at_least=1),
            Target("Linear: 10x the tools cost at most 12x", "router-10000", "router", at_most=12),
        ],
        tools=1_000,
    ),
}
