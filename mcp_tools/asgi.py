"""The fast entry point: a plain ASGI wrapper that serves the endpoints ahead of Django."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from mcp_tools import tenants
from mcp_tools.site.middleware import own_middleware

__all__ = ["MCPRouter"]


class MCPRouter:
    """Serves exactly the endpoints in the URLconf, and passes everything else to `application`."""

    def __init__(
        self, application: Callable[..., Awaitable[None]], *, skip_middleware: Iterable[str] = ()
    ) -> None:
        # Only now: asgi.py imports this module before Django is set up.
        from mcp_tools.http import router

        self.application, self._router = application, router
        self._skipped = frozenset(skip_middleware)
        self._in_site = not self._skipped.issuperset(own_middleware())

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if self._router.is_large_upload(scope):
            await self._router.screen_upload(self.application, scope, receive, send)
        # The event loop needs the tenant too, for the bus, and only the view can bring it there.
        elif tenants.is_installed() or not (request := self._router.claim(scope, self._in_site)):
            await self.application(scope, receive, send)
        else:
            await self._router.serve(
                request, receive, send, self._skipped if self._in_site else None
            )
