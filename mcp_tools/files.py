"""Files as results: a small one is embedded, and a large one is stored behind a signed link."""

import base64
import mimetypes
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from email.header import decode_header, make_header
from email.message import Message
from gzip import GzipFile
from pathlib import PurePosixPath
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import Any, Self
from urllib.parse import quote

from django.conf import settings
from django.core import signing
from django.core.files import File
from django.core.files.base import ContentFile
from django.core.files.storage import Storage, storages
from django.http import HttpRequest, HttpResponseBase
from django.urls import NoReverseMatch, Resolver404, get_resolver, reverse
from django.utils.crypto import salted_hmac
from django.utils.encoding import escape_uri_path

from mcp_tools import tenants
from mcp_tools.conf import get_settings
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.secrets.results import refuse_secrets_in

_MAX_SIZE = 2**30  # A response may stream for ever, and must not fill the disk.
_MAX_MESSAGE = 1_000  # Bytes. A longer error body is a page, not a message.
_BINARY = "application/octet-stream"
_IMAGES = ("image/gif", "image/jpeg", "image/png", "image/webp")  # Those that models can see.


def is_file(value: Any) -> bool:
    return isinstance(value, HttpResponseBase) or (isinstance(value, File) and _exists(value))


class ReturnedFile:
    """A File or a response, which can be read only once. A link takes its host from `request`."""

    def __init__(self, source: Any, request: HttpRequest) -> None:
        self._source, self._request = source, request
        if isinstance(source, File):
            headers = Message()
            headers["Content-Type"] = getattr(source, "content_type", None) or ""
            name = source.name
        else:
            _refuse_failure(source)
            headers = _headers_of(source)
            name = headers.get_filename()
        name = PurePosixPath(str(name or "").replace("\\", "/")).name
        guessed, compression = mimetypes.guess_type(name)
        fallback = _BINARY if compression else guessed or _BINARY
        self.media_type = headers.get_content_type() if headers["Content-Type"] else fallback
        self.name = name or f"file{mimetypes.guess_extension(self.media_type) or ''}"
        self._charset = headers.get_content_charset()

    def block(self) -> JSON:
        limit = get_settings().MAX_EMBEDDED_FILE_SIZE
        with SpooledTemporaryFile(max_size=limit + 1) as spool:
            spool.writelines(chunks_of(self._source, _MAX_SIZE))
            size = spool.tell()
            spool.seek(0)
            if size > limit:
                refuse_secrets_in(spool, self.name)
                return self._link(File(spool), size)
            content = spool.read()
        if self.media_type in _IMAGES:
            data = base64.b64encode(content).decode()
            return {"type": "image", "data": data, "mimeType": self.media_type}
        resource = {"uri": f"file:///{quote(self.name)}", **self._contents(content)}
        return {"type": "resource", "resource": resource}

    def contents(self) -> JSON:
        """For reading a resource, whose result cannot be a link."""
        return self._contents(b"".join(chunks_of(self._source, get_settings().MAX_TEXT_LENGTH)))

    def _contents(self, content: bytes) -> JSON:
        kind = self.media_type
        if kind.startswith("text/") or kind.endswith(("json", "/xml", "+xml")):
            with suppress(UnicodeError, LookupError):
                return {"mimeType": kind, "text": content.decode(self._charset or "utf-8")}
        return {"mimeType": kind, "blob": base64.b64encode(content).decode()}

    def _link(self, content: "File[bytes]", size: int) -> JSON:
        charset = f"; charset={self._charset}" if self._charset else ""
        ticket = Ticket.issue(self.name, self.media_type + charset)
        url = _link_to(ticket, self._request)
        if url is None:
            raise ToolError(
                f"The file has {size:,} bytes, which is too many to embed, and the site routes no "
                "MCP endpoint to download it from. Narrow the request."
            )
        grant = make_grant(*_source.get())  # noqa: F821
        _storage().save(ticket.path + _GRANT, ContentFile(grant.encode()))
        _storage().save(ticket.path, content)
        return {
            "type": "resource_link",
            "uri": url,
            "name": self.name,
            "mimeType": self.media_type,
            "size": size,
            "description": f"Download it before {ticket.expiry:%Y-%m-%d %H:%M} UTC.",
        }


# Reading a response or a File


def chunks_of(source: Any, limit: int) -> Iterator[bytes]:
    """The content of a response or a File, which is then closed. Raises ToolError past `limit`."""
    if isinstance(source, File):
        return _limited(_file_chunks(source), limit)
    chunks = _limited(_body(source), limit)
    encoding = source.get("Content-Encoding", "identity").lower()
    if encoding in ("gzip", "x-gzip"):
        return _limited(_unzipped(chunks), limit)
    if encoding not in ("", "identity"):
        raise ToolError(f"The response has the Content-Encoding {encoding!r}. Only gzip is read.")
    return chunks


def error_text(response: Any) -> str:
    """A refusal's own words, if it has a short message and not a page, or else its reason."""
    is_plain = not response.streaming and not response.has_header("Content-Encoding")
    if is_plain and response.status_code < 500 and getattr(response, "is_rendered", True):
        content = response.content.strip()
        if 0 < len(content) <= _MAX_MESSAGE and not content.startswith(b"<"):
            return str(content.decode(response.charset, "replace"))
    return str(response.reason_phrase)


def _refuse_failure(response: HttpResponseBase) -> None:
    if response.status_code >= 400:
        raise ToolError(f"{response.status_code} {error_text(response)}")


def _exists(file: "File[Any]") -> bool:
    """An empty FileField has neither a name nor content."""
    return bool(file.name) or not hasattr(file, "field")


def _headers_of(response: HttpResponseBase) -> Message:
    disposition = response.get("Content-Disposition", "")
    if disposition.startswith("=?"):  # Django's encoding for a whole header that is not Latin-1.
        disposition = str(make_header(decode_header(disposition)))
    headers = Message()
    headers["Content-Type"] = response.get("Content-Type", "")
    headers["Content-Disposition"] = disposition
    return headers


def _limited(chunks: Any, limit: int) -> Iterator[bytes]:
    size = 0
    with closing(chunks):
        for chunk in chunks:
            size += len(chunk)
            if size > limit:
                raise ToolError(
                    f"The result is too large to return: it has over {limit:,} bytes. "
                    "Narrow the request."
                )
            yield chunk


def _unzipped(chunks: Iterator[bytes]) -> Any:
    with TemporaryFile() as zipped:
        zipped.writelines(chunks)
        zipped.seek(0)
        with GzipFile(fileobj=zipped, mode="rb") as content:
            while chunk := content.read(File.DEFAULT_CHUNK_SIZE):
                yield chunk


def _file_chunks(file: Any) -> Any:
    with file.open("rb") if file.closed else file:
        for chunk in file.chunks():
            yield chunk.encode() if isinstance(chunk, str) else chunk


def _body(response: Any) -> Any:
    try:
        yield from response.render() if hasattr(response, "render") else response
    finally:
        # Not response.close(), which would tell Django that the request has finished.
        for close in response._resource_closers:
            close()


# Large files in the project's storage


FOLDER = "mcp_tools_files"
_SALT = "mcp_tools.files"
_GRANT = "-grant"  # Ends the name of the file beside it that says whose it is.
_STORED_NAME = re.compile(rf"([0-9]+)-[0-9a-f]{{40}}({_GRANT})?")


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
        return cls(*signing.Signer(salt=_SALT).unsign_object(token))

    @property
    def token(self) -> str:
        return signing.Signer(salt=_SALT).sign_object(astuple(self))

    @property
    def expiry(self) -> datetime:
        return datetime.fromtimestamp(self.expires_at, UTC)

    @property
    def path(self) -> str:
        # The storage may be public, as MEDIA_ROOT often is. So the path cannot be worked out from
        # the link, and has no extension by which a web server would serve it as a page.
        secret = salted_hmac(_SALT, self.id, algorithm="sha256").hexdigest()[:40]
        return f"{FOLDER}/{self.expires_at}-{secret}"


def open_file(ticket: Ticket, suffix: str = "") -> "File[Any] | None":
    """The file, unless it has expired or is gone."""
    if time.time() > ticket.expires_at or not _storage().exists(ticket.path + suffix):
        return None
    return _storage().open(ticket.path + suffix)


def read_grant(ticket: Ticket) -> str:
    """Empty if it has expired or is gone."""
    if (file := open_file(ticket, _GRANT)) is None:
        return ""
    with file:
        return bytes(file.read()).decode(errors="replace")


def delete_expired() -> int:
    storage, now = _storage(), time.time()
    try:
        _, names = storage.listdir(FOLDER)
    except FileNotFoundError:  # No file was ever kept.
        return 0
    expired = [name for name in names if (m := _STORED_NAME.fullmatch(name)) and int(m[1]) < now]
    for name in expired:
        storage.delete(f"{FOLDER}/{name}")
    return sum(not name.endswith(_GRANT) for name in expired)


def _storage() -> Storage:
    return storages[get_settings().FILE_STORAGE]


# Links to them


URL_NAME = "mcp_tools_file"
SEGMENT = "files"

# Says what the download view needs, to check the running call's access again. That view provides
# it, and no link is made unless the site routes that view.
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


def _link_to(ticket: Ticket, request: HttpRequest) -> str | None:
    """Under the endpoint that was called, or else under any. None if the site routes none."""
    urlconf = getattr(request, "urlconf", None) or getattr(settings, "ROOT_URLCONF", None)
    if urlconf is None:
        return None
    resolver, tail = get_resolver(urlconf), f"/{SEGMENT}/{ticket.token}"
    with suppress(Resolver404):
        if resolver.resolve(request.path_info.rstrip("/") + tail).url_name == URL_NAME:
            return request.build_absolute_uri(escape_uri_path(request.path.rstrip("/")) + tail)
    for name in _route_names(resolver):
        with suppress(NoReverseMatch):
            return request.build_absolute_uri(
                reverse(name, urlconf, kwargs={"token": ticket.token})
            )
    return None


def _route_names(resolver: Any, prefix: str = "") -> Iterator[str]:
    """The route's name in each namespace."""
    yield prefix + URL_NAME
    for namespace, (_, inner) in resolver.namespace_dict.items():
        yield from _route_names(inner, f"{prefix}{namespace}:")
