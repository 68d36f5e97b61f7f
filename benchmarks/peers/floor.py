"""The least that any server could do: parse, compute and encode, with no checks at all."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_core import from_json, to_json

from benchmarks import workload

JSON = dict[str, Any]
Receive = Callable[[], Awaitable[JSON]]
Send = Callable[[JSON], Awaitable[None]]

_SCHEMA = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": workload.QUERY},
        "limit": {"type": "integer", "description": workload.LIMIT, "default": 20},
    },
    "required": ["query"],
}
_TOOLS = [
    {"name": name, "description": workload.SEARCH, "inputSchema": _SCHEMA}
    for name in workload.catalog_names()
]


async def application(scope: JSON, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        return
    request = await read_request(receive)
    if request["method"] == "tools/list":
        await send_result(send, request, {"tools": _TOOLS})
    else:
        total = await workload.add(**request["params"]["arguments"])
        await send_result(send, request, {"content": [{"type": "text", "text": str(total)}]})


async def read_request(receive: Receive) -> JSON:
    body = b""
    while (message := await receive()).get("more_body"):
        body += message["body"]
    request: JSON = from_json(body + message["body"])
    return request


async def send_result(send: Send, request: JSON, result: JSON) -> None:
    body = to_json({"jsonrpc": "2.0", "id": request["id"], "result": result})
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
