"""Files that reach a tool without passing through the model.

    request_upload → a link → receive() → an id in a file argument → Uploads.open()

An upload never changes once it has arrived, so its id stands for its content. It is kept for
FILE_LINK_LIFETIME after its last use, and for as long as a stored call that names it is open.
"""

import hashlib
import io
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import IO, Any

from django.conf import settings
from django.core.files import File
from django.core.files.uploadedfile import InMemoryUploadedFile, TemporaryUploadedFile, UploadedFile
from django.core.signing import BadSignature, Signer
from django.db.models import QuerySet, Sum
from django.utils import timezone

from mcp_tools.calls import effects, links
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.conf import get_settings
from mcp_tools.database import watcher
from mcp_tools.exceptions import ToolError
from mcp_tools.files import BINARY, media_type_of
from mcp_tools.models import StoredCall, StoredFile
from mcp_tools.protocol import JSON, numbers
from mcp_tools.schemas.errors import Misfit
from mcp_tools.schemas.results import json_text, with_field
from mcp_tools.schemas.values import file_name, upload_opener
from mcp_tools.site.requests import at_the_end
from mcp_tools.text import storable, visible_json

PREFIX = "upload_"

# A model reads and writes an id and a link several times, so both are short. A user's id is no
# secret. Anonymous callers at one address are one owner, so only their ids keep them apart.
_USERS_DIGITS, _ANONYMOUS_DIGITS = 12, 32
_ID = re.compile(f"{PREFIX}(?:[0-9a-f]{{{_ANONYMOUS_DIGITS}}}|[0-9a-f]{{{_USERS_DIGITS}}})")
_NO_LINK = "This link has expired, or is not complete. Ask for a new one."
_USED = "This link has been used. Ask for a new one."


class Refusal(ToolError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def owner_of(caller: Caller) -> str:
    return storable(caller.identity, 100)


def receipt(row: StoredFile) -> JSON:
    return {"name": row.name, "size": row.size, "sha256": row.sha256}


# The link.


def expect(caller: Caller, name: str, grant: str = "") -> StoredFile:
    """The row of an upload that is yet to arrive."""
    digits = _USERS_DIGITS if caller.request.user.is_authenticated else _ANONYMOUS_DIGITS
    row = StoredFile(
        id=PREFIX + secrets.token_hex(digits // 2),
        owner=owner_of(caller),
        name=_checked(name),
        size=0,
        grant=grant,
        expires_at=_expiry(),
    )
    with watcher.only():  # Or a read would hold a transaction from here to its end.
        row.save(force_insert=True)
    effects.afterwards(links.sweep_now_and_then)
    return row


def token_of(row: StoredFile) -> str:
    """The id is in the audit log, and must not be enough to send the file."""
    return _signer().sign(row.pk)


def is_signed(token: str) -> bool:
    try:
        return bool(_signer().unsign(token))
    except BadSignature:
        return False


def find_link(token: str) -> StoredFile:
    """The upload that a link is still good for. Raises Refusal."""
    if not is_signed(token) or (row := links.find(token.partition(".")[0])) is None:
        raise Refusal(404, _NO_LINK)
    if row.path:
        raise Refusal(409, _USED)
    with row.in_own_tenant():
        if not links.still_holds(row.grant):
            raise Refusal(404, _NO_LINK)
    return row


def find_own(caller: Caller, key: str) -> StoredFile:
    """As find_link(), for a call by its owner, who needs only the id."""
    row = _usable_by(caller).filter(pk=key).first() if _ID.fullmatch(key) else None
    if row is None:
        raise Refusal(404, _NO_LINK)
    if row.path:
        raise Refusal(409, _USED)
    return row


class _ShortSigner(Signer):
    def signature(self, value: bytes | str, key: bytes | str | None = None) -> str:
        return super().signature(value, key)[:16]  # 96 bits, where each guess takes a request.


def _signer() -> Signer:
    return _ShortSigner(salt="mcp_tools.upload", sep=".")


# Receiving the bytes.


def room_for(row: StoredFile) -> int:
    """The size of the largest file that it could take now."""
    limits = get_settings()
    others = _others_of(row).exclude(pk__in=_spare(row).values("pk"))
    return max(0, min(limits.MAX_UPLOAD_SIZE, limits.MAX_UPLOAD_BYTES_PER_USER - _total(others)))


def check(row: StoredFile, size: int, name: str) -> None:
    """What can be checked before the first byte. Raises Refusal."""
    row.name = _checked(name) if name else row.name
    check_size(row, size)


def receive(row: StoredFile, stream: IO[bytes], size: int, name: str = "") -> JSON:
    """Store `size` bytes as that upload. Raises Refusal, after which the link still works."""
    check(row, size, name)
    # By way of a file: storages seek, and a transfer that breaks off must leave nothing in them.
    with TemporaryUploadedFile("upload", BINARY, size, None) as content:
        parts = iter(lambda: stream.read(min(File.DEFAULT_CHUNK_SIZE, size - content.tell())), b"")
        checksum = _copy(parts, content)
        if (arrived := content.tell()) < size:
            raise Refusal(400, f"Only {arrived:,} of {size:,} bytes arrived. Send the file again.")
        content.seek(0)
        with row.in_own_tenant(), effects.unheld(), watcher.only():
            _store(row, content, checksum)
    effects.on_discard(partial(_delete_if_stray, row))
    return {"upload": row.pk, **receipt(row)}


def _delete_if_stray(row: StoredFile) -> None:
    """Inside a batch, its row is rolled back with the rest."""
    if not _rows().filter(path=row.path).exists():
        with effects.unheld():
            links.storage().delete(row.path)


def _store(row: StoredFile, content: "UploadedFile[Any]", checksum: str) -> None:
    stored, path, size = _rows().filter(pk=row.pk), links.new_path(), content.size or 0
    # Of two senders, one gets the row. It has the path first, so that a crash leaves no stray file.
    if not stored.filter(path="").update(path=path, size=size, expires_at=_expiry()):
        raise Refusal(409, _USED) if stored.exists() else Refusal(404, _NO_LINK)
    try:
        check_size(row, size)  # Again, now that it counts against the user's other transfers.
        _make_room(row, size)
        row.path = links.storage().save(path, content)
    except BaseException:
        with suppress(Exception):  # It may be what has failed.
            links.storage().delete(path)
        stored.update(path="", size=0)
        raise
    row.size, row.sha256 = size, checksum
    stored.update(path=row.path, name=row.name, media_type=media_type_of(row.name), sha256=checksum)


def _checked(name: str) -> str:
    try:
        return file_name(name)
    except Misfit as misfit:
        raise Refusal(400, str(misfit)) from None


def check_size(row: StoredFile, size: int, stored: int = 0) -> None:
    """`stored` is how much of it counts against the user's total already."""
    limits = get_settings()
    if size <= 0:
        raise Refusal(400, "The file is empty.")
    if size > limits.MAX_UPLOAD_SIZE:
        limit = f"the limit is {limits.MAX_UPLOAD_SIZE:,} (MAX_UPLOAD_SIZE)"
        raise Refusal(413, f"The file has {size:,} bytes, and {limit}.")
    if size > (room := room_for(row) + stored):
        raise Refusal(
            413,
            f"The file has {size:,} bytes, and your other uploads leave room for {room:,} "
            "(MAX_UPLOAD_BYTES_PER_USER). Use them first, or wait until they expire.",
        )


def _make_room(row: StoredFile, size: int) -> None:
    excess = _total(_others_of(row)) + size - get_settings().MAX_UPLOAD_BYTES_PER_USER
    for spare in _spare(row).order_by("expires_at") if excess > 0 else ():
        links.delete(spare)
        if (excess := excess - spare.size) <= 0:
            return


def _others_of(row: StoredFile) -> QuerySet[StoredFile]:
    return _rows().filter(owner=row.owner).exclude(pk=row.pk)


def _spare(row: StoredFile) -> QuerySet[StoredFile]:
    """Those of its user's uploads that may go to make room for it."""
    others = _others_of(row).exclude(pk__in=links.held(row.owner))
    return others.filter(is_used=True) | others.filter(expires_at__lte=timezone.now())


def _total(rows: QuerySet[StoredFile]) -> int:
    return int(rows.aggregate(total=Sum("size", default=0))["total"])


# Using one.


def named_in(arguments: JSON, caller: Caller) -> list[str]:
    """The ids that a stored call is to hold. It goes by the text, as a batch is not yet read."""
    named = set(_ID.findall(numbers.encode(arguments).lower()))
    arrived = _usable_by(caller).exclude(sha256="")
    return sorted(named.intersection(arrived.values_list("pk", flat=True))) if named else []


def held_by(call: StoredCall) -> QuerySet[StoredFile]:
    return _rows().filter(pk__in=call.uploads.split()).order_by("pk")


class Uploads:
    """Those of one run. Inside it, as a context manager, a file argument can name them.

    A stored call has only the ones that it held, which are those that its approver could open.
    """

    def __init__(self, caller: Caller, held: list[str] | None = None) -> None:
        self._caller, self._held = caller, held
        self.opened: dict[str, JSON] = {}  # The receipt of each.
        self._tokens: list[Any] = []

    def __enter__(self) -> None:
        self._tokens.append((upload_opener.set(self.open), at_the_end.set(effects.afterwards)))

    def __exit__(self, *error: object) -> None:
        for token in self._tokens.pop():
            token.var.reset(token)

    def lines(self) -> list[str]:
        """For whoever confirms the call, to whom an id says nothing."""
        return [
            f"{key} is {visible_json(each['name'])}, of {each['size']:,} bytes."
            for key, each in self.opened.items()
        ]

    def noted_in(self, result: JSON, entry: Entry) -> JSON:
        """A hand-written tool's text and data stay as they are, for whatever parses them."""
        receipts, handler = list(self.opened.values()), entry.tool.handler
        if handler.is_from_site or entry.parts:
            return with_field(result, "uploads", receipts, handler.contract.output_schema)
        text = json_text({"uploads": receipts})
        note = {"uri": "mcp-tools:uploads", "mimeType": "application/json", "text": text}
        return {**result, "content": [*result["content"], {"type": "resource", "resource": note}]}

    def open(self, key: str, name: str) -> "UploadedFile[Any]":
        """A new copy each time, as a storage may move it. Raises Misfit."""
        row = self._find(key.strip().lower())
        row.name = name or row.name
        file = _empty_file(row)
        try:
            with effects.unheld(), links.storage().open(row.path) as stored:
                is_whole = _copy(stored.chunks(), file) == row.sha256
        except FileNotFoundError:
            is_whole = False
        if not is_whole:
            raise Misfit("The site's storage no longer has this upload. Send the file again.")
        file.seek(0)
        _note_use(row)
        self.opened[row.pk] = receipt(row)
        return file

    def _find(self, key: str) -> StoredFile:
        if not _ID.fullmatch(key):
            raise Misfit(f'An "upload" is an id from request_upload, which begins with {PREFIX}.')
        if self._held is not None and key not in self._held:
            raise Misfit("There was no such upload when the call was made. Call it again.")
        rows = _usable_by(self._caller) if self._held is None else _rows()
        if (row := rows.filter(pk=key).first()) is None or not row.name:
            raise Misfit("There is no such upload, or it has expired. Call request_upload again.")
        if not row.sha256:
            raise Misfit("The file has not arrived yet. Send it to the upload's url first.")
        return row


def _empty_file(row: StoredFile) -> "UploadedFile[Any]":
    """Of the kind that Django would give a view."""
    kind = media_type_of(row.name)
    if row.size <= settings.FILE_UPLOAD_MAX_MEMORY_SIZE:
        return InMemoryUploadedFile(io.BytesIO(), None, row.name, kind, row.size, None)
    file = TemporaryUploadedFile(row.name, kind, row.size, None)
    effects.afterwards(file.close)
    return file


def _usable_by(caller: Caller) -> QuerySet[StoredFile]:
    return _rows().filter(owner=owner_of(caller), expires_at__gt=timezone.now())


def _note_use(row: StoredFile) -> None:
    """Whatever becomes of the call, there is time to answer its question, or to try it again."""
    limits, if_kept = get_settings(), {"is_used": True}
    lifetime = timedelta(seconds=max(limits.FILE_LINK_LIFETIME, limits.ASK_TIMEOUT))
    stored = _rows().filter(pk=row.pk)
    effects.on_discard(if_kept.clear)
    effects.afterwards(lambda: stored.update(expires_at=timezone.now() + lifetime, **if_kept))


def _rows() -> QuerySet[StoredFile]:
    return StoredFile.of_every_tenant()  # An owner includes the tenant.


def _expiry() -> datetime:
    return timezone.now() + timedelta(seconds=get_settings().FILE_LINK_LIFETIME)


def _copy(chunks: Iterable[bytes], file: Any) -> str:
    """Gives the checksum."""
    checksum = hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
        file.write(chunk)
    return checksum.hexdigest()
