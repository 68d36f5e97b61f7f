"""JSON-RPC envelopes, read from bytes and written to bytes.

Whatever parse() returns can be encoded again: its depth is bounded and its text is valid Unicode.
"""

import codecs
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic_core import to_json

from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams, InvalidRequest, MCPError, ParseError
from mcp_tools.protocol.numbers import decode

T = TypeVar("T")
RequestId = str | int

_MAX_BATCH = 100

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(?P<lone>ud[89a-f][0-9a-f]{2})|\\)", re.I)
_STRING = re.compile(rb'"[^"]*"')
_TYPE_NAMES: dict[type, str] = {str: "a string", dict: "an object", list: "an array"}


@dataclass(frozen=True, slots=True)
class Request:
    """A request or, if it has no id, a notification."""

    method: str
    params: JSON
    id: RequestId | None = None

    @property
    def meta(self) -> JSON:
        return optional(self.params, "_meta", dict) or {}


@dataclass(frozen=True, slots=True)
class Response:
    """The client's reply to a request of ours."""

    id: RequestId | None
    result: JSON | None


@dataclass(frozen=True, slots=True)
class Listing:
    """A list result whose items were serialised ahead of time."""

    key: str
    items: list[bytes]


Message = Request | Response


def parse(body: bytes, max_values: int) -> Message | list[Message | MCPError]:
    """One message, or a batch in which each malformed member stands as its error."""
    check_size(body, max_values)
    if _SURROGATE.search(body):
        # JavaScript clients that cut a string inside an emoji send half a surrogate pair.
        # No database can store one, so it becomes the visible replacement character.
        body = _ESCAPE.sub(lambda found: rb"\ufffd" if found["lone"] else found[0], body)
    try:
        data = decode(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", "nested too deeply")
        raise ParseError(f"The body is not valid JSON: {cause}.") from None
    if not isinstance(data, list):
        return _read(data)
    if not 0 < len(data) <= _MAX_BATCH:
        raise InvalidRequest(f"A batch holds 1 to {_MAX_BATCH} messages, not {len(data)}.")
    batch = [_read_member(item) for item in data]
    if isinstance(batch[0], MCPError) and all(isinstance(item, MCPError) for item in batch):
        raise batch[0]
    return batch


def check_size(text: bytes, max_values: int) -> None:
    # Each value takes at least two bytes, with its comma.
    if len(text) > 2 * max_values and (count := count_values(text)) > max_values:
        raise InvalidRequest(
            f"The request has {count:,} JSON values, and the limit is {max_values:,} (MAX_VALUES). "
            "Send less at a time.",
            status=413,
        )


def count_values(text: bytes) -> int:
    """How many values some JSON text holds, found in linear time and without building them."""
    bare = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    bare = _STRING.sub(b"0", bare).translate(None, b" \t\r\n")
    empty = bare.count(b"[]") + bare.count(b"{}")
    return 1 + bare.count(b",") + bare.count(b"[") + bare.count(b"{") - empty


def _read_member(data: Any) -> Message | MCPError:
    try:
        return _read(data)
    except MCPError as error:
        return error


def _read(data: Any) -> Message:
    if not isinstance(data, dict) or data.get("jsonrpc") != "2.0":
        raise InvalidRequest('A message must be an object with "jsonrpc": "2.0".')
    id = data.get("id")
    if "method" not in data and ("result" in data or "error" in data):
        result = data.get("result")
        return Response(id if is_id(id) else None, result if isinstance(result, dict) else None)
    method, params = data.get("method"), data.get("params")
    if not isinstance(method, str):
        raise InvalidRequest('"method" must be a string.')
    # Some clients write "id": null on their notifications.
    if "id" in data and not is_id(id) and not (id is None and method.startswith("notifications/")):
        raise InvalidRequest('"id" must be a string or an integer.')
    if not isinstance(params, dict | None):
        raise InvalidRequest('"params" must be an object.')
    return Request(method, params or {}, id)


def is_id(value: object) -> bool:
    return type(value) in (str, int)


def optional(params: JSON, name: str, kind: type[T]) -> T | None:
    value = params.get(name)
    return None if value is None else required(params, name, kind)


def required(params: JSON, name: str, kind: type[T]) -> T:
    value = params.get(name)
    if not isinstance(value, kind):
        raise InvalidParams(f'"{name}" must be {_TYPE_NAMES[kind]}.', status=400)
    return value


def encode_result(id: RequestId | None, result: JSON | Listing, extra: JSON) -> bytes:
    """A response. `extra` holds the fields that the revision adds to every such result."""
    if isinstance(result, Listing):
        # The listing is the last value, so the frame ends with its empty brackets.
        frame = encode_result(id, {}, {**extra, result.key: []})
        return b"".join((frame.removesuffix(b"]}}"), b",".join(result.items), b"]}}"))
    merged = {**result, **extra}
    if "_meta" in result and "_meta" in extra:
        merged["_meta"] = {**result["_meta"], **extra["_meta"]}
    return to_json({"jsonrpc": "2.0", "id": id, "result": merged}, inf_nan_mode="strings")


def encode_error(id: RequestId | None, error: MCPError, *, null_id: bool = False) -> bytes:
    """An id that is not known is left out, unless the revision has it as null."""
    known = {"id": id} if id is not None or null_id else {}
    return to_json({"jsonrpc": "2.0", **known, "error": error.as_json()})


def encode_request(method: str, params: JSON, id: RequestId | None = None) -> bytes:
    message = {"jsonrpc": "2.0", "method": method, "params": params}
    return to_json(message if id is None else {**message, "id": id}, inf_nan_mode="strings")
