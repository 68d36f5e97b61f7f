"""Requests that did not come over HTTP.

It relies on how Django's middleware and DRF know a user, a CSRF check and a page to cache, and on
how Django reads a posted form.
"""

import io
import secrets
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from typing import Any
from urllib.parse import quote
from weakref import finalize

from django.conf import settings
from django.contrib.auth import BACKEND_SESSION_KEY, get_user_model
from django.contrib.sessions.backends import signed_cookies
from django.core.files.base import ContentFile
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, QueryDict
from django.urls import get_script_prefix
from django.utils.datastructures import MultiValueDict
from django.utils.module_loading import import_string

from mcp_tools import tenants
from mcp_tools.secrets.results import current_mask

_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")

# Takes what is to be done when the running call ends.
at_the_end: ContextVar[Callable[[Callable[[], Any]], None]] = ContextVar("at_the_end")


@dataclass(frozen=True)
class Form:
    """One that we post. Django's limits on its size are for strangers, and are not applied."""

    data: QueryDict
    files: "MultiValueDict[str, Any]"
    boundary: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def content_type(self) -> str:
        return f"{_FORMS[1]}; boundary={self.boundary}" if self.files else _FORMS[0]

    def body(self) -> bytes:
        """Empty if it has files, which may be large. A request reads those from multipart()."""
        return b"" if self.files else self.data.urlencode().encode()

    def multipart(self) -> "_Multipart":
        fields = [(name, value) for name, values in self.data.lists() for value in values]
        parts = [(self._head(name, ""), ContentFile(value.encode())) for name, value in fields]
        return _Multipart([*parts, *self._uploads()], self.boundary)

    def files_for(self, request: HttpRequest) -> "MultiValueDict[str, Any]":
        """Each passes through the site's upload handlers, alone, as Django counts them."""
        files: MultiValueDict[str, Any] = MultiValueDict()
        for part in self._uploads():
            body = _Multipart([part], self.boundary)
            meta = {**request.META, "CONTENT_LENGTH": str(body.size)}
            files.update(request.parse_file_upload(meta, io.BufferedReader(body))[1])
        # No handler will close this request, and the collector may not come for a long time.
        later: Any = at_the_end.get(lambda close: finalize(request, close))
        for _, uploads in files.lists():
            for file in uploads:
                if hasattr(file, "temporary_file_path"):
                    later(file.close)
        return files

    def _uploads(self) -> Iterator[tuple[bytes, Any]]:
        for name, uploads in self.files.lists():
            for file in uploads:
                rest = f"; filename*=UTF-8''{quote(file.name)}\r\nContent-Type: {file.content_type}"
                yield self._head(name, rest), file

    def _head(self, name: str, rest: str) -> bytes:
        disposition = f'Content-Disposition: form-data; name="{name}"{rest}'
        return f"--{self.boundary}\r\n{disposition}\r\n\r\n".encode()


class _Multipart(io.RawIOBase):
    """A body that is made as it is read, from the head and the file of each part."""

    def __init__(self, parts: list[tuple[bytes, Any]], boundary: str) -> None:
        end = f"--{boundary}--\r\n".encode()
        self.size = sum(len(head) + file.size + 2 for head, file in parts) + len(end)
        each = (chain([head], file.chunks(), [b"\r\n"]) for head, file in parts)
        self._chunks, self._chunk = chain(chain.from_iterable(each), [end]), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._chunk.readinto(buffer)):
            if (chunk := next(self._chunks, None)) is None:
                break
            self._chunk = io.BytesIO(chunk)
        return count


@dataclass(frozen=True)
class Target:
    """What to ask the site for."""

    method: str
    path: str  # With the script prefix, and not quoted.
    query: str = ""
    body: bytes = b""
    content_type: str = ""
    accept: str = "*/*"
    form: Form | None = None  # What the body holds, if it is one.

    def environ_from(self, original: dict[str, Any]) -> dict[str, Any]:
        prefix = get_script_prefix().rstrip("/")
        return {
            **{key: value for key, value in original.items() if not key.startswith("HTTP_IF_")},
            "REQUEST_METHOD": self.method.upper(),
            "SCRIPT_NAME": _for_wsgi(prefix),
            "PATH_INFO": _for_wsgi(self.path.removeprefix(prefix)),
            "QUERY_STRING": self.query,
            "CONTENT_TYPE": self.content_type,
            "CONTENT_LENGTH": str(len(self.body)),
            "HTTP_ACCEPT": self.accept,
            "HTTP_ACCEPT_ENCODING": "identity",
        }


class SiteRequest(WSGIRequest):
    """Another request from the sender of `original`: its host, scheme and headers are the same.

    Middleware may give it another class, so what is needed afterwards is kept on the instance.
    """

    def __init__(self, original: HttpRequest, target: Target | None = None) -> None:
        """Without a target, it asks for the same URL again."""
        # Not the objects that middleware keeps there for the length of its own request.
        environ = {k: v for k, v in original.META.items() if isinstance(v, str | int)}
        if target is None:
            body = b"" if original.content_type in _FORMS else original.body  # Forms are read once.
            environ["PATH_INFO"] = _for_wsgi(original.path_info)
            environ["SCRIPT_NAME"] = _for_wsgi(original.path.removesuffix(original.path_info))
        else:
            body, environ = target.body, target.environ_from(environ)
        self._form = form = target.form if target else None
        multipart = form.multipart() if form and form.files else None
        super().__init__(
            {
                **environ,
                "CONTENT_LENGTH": str(multipart.size if multipart else len(body)),
                "wsgi.input": io.BufferedReader(multipart) if multipart else io.BytesIO(body),
                "wsgi.url_scheme": original.scheme,
            }
        )
        if form and not multipart:
            self._body = body
        self._session_data: dict[str, str] = {}
        self.repeats = original if target is None else None
        self.signed_in: Any = None
        if hasattr(original, "scope"):
            self.scope = original.scope

    def sign_in(self, user: Any, auth: Any) -> None:
        """As far as the site's middleware and views can tell. There is no login session."""
        set_user(self, user, auth)
        force_authentication(self, user, auth)
        self.signed_in = self._cached_user = self._acached_user = user
        self._dont_enforce_csrf_checks = True
        # RemoteUserMiddleware signs out whoever its header and the session do not vouch for.
        for header in _remote_user_headers(tuple(settings.MIDDLEWARE)):
            self.META.pop(header, None)
            if user.is_authenticated:
                self.META[header] = user.get_username()
                self._session_data[BACKEND_SESSION_KEY] = "django.contrib.auth.backends.BaseBackend"

    @property
    def body(self) -> bytes:
        if self._form and not hasattr(self, "_body"):
            self._body = self._form.multipart().readall()
        return super().body

    def _load_post_and_files(self) -> None:
        if self._form is None:
            super()._load_post_and_files()
        else:
            self._post, self._files = self._form.data.copy(), self._form.files_for(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "session" and getattr(value, "session_key", "") is None:
            # No browser would get its cookie, so a stored session would only be left behind.
            value = _Session()
            value.update(self._session_data)
        super().__setattr__(name, value)


class _Session(signed_cookies.SessionStore):
    def save(self, must_create: bool = False) -> None:
        """A view may sign its caller in and return the key, which a browser could then use."""
        super().save(must_create)
        if mask := current_mask():
            mask.note("session_key", self.session_key)


def set_user(request: Any, user: Any, auth: Any) -> None:
    request.user, request.auser, request.auth = user, partial(_awaitable, user), auth


def force_authentication(request: Any, user: Any, auth: Any) -> None:
    """Or DRF's SessionAuthentication would find the user again, without the token's limits."""
    request._force_auth_user, request._force_auth_token = user, auth


def keep_out_of_cache(request: Any) -> None:
    """Of the site-wide one, where a response that was shaped for a tool has no place."""
    request._cache_update_cache = False


def unsaved_user() -> Any:
    """For describing code that expects a user."""
    user: Any = get_user_model()()
    if user.pk is None:  # A queryset refuses to filter by one with no key.
        user.pk = 0
    return user


def make_request(user: Any, auth: Any = None, path: str | None = None) -> HttpRequest:
    """A request for a caller who did not come over HTTP, on a host that the site accepts."""
    from django.contrib.auth.models import AnonymousUser

    hosts = (host.lstrip(".") for host in settings.ALLOWED_HOSTS if host != "*")
    prefix, is_secure = get_script_prefix().rstrip("/"), settings.SECURE_SSL_REDIRECT
    # A system check gives no path, and may run before there is a table of domains.
    domain, folder = ("", "") if path is None and tenants.is_public() else tenants.address()
    host = domain or next(hosts, "localhost")
    if settings.PREPEND_WWW:
        host = f"www.{host.removeprefix('www.')}"
    environ = {
        "REQUEST_METHOD": "POST",
        "SCRIPT_NAME": _for_wsgi(prefix),
        "PATH_INFO": _for_wsgi(folder + (path or "/" * bool(folder)).removeprefix(prefix)),
        "REMOTE_ADDR": "127.0.0.1",
        "HTTP_HOST": host,
        "SERVER_NAME": host,
        "SERVER_PORT": "443" if is_secure else "80",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "wsgi.input": io.BytesIO(),
        "wsgi.url_scheme": "https" if is_secure else "http",
    }
    request = WSGIRequest(environ)
    set_user(request, user or AnonymousUser(), auth)
    return request


@cache
def _remote_user_headers(middleware: tuple[str, ...]) -> list[str]:
    from django.contrib.auth.middleware import RemoteUserMiddleware

    classes = [each for each in map(import_string, middleware) if isinstance(each, type)]
    remote = [each for each in classes if issubclass(each, RemoteUserMiddleware)]
    return [object.__new__(each).header for each in remote]  # It may be a property.


async def _awaitable(user: Any) -> Any:
    return user


def _for_wsgi(text: str) -> str:
    return text.encode().decode("latin-1")
