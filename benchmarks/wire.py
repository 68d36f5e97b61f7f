"""Just enough HTTP/1.1 and MCP to drive a server, at a fraction of a real client's cost."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlencode

from benchmarks.workload import SESSION_KEY

JSON = dict[str, Any]

REVISION = "2026-07-28"
_META = {
    "io.modelcontextprotocol/protocolVersion": REVISION,
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
    "io.modelcontextprotocol/clientInfo": {"name": "benchmark", "version": "1"},
}


class WrongResponse(Exception):
    pass


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise WrongResponse(f"Expected {expected!r:.500}, but got {found!r:.500}.")


def result_of(message: JSON, request_id: int) -> JSON:
    if message.get("id") != request_id or "result" not in message:
        raise WrongResponse(f"Expected the result of {request_id}, but got {message!r:.500}.")
    result: JSON = message["result"]
    if result.get("isError"):
        raise WrongResponse(f"The tool failed: {result!r:.500}")
    return result


def value_of(result: JSON) -> Any:
    """What a tool returned, read from the JSON in its text block."""
    return json.loads(result["content"][0]["text"])


@dataclass(frozen=True)
class Response:
    status: int
    headers: dict[str, str]
    reader: asyncio.StreamReader

    async def read(self) -> bytes:
        if "content-length" in self.headers:
            return await self.reader.readexactly(int(self.headers["content-length"]))
        return b"".join([chunk async for chunk in self._chunks()])

    async def events(self) -> AsyncIterator[JSON]:
        """The messages of an event stream, as they arrive."""
        if not self._is_stream:
            raise WrongResponse(f"Expected a stream, but got {self.status}: {await self.read()!r}")
        pending = b""
        async for chunk in self._chunks():
            *lines, pending = (pending + chunk).split(b"\n")
            for line in filter(_has_data, lines):
                yield json.loads(line[5:])

    def last_message(self, body: bytes) -> JSON:
        if self.status != 200:
            raise WrongResponse(f"Expected 200, but got {self.status}: {body!r:.500}")
        if self._is_stream:
            body = next(filter(_has_data, reversed(body.split(b"\n"))))[5:]
        message: JSON = json.loads(body)
        return message

    @property
    def _is_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")

    async def _chunks(self) -> AsyncIterator[bytes]:
        while size := int(await self.reader.readline(), 16):
            yield (await self.reader.readexactly(size + 2))[:-2]
        await self.reader.readline()


def _has_data(line: bytes) -> bool:
    return line.startswith(b"data:") and bool(line[5:].strip())


class Client:
    """One keep-alive connection."""

    _ids = itertools.count(1)

    def __init__(self, port: int, token: str = "") -> None:
        self._port, self._cookies = port, {"sessionid": SESSION_KEY}
        self._headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": REVISION,
            **({"Authorization": f"Bearer {token}"} if token else {}),
        }

    async def connect(self) -> Self:
        self._reader, self._writer = await asyncio.open_connection(
            "127.0.0.1", self._port, limit=2**20
        )
        return self

    def close(self) -> None:
        self._writer.transport.abort()

    async def send(self, method: str, params: JSON, request_id: int | None = None) -> Response:
        """Returns once the headers are in. The caller reads the body."""
        headers = {**self._headers, "Mcp-Method": method}
        if "name" in params:
            headers["Mcp-Name"] = params["name"]
        message = {"jsonrpc": "2.0", "id": request_id or next(self._ids), "method": method}
        body = json.dumps({**message, "params": {**params, "_meta": _META}}).encode()
        self._write("POST", "/mcp", headers, body)
        return await self._receive()

    async def request(self, method: str, params: JSON) -> JSON:
        request_id = next(self._ids)
        response = await self.send(method, params, request_id)
        return result_of(response.last_message(await response.read()), request_id)

    async def call(self, tool: str, **arguments: object) -> Any:
        return value_of(await self.request("tools/call", {"name": tool, "arguments": arguments}))

    async def get(self, path: str) -> bytes:
        """A plain request for one of the site's URLs, with the same token."""
        headers = {"Authorization": self._headers["Authorization"], "Accept": "application/json"}
        self._write("GET", path, headers)
        response = await self._receive()
        expect(response.status, 200)
        return await response.read()

    async def browse(self, path: str, form: JSON | None = None) -> str:
        """A page, as a signed-in browser gets it or posts to it. It follows a redirect."""
        headers = {"Cookie": "; ".join(map("=".join, self._cookies.items()))}
        if form:
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        self._write("POST" if form else "GET", path, headers, urlencode(form or {}).encode())
        response = await self._receive()
        page = await response.read()
        expect(response.status, 302 if form else 200)
        return await self.browse(response.headers["location"]) if form else page.decode()

    async def listen(self) -> AsyncIterator[JSON]:
        """Subscribe to changes in the list of tools, and wait until that is acknowledged."""
        wanted = {"notifications": {"toolsListChanged": True}}
        events = (await self.send("subscriptions/listen", wanted)).events()
        expect((await anext(events)).get("method"), "notifications/subscriptions/acknowledged")
        return events

    def _write(self, verb: str, path: str, headers: Mapping[str, str], body: bytes = b"") -> None:
        every = {"Host": f"127.0.0.1:{self._port}", **headers, "Content-Length": len(body)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in every.items())
        self._writer.write(f"{verb} {path} HTTP/1.1\r\n{lines}\r\n".encode() + body)

    async def _receive(self) -> Response:
        status, *lines = (await self._reader.readuntil(b"\r\n\r\n"))[:-4].decode().split("\r\n")
        headers = {}
        for name, _, value in (line.partition(": ") for line in lines):
            headers[name.lower()] = value
            if name.lower() == "set-cookie":
                cookie, _, content = value.partition(";")[0].partition("=")
                self._cookies[cookie] = content
        return Response(int(status.split()[1]), headers, self._reader)
