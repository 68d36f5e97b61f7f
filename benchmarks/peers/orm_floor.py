"""The least that a Django server could do for a token and a query: one thread hop."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor

import django
from django.db import close_old_connections
from pydantic_core import to_json

django.setup()

from benchmarks.host.models import first_products  # noqa: E402
from benchmarks.peers.floor import JSON, Receive, Send, read_request, send_result  # noqa: E402
from mcp_tools.models import AccessToken  # noqa: E402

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
