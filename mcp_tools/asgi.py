"""The fast entry point: a plain ASGI wrapper that serves the endpoints without MIDDLEWARE."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

__all__ = ["MCPRouter"]

# These decide nothing for an endpoint, or only in cases that the router passes on to Django.
HARMLESS_MIDDLEWARE = frozenset(
    {
        "corsheaders.middleware.CorsMiddleware",
        "debug_toolbar.middleware.DebugToolbarMiddleware",
        "django.contrib.admindocs.middleware.XViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
        "django.contrib.flatpages.middleware.FlatpageFallbackMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
        "django.contrib.redirects.middleware.RedirectFallbackMiddleware",
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.clickjacking.XFrameOptionsMiddleware",
        "django.middleware.common.BrokenLinkEmailsMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csp.ContentSecurityPolicyMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.middleware.gzip.GZipMiddleware",
        "django.middleware.http.ConditionalGetMiddleware",
        "django.middleware.locale.LocaleMiddleware",
        "django.middleware.security.SecurityMiddleware",
        "whitenoise.middleware.WhiteNoiseMiddleware",
    }
)


class MCPRouter:
    """Serves exactly the endpoints in the URLconf, and passes everything else to `application`."""

    def __init__(
        self, application: Callable[..., Awaitable[None]], *, skip_middleware: Iterable[str] = ()
    ) -> None:
        known = HARMLESS_MIDDLEWARE | set(skip_middleware)
        if unknown := [path for path in settings.MIDDLEWARE if path not in known]:
            raise ImproperlyConfigured(
                f"MCPRouter would skip {', '.join(unknown)}. If MCP requests do not need that "
                f"middleware, pass skip_middleware={unknown!r}. If only tools need it, also add "
                "'mcp_tools.middleware.run_in_site' to CALL_MIDDLEWARE. If every request does, say "
                "to pick a tenant, remove MCPRouter: the view serves the same endpoints."
            )
        # Only now: asgi.py imports this module before Django is set up.
        from mcp_tools.http import router

        self.application, self._router = application, router

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if request := self._router.claim(scope):
            await self._router.serve(request, receive, send)
        else:
            await self.application(scope, receive, send)
