"""Files that are too large to embed in a result: where each is kept, and its link.

http/downloads.py serves the links.
"""

import json
import logging
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from datetime import UTC, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.files import File
from django.core.files.storage import Storage, storages
from django.http import HttpRequest
from django.urls import NoReverseMatch, Resolver404, get_resolver, reverse
from django.utils import timezone
from django.utils.encoding import escape_uri_path
from django.utils.text import slugify

from mcp_tools import files
from mcp_tools.calls import callers, effects
from mcp_tools.calls.callers import Caller
from mcp_tools.conf import get_settings
from mcp_tools.declarations.tools import Declaration, Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.models import StoredFile
from mcp_tools.models.base import digest, is_time_to_sweep
from mcp_tools.protocol import JSON
from mcp_tools.text import storable

FOLDER = "mcp_tools_files"
URL_NAME = "mcp_tools_file"
SEGMENT = "files"
SWEEP_SIZE = 10

logger = logging.getLogger("mcp_tools")


def returned_by(declaration: Declaration, caller: Caller) -> AbstractContextManager[None]:
    """A link that is made in here works for as long as that caller may use that tool or prompt."""
    return files.linking(partial(_link, declaration, caller))


def storage() -> Storage:
    return storages[get_settings().FILE_STORAGE]


def find(token: str) -> StoredFile | None:
    live = StoredFile.of_every_tenant().filter(expires_at__gt=timezone.now())
    return live.filter(pk=digest(token)).first()


def delete_expired(limit: int | None = None) -> int:
    """A row stays until its file has gone, so a storage's outage leaves nothing behind."""
    count = 0
    for row in StoredFile.of_every_tenant().filter(expires_at__lte=timezone.now())[:limit]:
        try:
            with row.in_own_tenant():  # A storage may keep a folder for each tenant.
                _delete_content(row)
        except Exception:
            logger.exception("Could not delete the expired file %r.", row.path)
        else:
            row.delete()
            count += 1
    return count


def _link(
    declaration: Declaration, caller: Caller, file: files.ReturnedFile, content: "File[bytes]"
) -> JSON:
    token = secrets.token_urlsafe(32)
    row = StoredFile(
        id=digest(token),
        name=storable(file.name),
        media_type=storable(file.content_type),
        size=content.size,
        is_local=caller.is_local,
        expires_at=timezone.now() + timedelta(seconds=get_settings().FILE_LINK_LIFETIME),
    )
    expiry = f"{row.expires_at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    if caller.is_local:  # There may be no web server, and its client can read this computer's disk.
        row.path = _save_locally(row.name, content)
        uri, description = Path(row.path).as_uri(), f"It is on this computer until {expiry}."
    else:
        uri, description = _url(token, file.request), f"Download it before {expiry}."
        row.grant = _grant(declaration, caller)
        # The storage may be public, as MEDIA_ROOT often is. So the path cannot be worked out from
        # the link, and has no extension by which a web server would serve it as a page.
        with effects.unheld():
            row.path = storage().save(f"{FOLDER}/{secrets.token_hex(20)}", content)
    # Outside the transaction: a read that is rolled back still gives its result, and the file of a
    # call that fails has to be cleaned up.
    effects.afterwards(partial(_keep, row))
    return {
        "type": "resource_link",
        "uri": uri,
        "name": file.name,
        "mimeType": file.media_type,
        "size": row.size,
        "description": description,
    }


def _keep(row: StoredFile) -> None:
    row.save(force_insert=True)
    if is_time_to_sweep(StoredFile):  # Nobody runs `mcp cleanup` on the computer of a stdio client.
        delete_expired(SWEEP_SIZE)


def _grant(declaration: Declaration, caller: Caller) -> str:
    """What the download view needs, to check the caller's access again."""
    try:
        who = callers.dump(caller)
    except ToolError:
        raise ToolError(
            "The file is too large to embed, and a link needs a user and a credential that are in "
            "the site's database, to check them again. Narrow the request."
        ) from None
    names = [declaration.name, *{name for each in caller.tables_read.values() for name in each}]
    return json.dumps([caller.registry.key, isinstance(declaration, Tool), names, who])


def _save_locally(name: str, content: "File[bytes]") -> str:
    """In a folder that only this user can read, under a name that any file system takes."""
    stem, suffix = slugify(Path(name).stem, allow_unicode=True), slugify(Path(name).suffix)
    path = Path(
        tempfile.mkdtemp(prefix=f"{FOLDER}-"), f"{stem[:50] or 'file'}.{suffix[:10] or 'bin'}"
    )
    with path.open("wb") as copy:
        shutil.copyfileobj(content, copy)
    return str(path)


def _delete_content(row: StoredFile) -> None:
    if row.is_local:
        with suppress(FileNotFoundError):
            Path(row.path).unlink()
        with suppress(OSError):
            Path(row.path).parent.rmdir()
    else:
        with effects.unheld():
            storage().delete(row.path)


def _url(token: str, request: HttpRequest) -> str:
    """Under the endpoint that was called, or else under any."""
    if urlconf := getattr(request, "urlconf", None) or getattr(settings, "ROOT_URLCONF", None):
        resolver, tail = get_resolver(urlconf), f"/{SEGMENT}/{token}"
        with suppress(Resolver404):
            if resolver.resolve(request.path_info.rstrip("/") + tail).url_name == URL_NAME:
                return request.build_absolute_uri(escape_uri_path(request.path.rstrip("/")) + tail)
        for name in _route_names(resolver):
            with suppress(NoReverseMatch):
                return request.build_absolute_uri(reverse(name, urlconf, kwargs={"token": token}))
    raise ToolError(
        "The file is too large to embed, and the site routes no MCP endpoint to download it from. "
        "Narrow the request."
    )


def _route_names(resolver: Any, prefix: str = "") -> Iterator[str]:
    """The route's name in each namespace."""
    yield prefix + URL_NAME
    for namespace, (_, inner) in resolver.namespace_dict.items():
        yield from _route_names(inner, f"{prefix}{namespace}:")
