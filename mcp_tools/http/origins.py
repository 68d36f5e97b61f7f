"""Who sent an HTTP request, and on which revision."""

from dataclasses import dataclass
from functools import cache, partial

from django.http import HttpRequest
from django.http.request import HttpHeaders
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    LOG_LEVEL_META_KEY,
    PROTOCOL_VERSION_META_KEY,
)

from mcp_tools.calls import catalog
from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.registry import Registry
from mcp_tools.http.authentication import admit_anonymously, authenticate
from mcp_tools.models import Session
from mcp_tools.protocol.clients import Client, read_log_level
from mcp_tools.protocol.errors import HeaderMismatch, InvalidRequest
from mcp_tools.protocol.headers import check_standard_headers
from mcp_tools.protocol.messages import Request, optional, required
from mcp_tools.protocol.revisions import REVISIONS, SESSION_REVISIONS, get_revision, negotiate
from mcp_tools.server import relay
from mcp_tools.server.links import Link
from mcp_tools.server.rounds import Asker
from mcp_tools.sessions import store as sessions


def get_header(request: HttpRequest, name: str) -> str | None:
    value: str | None = request.META.get(_meta_key(name))
    return value and value.strip(" \t")


_meta_key = cache(HttpHeaders.to_wsgi_name)  # request.headers would convert every one of them.


@dataclass(slots=True)
class HTTPOrigin:
    registry: Registry
    message: Request | None  # None for anything but a single request or notification.
    version: str | None
    session_id: str | None
    is_stateless: bool
    can_stream: bool

    @classmethod
    def of(
        cls, request: HttpRequest, registry: Registry, message: Request | None, can_stream: bool
    ) -> "HTTPOrigin":
        version = get_header(request, "MCP-Protocol-Version") or None
        session_id = get_header(request, "Mcp-Session-Id") or None
        meta = message.params.get("_meta") if message else None
        claimed = meta.get(PROTOCOL_VERSION_META_KEY) if isinstance(meta, dict) else None
        if message and message.method == "initialize" and claimed is None:
            return cls(registry, message, None, None, False, can_stream)
        stateless = (version in REVISIONS and version not in SESSION_REVISIONS) or (
            claimed is not None and str(claimed) not in SESSION_REVISIONS
        )
        return cls(
            registry, message, version, None if stateless else session_id, stateless, can_stream
        )

    @property
    def is_handshake(self) -> bool:
        return bool(self.message and self.message.method == "initialize" and not self.is_stateless)

    def identify(self, request: HttpRequest) -> Caller:
        authenticate(request)
        if self.is_stateless or self.is_handshake:
            return self._without_session(request, catalog.current())
        if self.version:
            get_revision(self.version)
        if self.session_id is None:
            raise InvalidRequest(
                "The Mcp-Session-Id header is missing. Send initialize first, or put the protocol "
                "version in each request's _meta."
            )
        session = sessions.find(self.session_id, self.registry, request.user)
        return self._in_session(request, catalog.current(), session)

    def identify_at_once(self, request: HttpRequest) -> Caller | None:
        if (snapshot := catalog.cached()) is None or not admit_anonymously(request):
            return None
        if self.is_stateless:
            return self._without_session(request, snapshot)
        if self.session_id is None or self.version not in (None, *REVISIONS):
            return None
        session = sessions.find_recent(self.session_id, self.registry)
        return self._in_session(request, snapshot, session) if session else None

    def asker(self, link: Link) -> Asker | None:
        session = link.caller.session
        return partial(relay.push_questions, session, link.outbox) if session else None

    def _in_session(
        self, request: HttpRequest, snapshot: catalog.Catalog, session: Session
    ) -> Caller:
        client = Client(session.client_name, session.client_version, session.capabilities)
        revision = REVISIONS[session.revision]
        return Caller(
            *(self.registry, snapshot, request, revision, client),
            session=session,
            log_level=session.log_level,
            can_stream=self.can_stream,
        )

    def _without_session(self, request: HttpRequest, snapshot: catalog.Catalog) -> Caller:
        message = self.message
        if message is None:
            raise InvalidRequest(
                "This revision takes one request per POST: no batches, replies or sessions.",
                status=400 if request.method == "POST" else 405,
            )
        make = partial(Caller, self.registry, snapshot, request, can_stream=self.can_stream)
        if self.is_handshake:
            params = message.params
            info, offers = (
                optional(params, "clientInfo", dict),
                optional(params, "capabilities", dict),
            )
            revision = negotiate(required(params, "protocolVersion", str))
            return make(revision, Client.described_by(info, offers))
        meta = message.meta
        if message.id is None:  # The specification asks nothing of a notification.
            return make(
                get_revision(self.version or str(meta[PROTOCOL_VERSION_META_KEY])), Client()
            )
        version = required(meta, PROTOCOL_VERSION_META_KEY, str)
        offers = required(meta, CLIENT_CAPABILITIES_META_KEY, dict)
        if self.version != version:
            raise HeaderMismatch("The MCP-Protocol-Version header must match the one in _meta.")
        revision, headers = get_revision(version), partial(get_header, request)
        check_standard_headers(message, headers)
        level = meta.get(LOG_LEVEL_META_KEY)
        return make(
            revision,
            Client.described_by(optional(meta, CLIENT_INFO_META_KEY, dict), offers),
            log_level=None if level is None else read_log_level(level),
            get_header=headers,
        )
