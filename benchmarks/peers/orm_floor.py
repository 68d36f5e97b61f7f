"""The least that a Django server could do for a token and a query: one thread hop."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import django
from django.db import close_old_connections
from pydantic_core import from_json, to_json

django.setup()

from benchmarks.host.models import first_products  # noqa: E402
from mcp_tools.models import AccessToken  # noqa: E402

JSON = dict[str, Any]
Receive = Callable[[], Awaitable[JSON]]
Send = Callable[[JSON], Awaitable[None]]

_threads = ThreadPoolExecutor(16)


async def application(scope: JSON, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        return
    request = await read_request(receive)
    secret = dict(scope["headers"])[b"authorization"].removeprefix(b"Bearer ")
    limit = request["params"]["arguments"]["limit"]
    value = await asyncio.get_running_loop().run_in_executor(_threads, _query, secret, limit)
    content = [{"type": "text", "text": to_json(value).decode()}]
    await send_result(send, request, {"content": content, "structuredContent": value})


def _query(secret: bytes, limit: int) -> JSON:
    try:
        AccessToken.objects.select_related("user").get(digest=hashlib.sha256(secret).hexdigest())
        return {"products": first_products(limit)}
    finally:
        close_old_connections()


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
