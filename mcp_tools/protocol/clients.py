"""What a client says about itself, and whether it can follow a task or show a view."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams, MissingCapability
from mcp_tools.protocol.revisions import Revision

LoggingLevel = Literal[
    "debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"
]
LOG_LEVELS: tuple[str, ...] = get_args(LoggingLevel)
EXTENSION = "io.modelcontextprotocol/tasks"
UI_EXTENSION, UI_TYPE = "io.modelcontextprotocol/ui", "text/html;profile=mcp-app"


@dataclass(frozen=True, slots=True)
class Client:
    """Self-reported and unverified: fit for display, not for access decisions."""

    name: str = ""
    version: str = ""
    capabilities: JSON = field(default_factory=dict)


def read_log_level(level: Any) -> str:
    if level not in LOG_LEVELS:
        raise InvalidParams(f"The log level must be one of: {', '.join(LOG_LEVELS)}.", status=400)
    return str(level)


def has_tasks(revision: Revision, client: Client) -> bool:
    extensions = client.capabilities.get("extensions")
    return revision.has_tasks and isinstance(extensions, dict) and EXTENSION in extensions


def has_ui(revision: Revision, client: Client) -> bool:
    """Whether it has MCP Apps. A tool names its view in _meta, which the oldest revision lacks."""
    extensions = client.capabilities.get("extensions")
    offer = extensions.get(UI_EXTENSION) if isinstance(extensions, dict) else None
    types = offer.get("mimeTypes") if isinstance(offer, dict) else None
    return isinstance(types, list) and UI_TYPE in types and "_meta" not in revision.missing_fields


def require_tasks(revision: Revision, client: Client) -> None:
    message = f"This request needs the extension {EXTENSION}, which the client does not offer."
    if not revision.has_tasks:
        raise InvalidParams(f"{message} It cannot be made from this client.")
    if not has_tasks(revision, client):
        needed: JSON = {"extensions": {EXTENSION: {}}}
        raise MissingCapability(message, data={"requiredCapabilities": needed})
