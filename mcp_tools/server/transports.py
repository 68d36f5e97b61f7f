"""What the server needs from the way that a message came in: its sender, and a way back."""

from collections.abc import Awaitable, Callable

from django.http import HttpRequest
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    LOG_LEVEL_META_KEY,
    PROTOCOL_VERSION_META_KEY,
)

from mcp_tools import sessions
from mcp_tools.calls import catalog
from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.models import Session
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import Client, read_log_level
from mcp_tools.protocol.messages import Request, optional, required
from mcp_tools.protocol.revisions import (
    REVISIONS,
    SESSION_REVISIONS,
    Revision,
    get_revision,
    negotiate,
)
from mcp_tools.secrets.masking import mask_text
from mcp_tools.text import MAX_TEXT
from mcp_tools.threads.timers import Alarm

# What one request may send ahead of its response. Counting what was sent, not what is unread,
# bounds memory even on daphne, which buffers for a slow reader without ever pushing back.
BUDGET = 4_000_000


class Outbox:
    """Messages on their way to the client. Any thread may add one."""

    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._alarm = Alarm()
        self._sent = 0
        self.is_open = False  # Whether the reply has to be a stream.
        self.is_closed = False

    def has_room_for(self, message: bytes) -> bool:
        return self._sent + len(message) <= BUDGET

    def put(self, message: bytes) -> None:
        if not self.is_closed:
            self._sent += len(message)
            self._messages.append(message)
            self.open()

    def open(self) -> None:
        self.is_open = True
        self._alarm.ring()

    def close(self) -> None:
        self.is_closed = True
        self._alarm.ring()

    def take(self) -> list[bytes]:
        # Not a swap for a new list: another thread may be about to append to this one.
        taken = self._messages[:]
        del self._messages[: len(taken)]
        return taken

    def wait(self, timeout: float, *, until_open: bool = False) -> Awaitable[None]:
        """Until there is something to send, or the time is up."""
        self._alarm.set()  # First, so that a message added after the look below rings.
        if self._messages or self.is_closed or (until_open and self.is_open):
            self._alarm.ring()
        return self._alarm.sleep(timeout)


Asker = Callable[[dict[str, JSON]], Awaitable[dict[str, JSON | None]]]

# A message that claims any other version, known or not, is meant to stand without a session.
SESSION_CLAIMS = (None, *SESSION_REVISIONS)


class Transport:
    """Made for one message. Its methods that take a Caller or a request run on a thread."""

    network: JSON = {}  # Its attributes in a trace.
    session_id: str | None = None  # Set if a cancellation may reach another worker.
    can_stream = True

    def __init__(self, registry: Registry, message: Request | None = None) -> None:
        self.registry = registry
        meta = message.params.get("_meta") if message else None
        version = meta.get(PROTOCOL_VERSION_META_KEY) if isinstance(meta, dict) else None
        self.claimed_version = None if version is None else str(version)

    def identify(self, request: HttpRequest) -> Caller:
        """Raises MCPError."""
        raise NotImplementedError

    def asker(self, caller: Caller, outbox: Outbox) -> Asker | None:
        """What puts questions to the client, or None to hand them back as input_required."""
        raise NotImplementedError

    def open_session(self, caller: Caller) -> None:
        pass

    def check_arguments(self, tool: Tool, arguments: JSON) -> None:
        """Raises MCPError if they disagree with what the transport carried beside them."""

    def caller_in_handshake(self, request: HttpRequest, message: Request) -> Caller:
        params = message.params
        info, offers = optional(params, "clientInfo", dict), optional(params, "capabilities", dict)
        revision = negotiate(required(params, "protocolVersion", str))
        return self._caller(request, revision, info, offers)

    def caller_in_session(self, request: HttpRequest, session_id: str) -> Caller:
        session = sessions.find(session_id, self.registry, request)
        info = {"name": session.client_name, "version": session.client_version}
        revision, offers = REVISIONS[session.revision], session.capabilities
        return self._caller(request, revision, info, offers, session.log_level, session)

    def stateless_caller(self, request: HttpRequest, message: Request, version: str) -> Caller:
        revision, meta = get_revision(version), message.meta
        if message.id is None:  # The specification asks nothing of a notification.
            return self._caller(request, revision, None, None)
        offers = required(meta, CLIENT_CAPABILITIES_META_KEY, dict)
        info, level = optional(meta, CLIENT_INFO_META_KEY, dict), meta.get(LOG_LEVEL_META_KEY)
        level = None if level is None else read_log_level(level)
        return self._caller(request, revision, info, offers, level)

    def _caller(
        self,
        request: HttpRequest,
        revision: Revision,
        info: JSON | None,
        offers: JSON | None,
        log_level: str | None = None,
        session: Session | None = None,
    ) -> Caller:
        info = info or {}
        name, version = (
            mask_text(str(info.get(key) or "")[:MAX_TEXT]) for key in ("name", "version")
        )
        client = Client(name, version, offers or {})
        caller = Caller(
            registry=self.registry,
            catalog=catalog.current(),
            request=request,
            revision=revision,
            client=client,
            session=session,
            log_level=log_level,
            can_stream=self.can_stream,
        )
        caller.enter_tenant()
        return caller
