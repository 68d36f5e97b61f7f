"""The tables of the peers section: the work, who does it, and which rows are compared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from benchmarks import operations
from benchmarks.operations import ListTools, Operation
from benchmarks.processes import PORT, uvicorn
from benchmarks.sites import ROUTER, VIEW

MCPZ_SETTINGS = "benchmarks.peers.mcpz.settings"
API_SETTINGS = "benchmarks.host.api.settings"
ADMIN_SETTINGS = "benchmarks.host.backoffice.settings"
DEFAULTS = {"THROTTLE": "100000/s"}  # Counted as usual, but never reached.
UNCHECKED = {"ALLOW_ANONYMOUS": True, "AUDIT": "off", "THROTTLE": None}


@dataclass(frozen=True)
class Row:
    label: str
    command: list[str]
    module: str = "benchmarks.host.settings"
    operation: Operation | None = None  # In place of the comparison's.
    sqlite: bool = False


@dataclass(frozen=True)
class Comparison:
    title: str
    note: str
    operation: Callable[[int], Operation]  # Given the number of tools.
    rows: Mapping[str, Row]
    against: list[str]  # The rows by whose CPU the others' is divided.
    settings: Mapping[str, object] = field(default_factory=DEFAULTS.copy)
    own_middleware: bool = False
    tools: int = 0


_router = Row("MCPRouter", uvicorn(ROUTER))
_view = Row("Our view", uvicorn(VIEW))
_sdk = Row("Official SDK", uvicorn("benchmarks.peers.sdk:default_application"))
_sdk_json = Row("Official SDK, JSON", uvicorn("benchmarks.peers.sdk:json_application"))
_fastmcp = Row("FastMCP", uvicorn("benchmarks.peers.fast:application"))
_tiny = Row("aiohttp-tiny-mcp", ["-m", "benchmarks.peers.tiny", PORT])
_mcpz = Row("django-mcpz", uvicorn(VIEW), MCPZ_SETTINGS)
_floor = Row("The ORM floor", uvicorn("benchmarks.peers.orm_floor:application"))
_every_server = {
    "router": _router,
    "sdk": _sdk_json,
    "fastmcp": _fastmcp,
    "tiny": _tiny,
    "mcpz": _mcpz,
}

COMPARISONS = {
    "middleware": Comparison(
        "A token and 20 rows, on a site with its own middleware",
        "Each server has one sync middleware after Django's, which adds a request ID.",
        lambda tools: operations.list_products,
        {"router": _router, "view": _view, "mcpz": _mcpz},
        against=["mcpz"],
        own_middleware=True,
    ),
    "token": Comparison(
        "A token and 20 rows, on a stock site",
        "Only ours writes an audit row. The floor is bare ASGI, with the same two reads through "
        "the ORM in one move to a thread.",
        lambda tools: operations.list_products,
        {
            "router": _router,
            "sqlite": replace(_router, label="MCPRouter, SQLite", sqlite=True),
            "view": _view,
            "mcpz": _mcpz,
            "floor": _floor,
        },
        against=["mcpz", "floor"],
    ),
    "trivial": Comparison(
        "A trivial call: async `add(a, b)`",
        "SQLite has the settings that `startproject` gives it. The SDK is on its own defaults, so "
        "it checks no token and stores nothing.",
        lambda tools: operations.add,
        {
            "sqlite": replace(_router, label="MCPRouter, SQLite", sqlite=True),
            "router": replace(_router, label="MCPRouter, PostgreSQL"),
            "sdk": _sdk,
        },
        against=["sdk"],
    ),
    "change": Comparison(
        "Changing a row in the admin",
        "A browser gets the form, posts it, and gets the list to which it is redirected.",
        lambda tools: operations.call_change,
        {
            "router": replace(_router, module=ADMIN_SETTINGS),
            "browser": Row("A browser", uvicorn(VIEW), ADMIN_SETTINGS, operations.visit_change),
        },
        against=["browser"],
    ),
    "changelist": Comparison(
        "An admin's list of 20 rows",
        "A browser gets the page.",
        lambda tools: operations.call_changelist,
        {
            "router": replace(_router, module=ADMIN_SETTINGS),
            "browser": Row("A browser", uvicorn(VIEW), ADMIN_SETTINGS, operations.visit_changelist),
        },
        against=["browser"],
    ),
    "viewset": Comparison(
        "A viewset's list of 20 rows",
        "The URL takes the same token, and has no audit row or rate limit.",
        lambda tools: operations.call_viewset,
        {
            "router": replace(_router, module=API_SETTINGS),
            "http": Row("Its URL", uvicorn(VIEW), API_SETTINGS, operations.visit_viewset),
        },
        against=["http"],
    ),
    "anonymous": Comparison(
        "An anonymous `add(a, b)`",
        "Here and below, no server checks a token, counts a rate or stores a row. Each answers in "
        "JSON, with no structured output. django-mcpz has only sync tools.",
        lambda tools: operations.add,
        _every_server,
        against=["router"],
        settings=UNCHECKED,
    ),
    "list": Comparison(
        "`tools/list` with 1,000 tools",
        "Each tool has a description and two described parameters, and each list is one page.",
        ListTools,
        _every_server,
        against=["router"],
        settings=UNCHECKED,
        tools=1_000,
    ),
}
