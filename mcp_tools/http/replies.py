"""HTTP replies in a form that either entry point can send."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field

from django.http import HttpRequest

from mcp_tools.http.authentication import challenge
from mcp_tools.http.rules import JSON_TYPE, SSE_TYPE
from mcp_tools.protocol.errors import InsufficientScope, MCPError, Unauthenticated, Unavailable
from mcp_tools.protocol.messages import RequestId, encode_error
from mcp_tools.protocol.revisions import OLDEST, REVISIONS

KEEP_ALIVE = b": keep-alive\n\n"


@dataclass(slots=True)
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    stream: AsyncGenerator[bytes] | None = None


def event_reply(body: bytes = b"", stream: AsyncGenerator[bytes] | None = None) -> Reply:
    headers = {
        "Content-Type": SSE_TYPE,
        "Cache-Control": "no-store, no-transform",
        "X-Accel-Buffering": "no",  # Tells nginx not to buffer.
        "Content-Encoding": "identity",  # GZipMiddleware leaves an encoded response alone.
    }
    return Reply(200, headers, body, stream)


def error_reply(request: HttpRequest, id: RequestId | None, error: MCPError) -> Reply:
    body = encode_error(id, error, null_id=has_null_ids(request))
    reply = Reply(error.status, {"Content-Type": JSON_TYPE}, body)
    if isinstance(error, Unauthenticated | InsufficientScope):
        reply.headers["WWW-Authenticate"] = challenge(request, error)
    elif isinstance(error, Unavailable):
        reply.headers["Retry-After"] = str(error.retry_after)
    elif error.status == 405:
        reply.headers["Allow"] = "POST, DELETE, OPTIONS"
    return reply


def has_null_ids(request: HttpRequest) -> bool:
    # Only the oldest revision sends a session's id with no version.
    in_session = OLDEST.name if "HTTP_MCP_SESSION_ID" in request.META else ""
    revision = REVISIONS.get(request.META.get("HTTP_MCP_PROTOCOL_VERSION", in_session).strip())
    return revision is not None and revision.has_null_ids


def events(messages: Iterable[bytes]) -> bytes:
    return b"".join(b"event: message\ndata: %s\n\n" % message for message in messages)
