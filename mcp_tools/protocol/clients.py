"""What a client says about itself, in the handshake or on each stateless request."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams

LoggingLevel = Literal[
    "debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"
]
LOG_LEVELS: tuple[str, ...] = get_args(LoggingLevel)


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
