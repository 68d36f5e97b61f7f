"""request_upload, which brings a file to the site without its passing through the model."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit
from urllib.request import url2pathname
from weakref import WeakKeyDictionary

from django.db.models import FileField

from mcp_tools.builtin import upload_parts
from mcp_tools.calls import links, uploads
from mcp_tools.calls.access import BuiltIn, Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.state import CallState
from mcp_tools.conf import get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.functions import Function, FunctionWithOwnPass
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Hint, Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import subschemas
from mcp_tools.schemas.values import is_file, unquoted
from mcp_tools.sources.relations import caller_of

_NO_LINK = 'No link can be made, as {}. Send the file as "text" or "content".'
_NEXT = "Run the command, or give the user the url."

_verdicts: WeakKeyDictionary[Tool, bool] = WeakKeyDictionary()


def request_upload(ctx: Context, name: str) -> Any:
    """Send a file to the site, for a tool's file argument, without writing out its content.

    Args:
        name: The file's path on your disk, or its name if the user has it.
    """
    caller = caller_of(ctx)
    own_name = caller.registry.built_in_name("request_upload")
    needs = [own_name, _tool_to_take_it(caller)]
    is_shown = cast(CallState, ctx._link).shows_view_of(own_name)
    if caller.is_local:  # There may be no web server, and the file is on this computer.
        if is_shown and "roots" not in ctx.client.capabilities:
            row = uploads.expect(caller, name)
            ticket = {"upload": row.pk, "name": row.name, "max_size": uploads.room_for(row)}
            return upload_parts.result_with_view(ticket, caller)
        return _take_from_disk(ctx, caller, unquoted(name))
    row = uploads.expect(caller, name, links.grant(caller, needs, _NO_LINK))
    url = links.url(uploads.token_of(row), ctx.request, _NO_LINK)
    ticket = {
        "upload": row.pk,
        "name": row.name,
        "url": url,
        "command": f"curl -gsS --fail-with-body -T {_for_shell(unquoted(name))} {shlex.quote(url)}",
        "max_size": uploads.room_for(row),
        "expires_in": get_settings().FILE_LINK_LIFETIME,
        "notice": _NEXT,
    }
    return upload_parts.result_with_view(ticket, caller) if is_shown else ticket


def _for_shell(path: str) -> str:
    if path.startswith("file:"):
        path = _path_of(path)
    if path.startswith("~/"):  # Quotes would keep the shell from expanding it.
        return f"~/{shlex.quote(path[2:])}"
    return shlex.quote("./-" if path == "-" else path)  # To curl, that is its standard input.


# Over stdio.


def _take_from_disk(ctx: Context, caller: Caller, name: str) -> JSON:
    if not isinstance(ctx.client.capabilities.get("roots"), dict):
        raise ToolError(
            "The client shares no folders (roots), so no file can be read from this computer. "
            'Send the file as "text" or "content".'
        )
    path = _inside(name, [_real(_path_of(str(root.uri))) for root in ctx.roots()])
    try:
        file = path.open("rb")
    except OSError as error:
        raise ToolError(f"{path} cannot be read: {error.strerror}.") from None
    with file:
        row = uploads.expect(caller, name=Path(_path_of(name)).name)
        return uploads.receive(row, file, os.fstat(file.fileno()).st_size)


def _inside(name: str, roots: list[Path]) -> Path:
    """Links are followed first. A file outside the roots passes for a missing one."""
    given = os.path.expanduser(_path_of(name)) if "\0" not in name else ""
    tried = {_real(root / given) for root in roots}
    found = [
        each for each in tried if any(map(each.is_relative_to, roots)) and os.path.isfile(each)
    ]
    if len(found) == 1:
        return found[0]
    problem = "Several files have" if found else "No file has"
    raise ToolError(
        f"{problem} this path in the client's folders: {', '.join(map(str, roots)) or 'none'}. "
        "Give the whole path of a file in them."
    )


def _path_of(text: str) -> str:
    if not text.startswith("file:"):
        return text
    _, host, path, *_ = urlsplit(text)
    return url2pathname(path) if host in ("", "localhost") else f"//{host}{url2pathname(path)}"


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


# Who has a use for it.


def _tool_to_take_it(caller: Caller) -> str:
    """A link gives no room in storage to someone who could do nothing with it.

    A tool that is made from the site may learn of a file field only when its page is opened.
    """
    gate, entries = Gate(caller), caller.catalog.entries(caller.registry)
    possible = (each for each in entries if each.tool.handler.is_from_site and not each.read_only)
    lacks_scope = False
    for group in (_taking_files(gate), (each for each in possible if not gate.refusal(each))):
        for entry in group:
            if caller.has_scope(write=not entry.read_only):
                return entry.tool.name
            lacks_scope = True
    caller.require_scope(write=lacks_scope)
    raise ToolError("None of the tools that you may use takes a file.")


def _taking_files(gate: Gate) -> Iterator[Entry]:
    entries = gate.caller.catalog.entries(gate.caller.registry)
    return (each for each in entries if _takes_files(each, gate) and not gate.refusal(each))


def _takes_files(entry: Entry, gate: Gate) -> bool:
    """It builds no contract that a listing would not."""
    handler, caller = entry.tool.handler, gate.caller
    if hasattr(handler, "takes_files"):
        return bool(handler.takes_files)
    if handler.is_lazy and caller.registry.listing == "search":
        fields = model._meta.fields if (model := getattr(handler, "model", None)) else ()
        return not entry.read_only and any(isinstance(each, FileField) for each in fields)
    may_build = not handler.is_lazy or entry.tool in _verdicts
    may_build = may_build or (not gate.refusal(entry) and entry.is_offered_on(caller.revision))
    return may_build and _has_a_file_argument(entry.tool)


def _has_a_file_argument(tool: Tool) -> bool:
    if tool not in _verdicts:
        _verdicts[tool] = any(map(is_file, subschemas(tool.handler.contract.input_schema)))
    return _verdicts[tool]


def _exists_on(registry: Registry) -> bool:
    return any(
        tool.handler.is_from_site or (not tool.handler.is_lazy and _has_a_file_argument(tool))
        for tool in registry.tools.values()
    )


def _is_listed_for(gate: Gate) -> bool:
    caller = gate.caller
    can_send = not caller.is_local or caller.has_ui or "roots" in caller.client.capabilities
    return can_send and any(_taking_files(gate))


TOOLS = [
    BuiltIn(
        handler=FunctionWithOwnPass(request_upload),
        name="request_upload",
        # It changes nothing of the site's, and a tool that only reads may take a file.
        annotations=Hint.READ_ONLY,
        exists_on=_exists_on,
        is_listed_for=_is_listed_for,
        ui="mcp_tools/ui/upload.html",
        meta={"ui": {"prefersBorder": False}},
    ),
    BuiltIn(
        handler=Function(upload_parts.send_upload_part),
        name="send_upload_part",
        annotations=Hint.READ_ONLY,
        exists_on=_exists_on,
        is_listed_for=_is_listed_for,
        meta={"ui": {"visibility": ["app"]}},  # The client keeps it from the model.
    ),
]
