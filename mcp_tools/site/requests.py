import io
from typing import Any, cast

from django.conf import settings
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest


def make_request(user: Any, auth: Any = None) -> HttpRequest:
    """A request for a caller who did not come over HTTP, on a host that the site accepts."""
    from django.contrib.auth.models import AnonymousUser

    hosts = (host.lstrip(".") for host in settings.ALLOWED_HOSTS if host != "*")
    request: Any = WSGIRequest(
        {
            "REQUEST_METHOD": "POST",
            "PATH_INFO": "/",
            "REMOTE_ADDR": "127.0.0.1",
            "HTTP_HOST": next(hosts, "localhost"),
            "wsgi.input": io.BytesIO(),
            "wsgi.url_scheme": "https" if settings.SECURE_SSL_REDIRECT else "http",
        }
    )
    request.user, request.auth = user or AnonymousUser(), auth
    return cast(HttpRequest, request)
