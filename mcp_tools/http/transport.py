"""Who sent a message over HTTP, on which revision, and how they are asked a question."""

from functools import cache, partial

from django.http import HttpRequest
from django.http.request import HttpHeaders
from mcp_types import CLIENT_CAPABILITIES_META_KEY, PROTOCOL_VERSION_META_KEY

from mcp_tools import sessions
from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.http.authentication import authenticate
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import HeaderMismatch, InvalidRequest
from mcp_tools.protocol.headers import check_argument_headers, check_standard_headers
from mcp_tools.protocol.messages import Request, required
from mcp_tools.protocol.revisions import REVISIONS, SESSION_REVISIONS, get_revision
from mcp_tools.server.transports import SESSION_CLAIMS, Asker, Outbox, Transport

_meta_key = cache(HttpHeaders.to_wsgi_name)  # request.headers would convert every one of them.


class HTTPTransport(Transport):
    """Who sent an HTTP request, and on which revision."""

    network = {"network.transport": "tcp", "network.protocol.name": "http"}

    def __init__(
        self, registry: Registry, request: HttpRequest, message: Request | None, can_stream: bool
    ) -> None:
        """There is no message for anything but a single request or notification."""
        super().__init__(registry, message)
        self.can_stream = can_stream
        self.authenticated: HttpRequest | None = None  # One that the first round need not check.
        self.new_session_id: str | None = None
        self._message, self._meta = message, request.META
        self._version = self._header("MCP-Protocol-Version") or None
        is_initialize = message is not None and message.method == "initialize"
        if is_initialize and self.claimed_version is None:
            self._version = None
        self._is_stateless = self.claimed_version not in SESSION_CLAIMS or (
            self._version in REVISIONS and self._version not in SESSION_REVISIONS
        )
        if not (self._is_stateless or is_initialize):
            self.session_id = self._header("Mcp-Session-Id") or None

    def identify(self, request: HttpRequest) -> Caller:
        if request is not self.authenticated:  # Each site pass has a request of its own.
            authenticate(request)
        self.authenticated = None
        if self._is_stateless:
            return self._stateless_caller(request)
        if self._message and self._message.method == "initialize":
            return self.caller_in_handshake(request, self._message)
        if self._version:
            get_revision(self._version)
        if self.session_id is None:
            raise InvalidRequest(
                "The Mcp-Session-Id header is missing. Send initialize first, or put the protocol "
                "version in each request's _meta."
            )
        return self.caller_in_session(request, self.session_id)

    def asker(self, caller: Caller, outbox: Outbox) -> Asker | None:
        if caller.session is None:
            return None
        return partial(sessions.push_questions, caller.session, outbox.put)

    def open_session(self, caller: Caller) -> None:
        self.new_session_id = sessions.create(caller)

    def check_arguments(self, tool: Tool, arguments: JSON) -> None:
        if self._is_stateless:
            check_argument_headers(tool.mirrors, arguments, self._header)

    def _stateless_caller(self, request: HttpRequest) -> Caller:
        if (message := self._message) is None:
            raise InvalidRequest(
                "This revision takes one request per POST: no batches, replies or sessions.",
                status=400 if request.method == "POST" else 405,
            )
        if message.id is not None:
            version = required(message.meta, PROTOCOL_VERSION_META_KEY, str)
            required(message.meta, CLIENT_CAPABILITIES_META_KEY, dict)
            if self._version != version:
                raise HeaderMismatch("The MCP-Protocol-Version header must match the one in _meta.")
            get_revision(version)
            check_standard_headers(message, self._header)
        return self.stateless_caller(request, message, self._version or self.claimed_version or "")

    def _header(self, name: str) -> str | None:
        value: str | None = self._meta.get(_meta_key(name))
        return value and value.strip(" \t")
