"""JSON-RPC errors, each with the HTTP status that goes with it."""

from typing import Any

from mcp_tools.protocol import JSON


class MCPError(Exception):
    """A request that ends in a JSON-RPC error instead of a result."""

    code: int = -32603
    status: int = 200

    def __init__(
        self, message: str, *, data: Any = None, code: int | None = None, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.data = message, data
        self.code, self.status = code or self.code, status or self.status

    def as_json(self) -> JSON:
        error = {"code": self.code, "message": self.message}
        return error if self.data is None else {**error, "data": self.data}


class ParseError(MCPError):
    code, status = -32700, 400


class InvalidRequest(MCPError):
    code, status = -32600, 400


class MethodNotFound(MCPError):
    code = -32601


class InvalidParams(MCPError):
    code = -32602


class HeaderMismatch(MCPError):
    code, status = -32020, 400


class MissingCapability(MCPError):
    code, status = -32021, 400


class UnsupportedVersion(MCPError):
    code, status = -32022, 400


class Unauthenticated(InvalidRequest):
    status = 401


class InsufficientScope(InvalidRequest):
    status = 403

    def __init__(self, scopes: list[str]) -> None:
        super().__init__(f"This request needs the scope {scopes[-1]}.")
        self.scopes = scopes


class Unavailable(MCPError):
    """Nothing is wrong with the request, and it can be sent again shortly."""

    status = 503
    retry_after = 1


def quoted(value: object) -> str:
    """A client's value as it may appear in a message: escaped, and visibly cut if long."""
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:120]}… ({len(text):,} characters)"
