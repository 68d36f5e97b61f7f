"""A way in without a connection, for the admin's console, the command and the test client."""

from collections.abc import Callable

from django.http import HttpRequest
from pydantic_core import from_json, to_json

from mcp_tools.calls import catalog
from mcp_tools.calls.callers import Caller
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import Registry
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.errors import MCPError, MethodNotFound
from mcp_tools.protocol.messages import Request, parse
from mcp_tools.protocol.revisions import LATEST, Revision
from mcp_tools.server.dispatch import Handle, dispatch
from mcp_tools.server.request import MCPRequest
from mcp_tools.server.runners import Runner
from mcp_tools.server.transports import Asker, Outbox, Transport
from mcp_tools.threads.coroutines import run_without_loop


class Cancelled(MCPError):
    """Its message says what the call may have changed."""


class _Collector(Outbox):
    def __init__(self, notifications: list[JSON]) -> None:
        super().__init__()
        self._notifications = notifications

    def put(self, message: bytes) -> None:
        if not self.is_closed:
            super().put(message)
            self._notifications.append(from_json(message))


class LocalTransport(Transport):
    """Runs requests on the calling thread, so that they see its transaction."""

    def __init__(
        self,
        registry: Registry,
        request: HttpRequest,
        client: Client,
        revision: Revision = LATEST,
        answer: Callable[[JSON], JSON | None] | None = None,
    ) -> None:
        """`answer` replies to a request of ours. Without it, they come as input_required."""
        super().__init__(registry)
        self._request, self._client, self._revision = request, client, revision
        self._answer = answer
        self._current: MCPRequest | None = None
        self._is_cancelled = False
        self.call_id = ""  # That of the latest request.
        self.notifications: list[JSON] = []  # Added as they are sent, for other threads to watch.

    def send(self, method: str, params: JSON, handle: Handle = dispatch) -> JSON:
        """The result, just as it would look on the wire. Raises MCPError."""
        if method == "subscriptions/listen":
            raise MethodNotFound("Only a connection can listen for changes.")
        params = {"_meta": {"progressToken": 1}, **params}
        body = to_json({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        message, outbox = parse(body, get_settings().MAX_VALUES), _Collector(self.notifications)
        assert isinstance(message, Request)
        self._current = request = MCPRequest(message, self, Runner(self._request), outbox, handle)
        if self._is_cancelled:
            request.cancel()
        try:
            response = run_without_loop(request.respond())
        finally:
            outbox.close()
            self._current, self.call_id = None, request.exchange.answers.id
        if response is None:
            raise Cancelled(f"The call was cancelled. {request.effect_of_stopping}")
        result: JSON = from_json(response)["result"]
        return result

    def cancel(self) -> None:
        """From any thread. Stops the request that is running, and any that follow."""
        self._is_cancelled = True
        if request := self._current:
            request.cancel()

    def sent(self, kind: str) -> list[JSON]:
        """The parameters of each notification of one kind."""
        method = f"notifications/{kind}"
        return [each["params"] for each in self.notifications if each["method"] == method]

    def caller(self) -> Caller:
        return self.identify(self._request)

    def identify(self, request: HttpRequest) -> Caller:
        # Always read afresh: a test's rollback changes settings with no signal.
        return Caller(
            self.registry, catalog.load(), request, self._revision, self._client, log_level="debug"
        )

    def asker(self, caller: Caller, outbox: Outbox) -> Asker | None:
        if (answer := self._answer) is None:
            return None

        async def ask(questions: dict[str, JSON]) -> dict[str, JSON | None]:
            return {key: answer(question) for key, question in questions.items()}

        return ask
