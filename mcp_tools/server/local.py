"""A way in without HTTP, for the admin's console, the management command and the test client."""

from collections.abc import Callable
from dataclasses import dataclass, field

from asgiref.sync import async_to_sync, sync_to_async
from django.http import HttpRequest
from pydantic_core import from_json, to_json

from mcp_tools.calls import catalog
from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.registry import Registry
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.errors import MCPError
from mcp_tools.protocol.messages import Request
from mcp_tools.protocol.revisions import LATEST, Revision
from mcp_tools.server.exchanges import Exchange
from mcp_tools.server.hosts import Host
from mcp_tools.server.links import Link
from mcp_tools.server.outbox import Outbox
from mcp_tools.server.rounds import Asker


@dataclass
class LocalOrigin:
    """Runs requests on the calling thread, so they see its transaction."""

    registry: Registry
    request: HttpRequest
    client: Client
    revision: Revision = LATEST
    # Gives the client's result for a request of ours. Without it they come as input_required.
    answer: Callable[[JSON], JSON | None] | None = None
    notifications: list[JSON] = field(default_factory=list)
    session_id: str | None = None
    can_stream: bool = True

    def send(self, method: str, params: JSON) -> JSON:
        """The result, just as it would look on the wire. Raises MCPError."""
        params = from_json(to_json({"_meta": {"progressToken": 1}, **params}))
        response = async_to_sync(self._exchange)(Request(method, params, id=1))
        if response is None:
            raise MCPError("The call was cancelled.")
        result: JSON = from_json(response)["result"]
        return result

    def sent(self, kind: str) -> list[JSON]:
        """The parameters of each notification of one kind."""
        method = f"notifications/{kind}"
        return [each["params"] for each in self.notifications if each["method"] == method]

    def identify(self, request: HttpRequest) -> Caller:
        # Always read afresh: a test's rollback changes settings with no signal.
        return Caller(
            self.registry, catalog.load(), request, self.revision, self.client, log_level="debug"
        )

    def identify_at_once(self, request: HttpRequest) -> None:
        return None

    def asker(self, link: Link) -> Asker | None:
        if (answer := self.answer) is None:
            return None
        return sync_to_async(lambda requests: {key: answer(each) for key, each in requests.items()})

    async def _exchange(self, request: Request) -> bytes | None:
        outbox = Outbox()
        try:
            return await Exchange(request, self, Host(self.request), outbox).run()
        finally:
            outbox.close()
            self.notifications += map(from_json, outbox.take())
