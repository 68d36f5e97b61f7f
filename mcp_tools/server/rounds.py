"""One trip through identify, dispatch and the handler, with as few hops to a thread as can be.

A sync handler takes one hop for all three. An async tool can take none.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from django.http import HttpRequest

from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Declaration, Tool
from mcp_tools.protocol import JSON
from mcp_tools.protocol.headers import TARGETS
from mcp_tools.protocol.messages import Request
from mcp_tools.server.calls import Call
from mcp_tools.server.dispatch import Step
from mcp_tools.server.hosts import Host
from mcp_tools.server.links import Link
from mcp_tools.signals import tool_finished

Asker = Callable[[dict[str, JSON]], Awaitable[dict[str, JSON | None]]]


class Origin(Protocol):
    """The way in that a request took."""

    registry: Registry
    session_id: str | None
    can_stream: bool

    def identify(self, request: HttpRequest) -> Caller:
        """On a thread. Raises MCPError."""

    def identify_at_once(self, request: HttpRequest) -> Caller | None:
        """The caller, if that takes no query and none of the project's code."""

    def asker(self, link: Link) -> Asker | None:
        """What puts questions to the client, or None to hand them back as input_required."""


class Rounds:
    def __init__(self, link: Link, origin: Origin, handle: Callable[[Link], Step]) -> None:
        self._link, self._origin, self._handle = link, origin, handle
        # What the request would run if allowed. This picks a thread and a time limit, no more.
        self.target = target = _target(origin.registry, link.request)
        self.tool = target if isinstance(target, Tool) else None
        self.streams_at_once = bool(self.tool and self.tool.streaming and origin.can_stream)
        self.time_limit = target.time_limit if target else get_settings().TIMEOUT

    async def run(self, host: Host) -> Step:
        """Raises Pending if the handler has questions."""
        if caller := self._caller_without_a_thread(host.request):
            step = self._dispatch(caller)
        else:
            completes = self._link.request.method == "completion/complete"
            slow = not self.target.handler.is_async if self.target else completes
            step = await host.run(partial(self._on_thread, host.request), slow=slow)
        return await step.run_async(host) if isinstance(step, Call) else step

    def may_call(self, request: HttpRequest) -> bool:
        """Whether a stream can open ahead of the call without hiding an HTTP status."""
        assert self.tool is not None
        self._link.caller = caller = self._origin.identify(request)
        entry = caller.catalog.entry(caller.registry, self.tool)
        return not Gate(caller).refusal(entry) and caller.has_scope(write=not entry.read_only)

    def _on_thread(self, request: HttpRequest) -> Step:
        step = self._dispatch(self._origin.identify(request))
        if isinstance(step, Call) and not step.declaration.handler.is_async:
            return step.run()
        return step

    def _dispatch(self, caller: Caller) -> Step:
        self._link.caller = caller
        step = self._handle(self._link)
        if self.streams_at_once and isinstance(step, Call):
            self._link.outbox.open()
        return step

    def _caller_without_a_thread(self, request: HttpRequest) -> Caller | None:
        """The caller, if admitting the call is sure to touch neither database nor cache."""
        tool, settings = self.tool, get_settings()
        if not (tool and tool.handler.is_async and tool.permission is None):
            return None
        if settings.AUDIT != "off" or settings.THROTTLE or tool_finished.receivers:
            return None
        caller = self._origin.identify_at_once(request)
        return None if caller and caller.catalog.entry(caller.registry, tool).throttle else caller


def _target(registry: Registry, request: Request) -> Declaration | None:
    if request.method not in TARGETS or request.id is None:
        return None
    if not isinstance(name := request.params.get(TARGETS[request.method]), str):
        return None
    if request.method == "resources/read":
        found = registry.find_resource(name)
        return found[0] if found else None
    return (registry.tools if request.method == "tools/call" else registry.prompts).get(name)
