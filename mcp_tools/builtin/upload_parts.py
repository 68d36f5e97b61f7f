"""A file that a person drops on the view of request_upload.

By default a view may connect to nothing, so it cannot use the upload's link. It sends the file in
parts instead, as calls that the client passes on and the model never sees. Each part is a stored
file of its own, as the next may reach another worker, and `cleanup` removes any that are left.
"""

import base64
import shutil
import tempfile
from typing import Annotated, Any

from django.conf import settings
from django.core.files.base import ContentFile
from django.db.models import QuerySet
from pydantic import Field, NonNegativeInt, PositiveInt, SecretStr

from mcp_tools.calls import effects, links, uploads
from mcp_tools.calls.batches import PartState
from mcp_tools.calls.callers import Caller
from mcp_tools.database import watcher
from mcp_tools.declarations.context import Context
from mcp_tools.exceptions import ToolError
from mcp_tools.models import StoredFile
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.schemas.results import data_result
from mcp_tools.sources.relations import caller_of

KEY = "django-mcp-tools/drop"

_NEXT = (
    "The user is shown a place to drop the file, and will say when it is there. "
    'Then pass {"upload": id} as the file.'
)


def result_with_view(ticket: JSON, caller: Caller) -> Any:
    notice = f"{_NEXT} If you have the file, run the command." if "command" in ticket else _NEXT
    how = {"tool": caller.registry.built_in_name("send_upload_part"), "part_size": _part_size()}
    result = {**data_result({**ticket, "notice": notice}), "_meta": {KEY: how}}
    return wire_types.CallToolResult.model_validate(result)


def _part_size() -> int:
    """In base64 and with its message, a part fits nginx's default limit of 1 MB, and Django's."""
    return min(settings.DATA_UPLOAD_MAX_MEMORY_SIZE or 2**20, 2**20) * 2 // 3


def send_upload_part(
    ctx: Context,
    upload: str,
    attempt: Annotated[str, Field(pattern="^[0-9a-f]{8}$")],
    name: str,
    size: PositiveInt,
    index: NonNegativeInt,
    content: SecretStr,  # So that it stays out of the audit log.
) -> JSON:
    """Only for the view of request_upload, which sends a dropped file in parts."""
    if isinstance(ctx._link, PartState):  # A rollback would leave the part's file with no row.
        raise ToolError("Call it on its own, not in a batch.")
    row, part_size = uploads.find_own(caller_of(ctx), upload), _part_size()
    try:
        part = base64.b64decode(content.get_secret_value(), validate=True)
    except ValueError:
        raise ToolError("content: It is not base64.") from None
    if not part or len(part) != min(part_size, size - index * part_size):
        raise ToolError(f"content: Each part but the last must have {part_size:,} bytes.")

    def key_of(index: int) -> str:
        return f"{row.pk}.{attempt}.{index}"  # So the parts of two files are never joined.

    with watcher.only(), effects.unheld():
        _delete(_parts_of(row).filter(pk=key_of(index)) if index else _parts_of(row))
        uploads.check_size(row, size, stored=sum(_parts_of(row).values_list("size", flat=True)))
        if index and not _parts_of(row).filter(pk=key_of(index - 1)).exists():
            raise ToolError("An earlier part of the file is missing. Send the file again.")
        if (arrived := index * part_size + len(part)) < size:
            _keep(key_of(index), part, row)
            return {"arrived": arrived}
        with tempfile.TemporaryFile() as whole:
            for earlier in map(_parts_of(row).in_bulk().get, map(key_of, range(index))):
                if earlier:  # Or receive() will find the file short.
                    with links.storage().open(earlier.path) as stored:
                        shutil.copyfileobj(stored, whole)
            whole.write(part)
            whole.seek(0)
            _delete(_parts_of(row))  # First, or they would count against the user's total twice.
            return uploads.receive(row, whole, size, name)


def _keep(key: str, part: bytes, upload: StoredFile) -> None:
    """The row has the path first, so that a crash leaves no stray file."""
    row = StoredFile(id=key, owner=upload.owner, path=links.new_path(), size=len(part))
    row.expires_at = upload.expires_at
    row.save(force_insert=True)
    if (path := links.storage().save(row.path, ContentFile(part))) != row.path:
        _parts_of(upload).filter(pk=key).update(path=path)


def _parts_of(row: StoredFile) -> QuerySet[StoredFile]:
    return StoredFile.of_every_tenant().filter(owner=row.owner, pk__startswith=f"{row.pk}.")


def _delete(parts: QuerySet[StoredFile]) -> None:
    for part in parts:
        links.delete(part)
