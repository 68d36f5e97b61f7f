"""Call your tools from tests, through the same catalog and invocation code as real clients."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import mcp_types
from django.contrib.auth.models import AnonymousUser
from django.core.signals import request_started
from django.dispatch import receiver
from pydantic import BaseModel

from mcp_tools.database.internals import adopt_transactions
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.http.routes import endpoint_path
from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.errors import MCPError
from mcp_tools.protocol.revisions import LATEST, get_revision
from mcp_tools.server.local import LocalTransport
from mcp_tools.site.requests import make_request
from mcp_tools.stored import approvals, lifecycle, worker

__all__ = ["MCPClient", "MCPError"]

# True accepts and False declines. A mapping or a model accepts with that data.
Scripted = bool | Literal["accept", "decline", "cancel"] | Mapping[str, Any] | BaseModel

_CAPABILITIES: JSON = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}}


class MCPClient:
    """A sync client that runs on the test's own thread, and so inside its transaction.

    It stands in for authentication: it is `user`, holding `auth`, such as an AccessToken.
    A JSON-RPC error, such as calling a hidden tool, raises MCPError.
    """

    def __init__(
        self,
        user: Any = None,
        revision: str = LATEST.name,
        *,
        registry: Registry = default_registry,
        auth: Any = None,
        answers: Iterable[Scripted] = (),
        capabilities: JSON | None = None,
    ) -> None:
        self.user, self.revision, self.registry, self.auth = user, revision, registry, auth
        self.capabilities = _CAPABILITIES if capabilities is None else capabilities
        self.answers = list(answers)  # Used up in order, one for each question.
        # What the latest request sent back along the way.
        self.questions: list[JSON] = []
        self.progress: list[mcp_types.ProgressNotificationParams] = []
        self.logs: list[mcp_types.LoggingMessageNotificationParams] = []

    def list_tools(self) -> list[mcp_types.Tool]:
        return [mcp_types.Tool.model_validate(each) for each in self.request("tools/list")["tools"]]

    def call_tool(
        self, name: str, arguments: JSON | None = None, /, **keywords: Any
    ) -> mcp_types.CallToolResult:
        params = {"name": name, "arguments": {**(arguments or {}), **keywords}}
        return mcp_types.CallToolResult.model_validate(self.request("tools/call", params))

    def finish(self, call_id: str) -> mcp_types.CallToolResult:
        """Run a stored call here and now, as far as it can go, and give what check_call would."""
        check_call = self.registry.built_in_name("check_call")
        questions: list[JSON] = []
        adopt_transactions()
        while True:
            worker.run(call_id)
            before = lifecycle.fetch(call_id)
            # Another thread may have it. To wait for its end could be to wait for an approval.
            is_busy = before is not None and before.status in (Status.QUEUED, Status.RUNNING)
            result = self.call_tool(check_call, call_id=call_id, wait=0.2 if is_busy else 0)
            questions += self.questions
            after = lifecycle.fetch(call_id)
            has_moved = before and after and before.status != after.status
            if result.is_error or not (is_busy or has_moved):
                self.questions = questions
                return result

    def approve(self, call_id: str) -> None:
        """As this client's user would in the admin. Raises PermissionDenied if they cannot."""
        approvals.approve(call_id, self._user)

    def reject(self, call_id: str, reason: str = "") -> None:
        approvals.reject(call_id, self._user, reason)

    def read_resource(self, uri: str) -> mcp_types.ReadResourceResult:
        result = self.request("resources/read", {"uri": uri})
        return mcp_types.ReadResourceResult.model_validate(result)

    def get_prompt(
        self, name: str, arguments: JSON | None = None, /, **keywords: Any
    ) -> mcp_types.GetPromptResult:
        params = {"name": name, "arguments": {**(arguments or {}), **keywords}}
        return mcp_types.GetPromptResult.model_validate(self.request("prompts/get", params))

    def request(self, method: str, params: JSON | None = None) -> JSON:
        """Any method's result, as it would look on the wire."""
        adopt_transactions()
        self.questions, unscripted = [], []

        def answer(question: JSON) -> JSON | None:
            self.questions.append(question["params"])
            if self.answers:
                return _as_result(self.answers.pop(0))
            unscripted.append(question)
            return None

        transport = LocalTransport(
            self.registry,
            make_request(self._user, self.auth, endpoint_path(self.registry)),
            Client("mcp_tools.testing", capabilities=self.capabilities),
            get_revision(self.revision),
            answer,
        )
        try:
            return transport.send(method, params or {})
        finally:
            progress, logs = transport.sent("progress"), transport.sent("message")
            self.progress = [mcp_types.ProgressNotificationParams(**each) for each in progress]
            self.logs = [mcp_types.LoggingMessageNotificationParams(**each) for each in logs]
            if unscripted:
                raise AssertionError(f"No answer was scripted for {unscripted[0]}. Set `answers`.")

    @property
    def _user(self) -> Any:
        return self.user or getattr(self.auth, "user", None) or AnonymousUser()


@receiver(request_started)
def _adopt_for_django_client(**kwargs: Any) -> None:
    """A transaction that is older than the request is the test's, and not the site's."""
    adopt_transactions()


def _as_result(scripted: Scripted) -> JSON:
    if isinstance(scripted, bool):
        return {"action": "accept" if scripted else "decline"}
    if isinstance(scripted, str):
        return {"action": scripted}
    if isinstance(scripted, mcp_types.Result):  # For sampling and roots.
        return scripted.model_dump(mode="json", by_alias=True, exclude_none=True)
    if isinstance(scripted, BaseModel):
        scripted = scripted.model_dump(mode="json", by_alias=True)
    return {"action": "accept", "content": dict(scripted)}
