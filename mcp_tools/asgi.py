"""The fast entry point: a plain ASGI wrapper that serves the endpoints without MIDDLEWARE."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from mcp_tools import tenants
from mcp_tools.site.middleware import own_middleware

__all__ = ["MCPRouter"]


class MCPRouter:
    """Serves exactly the endpoints in the URLconf, and passes everything else to `application`."""

    def __init__(
        self, application: Callable[..., Awaitable[None]], *, skip_middleware: Iterable[str] = ()
    ) -> None:
        skipped = set(skip_middleware)
        if unknown := [path for path in own_middleware() if path not in skipped]:
            raise ImproperlyConfigured(
                f"MCPRouter would skip {', '.join(unknown)}. If only tools need that middleware, "
                f"pass skip_middleware={unknown!r}: they still run inside it. If every request "
                "does, say to pick a tenant, remove MCPRouter: the view serves the same endpoints."
            )
        # Only now: asgi.py imports this module before Django is set up.
        from mcp_tools.http import router

        self.application, self._router = application, router

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # Only its middleware can tell in which schema to look for a token.
        if not tenants.is_installed() and (request := self._router.claim(scope)):
            await self._router.serve(request, receive, send)
        else:
            await self.application(scope, receive, send)
