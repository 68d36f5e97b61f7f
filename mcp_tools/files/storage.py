"""Large results in the project's storage, and the links to them."""

import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from typing import Any, Self

from django.conf import settings
from django.core import signing
from django.core.files import File
from django.core.files.base import ContentFile
from django.core.files.storage import Storage, storages
from django.http import HttpRequest
from django.urls import NoReverseMatch, Resolver404, get_resolver, reverse
from django.utils.crypto import salted_hmac
from django.utils.encoding import escape_uri_path

from mcp_tools import tenants
from mcp_tools.conf import get_settings

FOLDER = "mcp_tools_files"
SALT = "mcp_tools.files"
GRANT = "-grant"  # Ends the name of the file beside it that says whose it is.

_STORED_NAME = re.compile(rf"([0-9]+)-[0-9a-f]{{40}}({GRANT})?")


@dataclass(frozen=True)
class Ticket:
    """What a link holds."""

    id: str
    expires_at: int
    name: str
    media_type: str
    tenant: str = ""

    @classmethod
    def issue(cls, name: str, media_type: str) -> Self:
        expires_at = round(time.time() + get_settings().FILE_LINK_LIFETIME)
        return cls(secrets.token_urlsafe(12), expires_at, name, media_type, tenants.current())

    @classmethod
    def from_token(cls, token: str) -> Self:
        """Raises BadSignature."""
        return cls(*signing.Signer(salt=SALT).unsign_object(token))

    @property
    def token(self) -> str:
        return signing.Signer(salt=SALT).sign_object(astuple(self))

    @property
    def expiry(self) -> datetime:
        return datetime.fromtimestamp(self.expires_at, UTC)

    @property
    def path(self) -> str:
        # The storage may be public, as MEDIA_ROOT often is. So the path cannot be worked out from
        # the link, and has no extension by which a web server would serve it as a page.
        secret = salted_hmac(SALT, self.id, algorithm="sha256").hexdigest()[:40]
        return f"{FOLDER}/{self.expires_at}-{secret}"


def save(ticket: Ticket, content: "File[bytes]", grant: str) -> None:
    _storage().save(ticket.path + GRANT, ContentFile(grant.encode()))
    _storage().save(ticket.path, content)


def read_grant(ticket: Ticket) -> str:
    """Empty if it has expired or is gone."""
    if (file := open_file(ticket, GRANT)) is None:
        return ""
    with file:
        return bytes(file.read()).decode(errors="replace")


def open_file(ticket: Ticket, suffix: str = "") -> "File[Any] | None":
    """The file, unless it has expired or is gone."""
    if time.time() > ticket.expires_at or not _storage().exists(ticket.path + suffix):
        return None
    return _storage().open(ticket.path + suffix)


def delete_expired() -> int:
    storage, now = _storage(), time.time()
    try:
        _, names = storage.listdir(FOLDER)
    except FileNotFoundError:  # No file was ever kept.
        return 0
    expired = [name for name in names if (m := _STORED_NAME.fullmatch(name)) and int(m[1]) < now]
    for name in expired:
        storage.delete(f"{FOLDER}/{name}")
    return sum(not name.endswith(GRANT) for name in expired)


def _storage() -> Storage:
    return storages[get_settings().FILE_STORAGE]


URL_NAME = "mcp_tools_file"
SEGMENT = "files"

# The view provides this, and no link is made unless the site routes that view.
make_grant: Callable[[Any, Any], str]

_source: ContextVar[tuple[Any, Any]] = ContextVar("source")


@contextmanager
def returned_by(declaration: Any, caller: Any) -> Iterator[None]:
    """A link that is made in here works for as long as that caller may use that tool or prompt."""
    token = _source.set((declaration, caller))
    try:
        yield
    finally:
        _source.reset(token)


def grant() -> str:
    """What the view needs, to check the running call's access again."""
    return make_grant(*_source.get())  # noqa: F821


def link_to(ticket: Ticket, request: HttpRequest) -> str | None:
    """Under the endpoint that was called, or else under any. None if the site routes none."""
    urlconf = getattr(request, "urlconf", None) or getattr(settings, "ROOT_URLCONF", None)
    if urlconf is None:
        return None
    resolver, tail = get_resolver(urlconf), f"/{SEGMENT}/{ticket.token}"
    with suppress(Resolver404):
        if resolver.resolve(request.path_info.rstrip("/") + tail).url_name == URL_NAME:
            return request.build_absolute_uri(escape_uri_path(request.path.rstrip("/")) + tail)
    for name in _names(resolver):
        with suppress(NoReverseMatch):
            return request.build_absolute_uri(
                reverse(name, urlconf, kwargs={"token": ticket.token})
            )
    return None


def _names(resolver: Any, prefix: str = "") -> Iterator[str]:
    """The route's name in each namespace."""
    yield prefix + URL_NAME
    for namespace, (_, inner) in resolver.namespace_dict.items():
        yield from _names(inner, f"{prefix}{namespace}:")
