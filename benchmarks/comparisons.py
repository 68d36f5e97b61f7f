"""The tables of the peers section: the work, who does it, and the targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks import operations
from benchmarks.operations import ListTools, Operation
from benchmarks.processes import PORT, daphne, uvicorn
from benchmarks.sites import RELEASE, ROUTER, VIEW
from benchmarks.wire import SESSION, STATELESS

MCPZ_SETTINGS = "benchmarks.peers.mcpz.settings"
API_SETTINGS = "benchmarks.host.api.settings"
ADMIN_SETTINGS = "benchmarks.host.backoffice.settings"
UNREACHED_RATE = "100000/s"
DEFAULTS = {"THROTTLE": UNREACHED_RATE}
LIKE_FOR_LIKE = {"AUDIT": "off", "THROTTLE": None}


@dataclass(frozen=True)
class Row:
    label: str
    command: list[str]
    settings: Mapping[str, object] = field(default_factory=dict)
    module: str = "benchmarks.host.settings"
    scale: int = 1  # Multiplies the comparison's number of tools.
    operation: Operation | None = None  # In place of the comparison's.
    sqlite: bool = False
    released: bool = False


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
_released = replace(_router, label=f"The first release, {RELEASE}", released=True)
_sdk = Row("Official SDK", uvicorn("benchmarks.peers.sdk:json_application"))
_fastmcp = Row("FastMCP", uvicorn("benchmarks.peers.fast:application"))
_tiny = Row("aiohttp-tiny-mcp", ["-m", "benchmarks.peers.tiny", PORT, "memory"])
_mcpz = Row(
    "django-mcpz, default middleware",
    uvicorn("benchmarks.peers.mcpz.asgi:application"),
    module=MCPZ_SETTINGS,
)
_floor = Row("Floor: bare ASGI", uvicorn("benchmarks.peers.floor:application"))

_ours = replace(_router, settings=DEFAULTS)
_then = replace(_released, settings=DEFAULTS)
_on_both_databases = {
    "router": replace(_ours, label="**MCPRouter**, PostgreSQL"),
    "released": replace(_then, label=f"{_then.label}, PostgreSQL"),
    "sqlite": replace(_ours, label="**MCPRouter**, SQLite", sqlite=True),
    "released-sqlite": replace(_then, label=f"{_then.label}, SQLite", sqlite=True),
}
_against_the_release = [
    Target(f"Half of {RELEASE}'s cost on PostgreSQL", "router", "released", at_most=1 / 2),
    Target("A third of it on SQLite", "sqlite", "released-sqlite", at_most=1 / 3),
]

COMPARISONS = {
    "defaults": Comparison(
        "Default settings: a token, an audit row and a rate limit, for async `add(a, b)`",
        f"The rate is raised to {UNREACHED_RATE}, so that it is never reached. SQLite has the "
        "settings that `startproject` gives it. The SDK and FastMCP do none of the three.",
        lambda tools: operations.add,
        {**_on_both_databases, "sdk": _sdk, "fastmcp": _fastmcp},
        [
            *_against_the_release,
            Target("Below FastMCP on PostgreSQL", "router", "fastmcp", at_most=1),
            Target("Below FastMCP on SQLite", "sqlite", "fastmcp", at_most=1),
        ],
        anonymous=False,
    ),
    "sync": Comparison(
        "The same for a sync tool that may write",
        "It runs in a transaction, which holds its audit row, so calls cannot share a commit.",
        lambda tools: partial(operations.add, tool="add_sync"),
        _on_both_databases,
        _against_the_release,
        anonymous=False,
    ),
    "token": Comparison(
        "A token, then a sync tool that reads 20 rows",
        "Ours has the default settings, as above. Each server checks its own kind of stored token, "
        "and only ours writes an audit row. The floor makes the same two reads through the ORM, in "
        "one thread hop.",
        lambda tools: operations.list_products,
        {
            "router": _ours,
            "released": _then,
            "view": replace(_view, settings=DEFAULTS),
            "mcpz": _mcpz,
            "floor": Row(
                "Floor: bare ASGI and the ORM", uvicorn("benchmarks.peers.orm_floor:application")
            ),
        },
        [
            Target("At most 1.2x the floor", "router", "floor", at_most=1.2),
            Target("Our view is below django-mcpz", "view", "mcpz", at_most=1),
        ],
        anonymous=False,
    ),
    "viewset": Comparison(
        "A viewset's list of 20 rows, as a tool and at its own URL",
        "The tool has the default settings, as above. The URL takes the same token, passes through "
        "the default middleware, and has no audit row or rate limit.",
        lambda tools: operations.call_viewset,
        {
            "router": replace(_ours, module=API_SETTINGS),
            "view": replace(_view, settings=DEFAULTS, module=API_SETTINGS),
            "http": Row(
                "The URL over HTTP",
                uvicorn(VIEW),
                module=API_SETTINGS,
                operation=operations.visit_viewset,
            ),
        },
        [Target("No dearer than the URL", "router", "http", at_most=1)],
        anonymous=False,
    ),
    "changelist": Comparison(
        "An admin's list of 20 rows, as a tool and at its own URL",
        "The tool has the default settings, as above. The URL takes the same token in place of a "
        "session, passes through the default middleware, and renders its page.",
        lambda tools: operations.call_changelist,
        {
            "router": replace(_ours, module=ADMIN_SETTINGS),
            "view": replace(_view, settings=DEFAULTS, module=ADMIN_SETTINGS),
            "http": Row(
                "The URL over HTTP",
                uvicorn(VIEW),
                module=ADMIN_SETTINGS,
                operation=operations.visit_changelist,
            ),
        },
        [Target("No dearer than the URL", "router", "http", at_most=1)],
        anonymous=False,
    ),
    "add": Comparison(
        f"Anonymous async `add(a, b)`, {STATELESS}",
        "Here and below, ours has `AUDIT` off and no rate limit. django-mcpz has only sync tools.",
        lambda tools: operations.add,
        {
            "router": _router,
            "released": _released,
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
            Target("At least 1.3x as fast as aiohttp-tiny-mcp", "tiny", "router", at_least=1.3),
        ],
    ),
    "session": Comparison(
        f"The same in a session, {SESSION}",
        "Each connection has its own session. MCPRouter reads it from the database for each "
        "request. django-mcpz has no sessions.",
        lambda tools: operations.add,
        {
            "router": replace(_router, label="**MCPRouter**, PostgreSQL"),
            "released": _released,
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
