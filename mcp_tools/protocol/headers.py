"""The headers that mirror a stateless request's body, so that gateways can route by them."""

import base64
import re
from collections.abc import Callable, Iterator
from typing import Any

from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import HeaderMismatch, quoted
from mcp_tools.protocol.messages import Request
from mcp_tools.protocol.schemas import subschemas, types_of

GetHeader = Callable[[str], str | None]
# Header name to the path of the argument that it mirrors.
Mirrors = dict[str, tuple[str, ...]]

# The parameter that names what each method runs.
TARGETS = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_NAMED = TARGETS | dict.fromkeys(["tasks/cancel", "tasks/get", "tasks/update"], "taskId")

_KEYWORD = "x-mcp-header"
_ENCODED = re.compile(r"=\?base64\?(.*)\?=")
# An HTTP token, less the underscore: Django discards headers that hold one.
_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^`|~-]+")


def check_standard_headers(request: Request, get_header: GetHeader) -> None:
    _compare("Mcp-Method", get_header("Mcp-Method"), request.method)
    target = request.params.get(_NAMED.get(request.method, ""))
    if request.method in _NAMED and isinstance(target, str):
        _compare("Mcp-Name", _decode("Mcp-Name", get_header), target)


def check_argument_headers(mirrors: Mirrors, arguments: JSON, get_header: GetHeader) -> None:
    for name, path in mirrors.items():
        value: Any = arguments
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        _compare(name, _decode(name, get_header), value)


def find_mirrors(schema: JSON) -> Mirrors:
    """The x-mcp-header annotations of a schema. Raises ValueError for one a client would refuse."""
    mirrors: Mirrors = {}
    for path, node in _properties(schema, ()):
        if (name := node.get(_KEYWORD)) is None:
            continue
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(f"{_KEYWORD} {name!r} is no header name. Use letters and hyphens.")
        if not types_of(node) <= {"string", "integer", "boolean", "null"}:
            raise ValueError(f"{_KEYWORD} {name!r} must be on a string, integer or boolean.")
        mirrors[f"Mcp-Param-{name}".title()] = path
    if len(mirrors) != sum(_KEYWORD in node for node in subschemas(schema)):
        raise ValueError(f"each {_KEYWORD} must be unique, and outside any list or union.")
    return mirrors


def _properties(schema: JSON, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], JSON]]:
    for key, node in schema.get("properties", {}).items():
        if isinstance(node, dict):
            yield (*path, key), node
            yield from _properties(node, (*path, key))


def _decode(name: str, get_header: GetHeader) -> str | None:
    value = get_header(name)
    if value is None:
        return None
    if not value.isascii():
        raise HeaderMismatch(f"The {name} header must be ASCII, or use the =?base64?...?= form.")
    try:
        encoded = _ENCODED.fullmatch(value)
        return base64.b64decode(encoded[1], validate=True).decode() if encoded else value
    except ValueError:
        raise HeaderMismatch(f"The {name} header is not valid Base64 of UTF-8 text.") from None


def _compare(name: str, header: str | None, value: Any) -> None:
    if header is None:
        if value is not None:
            raise HeaderMismatch(f"The {name} header is missing.")
        return
    if isinstance(value, bool):
        matches = header == str(value).lower()
    elif isinstance(value, int | float):
        matches = re.sub(r"\.0+$", "", header) == str(value).removesuffix(".0")
    else:
        matches = header == value
    if not matches:
        raise HeaderMismatch(f"The {name} header, {quoted(header)}, does not match the body.")
