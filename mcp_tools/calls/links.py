"""Files behind links: where each is kept, for how long, and whether its link still holds.

They are results that are too large to embed, which http/downloads.py serves, and uploads.
"""

import copy
import json
import logging
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from datetime import UTC, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.core.files import File
from django.core.files.storage import Storage, storages
from django.http import Http404, HttpRequest
from django.urls import NoReverseMatch, Resolver404, get_resolver, reverse
from django.utils import timezone
from django.utils.encoding import escape_uri_path
from django.utils.text import slugify

from mcp_tools import files, tenants
from mcp_tools.calls import callers, effects
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller, is_oauth_token
from mcp_tools.conf import get_settings
from mcp_tools.database.rows import digest, is_time_to_sweep
from mcp_tools.declarations.registry import by_key
from mcp_tools.declarations.tools import Declaration, Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.models import StoredCall, StoredFile
from mcp_tools.models.stored import OPEN
from mcp_tools.protocol import JSON
from mcp_tools.text import storable

FOLDER = "mcp_tools_files"
URL_NAME = "mcp_tools_file"
SEGMENT = "files"
SWEEP_SIZE = 10

_TOO_LARGE = "The file is too large to embed, and {}. Narrow the request."

logger = logging.getLogger("mcp_tools")


def returned_by(declaration: Declaration, caller: Caller) -> AbstractContextManager[None]:
    """A link that is made in here works for as long as that caller may use that tool or prompt."""
    return files.linking(partial(_link, declaration, caller))


def storage() -> Storage:
    found = storages[get_settings().FILE_STORAGE]
    return _in_flat_memory(found) if "s3" in backends_of(found) else found


def backends_of(storage: Storage) -> set[str]:
    """Those of django-storages that it derives from, such as "s3". The package is optional."""
    modules, prefix = (kind.__module__ for kind in type(storage).__mro__), "storages.backends."
    return {each.removeprefix(prefix) for each in modules if each.startswith(prefix)}


def _in_flat_memory(s3: Any) -> Any:
    """An S3Storage with two of its options changed, for our own files.

    By default it reads a whole file into memory, and boto3's threads each hold a part of 8 MB.
    """
    config = copy.copy(s3.transfer_config)
    config.use_threads = False
    config.preferred_transfer_client = "classic"  # The other client always uses threads.
    own = object.__new__(type(s3))  # copy() would leave its connections behind.
    in_memory = s3.max_memory_size or effects.MAX_IN_MEMORY
    vars(own).update(vars(s3), transfer_config=config, max_memory_size=in_memory)
    return own


def new_path() -> str:
    """The storage may be public, as MEDIA_ROOT often is.

    So a path cannot be worked out from its link, and has no extension by which a web server would
    serve it as a page.
    """
    return f"{FOLDER}/{secrets.token_hex(20)}"


def find(key: str) -> StoredFile | None:
    """For a request that has only the link, and may have come to any tenant's address."""
    live = StoredFile.of_every_tenant().filter(expires_at__gt=timezone.now())
    if tenants.shares_tables() and not tenants.is_undecided():
        live = live.filter(tenant=tenants.current())
    return live.filter(pk=key).first()


def held(owner: str | None = None) -> list[str]:
    """The uploads that open calls name."""
    calls = StoredCall.of_every_tenant().filter(status__in=OPEN).exclude(uploads="")
    calls = calls if owner is None else calls.filter(identity=owner)
    return " ".join(calls.values_list("uploads", flat=True)).split()


def location_of(row: StoredFile) -> str:
    """For whoever runs the site: its path on disk, or else its name in the storage."""
    with row.in_own_tenant(), suppress(NotImplementedError):
        return storage().path(row.path)
    return row.path


def delete(row: StoredFile) -> None:
    """A row stays until its file has gone, so a storage's outage leaves nothing behind."""
    with row.in_own_tenant():  # A storage may keep a folder for each tenant.
        _delete_content(row)
    row.delete()


def delete_expired(limit: int | None = None) -> int:
    count, expired = 0, StoredFile.of_every_tenant().filter(expires_at__lte=timezone.now())
    for row in expired.exclude(pk__in=held())[:limit]:
        try:
            delete(row)
        except Exception:
            logger.exception("Could not delete the expired file %r.", row.path)
        else:
            count += 1
    return count


def sweep_now_and_then() -> None:
    if is_time_to_sweep(StoredFile):  # Nobody runs `mcp cleanup` on the computer of a stdio client.
        delete_expired(SWEEP_SIZE)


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
        uri, description = url(token, file.request, _TOO_LARGE), f"Download it before {expiry}."
        names = [declaration.name, *{name for each in caller.tables_read.values() for name in each}]
        row.grant = grant(caller, names, _TOO_LARGE, is_tool=isinstance(declaration, Tool))
        with effects.unheld():
            row.path = storage().save(new_path(), content)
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
    sweep_now_and_then()


def grant(caller: Caller, names: list[str], refusal: str, *, is_tool: bool = True) -> str:
    """What still_holds() needs. `refusal` words the ToolError, with {} for its cause."""
    try:
        who = callers.dump(caller, username=caller.username)
    except ToolError:
        cause = "a link needs a user and a credential that are in the site's database"
        raise ToolError(refusal.format(f"{cause}, to check them again")) from None
    return json.dumps([caller.registry.key, is_tool, names, who])


def user_of(row: StoredFile) -> str:
    """The name of whoever got the link."""
    *_, who = json.loads(row.grant)
    return str(json.loads(who)["username"])


def still_holds(grant: str) -> bool:
    """Whether whoever got a link could get it now."""
    if not grant:
        return False
    key, is_tool, names, who = json.loads(grant)
    registry = by_key.get(key)
    if registry is None or (caller := callers.load(who, registry)) is None:
        return False
    if _has_expired(caller.auth) or not caller.has_scope(write=False):
        return False
    if not (caller.request.user.is_authenticated or get_settings().ALLOW_ANONYMOUS):
        return False
    try:
        caller.in_site(lambda: None)
    except (PermissionDenied, Http404):  # The site's middleware would refuse the call.
        return False
    gate = Gate(caller)
    if not is_tool:
        return all(
            name in registry.prompts and gate.allows(registry.prompts[name]) for name in names
        )
    entries = [caller.catalog.find(registry, name) for name in names]
    return all(
        entry and caller.has_scope(write=not entry.read_only) and not gate.refusal(entry)
        for entry in entries
    )


def _has_expired(auth: Any) -> bool:
    """A waiting call outlives these, as its client need not be there to refresh them."""
    if isinstance(auth, Mapping):
        return bool(auth.get("exp")) and float(auth["exp"]) < time.time()
    return is_oauth_token(auth) and bool(auth.is_expired())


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
    elif row.path:
        with effects.unheld():
            storage().delete(row.path)


def url(token: str, request: HttpRequest, refusal: str) -> str:
    """Under the endpoint that was called, or else under any. `refusal` is as for grant()."""
    if urlconf := getattr(request, "urlconf", None) or getattr(settings, "ROOT_URLCONF", None):
        resolver, tail = get_resolver(urlconf), f"/{SEGMENT}/"
        with suppress(Resolver404):
            if resolver.resolve(request.path_info.rstrip("/") + tail + "any").url_name == URL_NAME:
                endpoint = escape_uri_path(request.path.rstrip("/"))
                return request.build_absolute_uri(endpoint + tail + token)
        for name in _route_names(resolver):
            with suppress(NoReverseMatch):
                return request.build_absolute_uri(reverse(name, urlconf, kwargs={"token": token}))
    raise ToolError(refusal.format("the site routes no MCP endpoint for a link to lead to"))


def _route_names(resolver: Any, prefix: str = "") -> Iterator[str]:
    """The route's name in each namespace."""
    yield prefix + URL_NAME
    for namespace, (_, inner) in resolver.namespace_dict.items():
        yield from _route_names(inner, f"{prefix}{namespace}:")
