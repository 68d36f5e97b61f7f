"""Files as results: a small one is embedded, and a large one becomes a link."""

import base64
import mimetypes
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from email.header import decode_header, make_header
from email.message import Message
from gzip import GzipFile
from pathlib import PurePosixPath
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import Any
from urllib.parse import quote

from django.core.files import File
from django.http import HttpRequest, HttpResponseBase

from mcp_tools.conf import get_settings
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.secrets.results import refuse_secrets_in

BINARY = "application/octet-stream"

_MAX_SIZE = 2**30  # A response may stream for ever, and must not fill the disk.
_MAX_MESSAGE = 1_000  # Bytes. A longer error body is a page, not a message.
_IMAGES = ("image/gif", "image/jpeg", "image/png", "image/webp")  # Those that models can see.

Linker = Callable[["ReturnedFile", "File[bytes]"], JSON]

_linker: ContextVar[Linker] = ContextVar("linker")


@contextmanager
def linking(linker: Linker) -> Iterator[None]:
    """In here, `linker` keeps a file that is too large to embed, and gives its content block."""
    token = _linker.set(linker)
    try:
        yield
    finally:
        _linker.reset(token)


def is_file(value: Any) -> bool:
    return isinstance(value, HttpResponseBase) or (isinstance(value, File) and _exists(value))


def media_type_of(name: str) -> str:
    guessed, compression = mimetypes.guess_type(f"./{name}")  # Or "data:…" is read as a URL.
    return BINARY if compression else guessed or BINARY


class ReturnedFile:
    """A File or a response, which can be read only once. A link takes its host from `request`."""

    def __init__(self, source: Any, request: HttpRequest) -> None:
        self._source, self.request = source, request
        if isinstance(source, File):
            headers = Message()
            headers["Content-Type"] = getattr(source, "content_type", None) or ""
            name = source.name
        else:
            _refuse_failure(source)
            headers = _headers_of(source)
            name = headers.get_filename()
        name = PurePosixPath(str(name or "").replace("\\", "/")).name
        is_stated = bool(headers["Content-Type"])
        self.media_type = headers.get_content_type() if is_stated else media_type_of(name)
        self.name = name or f"file{mimetypes.guess_extension(self.media_type) or ''}"
        self._charset = headers.get_content_charset()

    @property
    def content_type(self) -> str:
        return self.media_type + (f"; charset={self._charset}" if self._charset else "")

    def block(self) -> JSON:
        limit = get_settings().MAX_EMBEDDED_FILE_SIZE
        with SpooledTemporaryFile(max_size=limit + 1) as spool:
            spool.writelines(chunks_of(self._source, _MAX_SIZE))
            size = spool.tell()
            spool.seek(0)
            if size > limit:
                refuse_secrets_in(spool, self.name)
                spool.seek(0)
                return _linker.get()(self, File(spool))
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
        is_xml = response.get("Content-Type", "").startswith(("application/xml", "text/xml"))
        if 0 < len(content) <= _MAX_MESSAGE and (is_xml or not content.startswith(b"<")):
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
