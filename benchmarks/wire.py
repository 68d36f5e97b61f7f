"""Just enough HTTP/1.1 and MCP to drive a server, at a fraction of a real client's cost."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

JSON = dict[str, Any]

STATELESS, SESSION = "2026-07-28", "2025-11-25"
_CAPABILITIES: JSON = {"elicitation": {"form": {}}}
_CLIENT_INFO = {"name": "benchmark", "version": "1"}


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

    def __init__(self, port: int, revision: str = STATELESS, token: str = "") -> None:
        self._port, self._revision = port, revision
        self._headers = {
            "Host": f"127.0.0.1:{port}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": revision,
            **({"Authorization": f"Bearer {token}"} if token else {}),
        }

    async def connect(self) -> Self:
        """Connect, and open a session if the revision needs one and there is none yet."""
        self._reader, self._writer = await asyncio.open_connection(
            "127.0.0.1", self._port, limit=2**20
        )
        if self._revision == SESSION and "Mcp-Session-Id" not in self._headers:
            await self._initialize()
        return self

    async def sibling(self) -> "Client":
        """Another connection in the same session."""
        other = Client(self._port, self._revision)
        other._headers = dict(self._headers)
        return await other.connect()

    def close(self) -> None:
        """Drop the connection, whatever is under way on it."""
        self._writer.transport.abort()

    def encode(self, method: str, params: JSON, request_id: int) -> bytes:
        headers = {}
        if self._revision == STATELESS:
            meta = {
                "io.modelcontextprotocol/protocolVersion": STATELESS,
                "io.modelcontextprotocol/clientCapabilities": _CAPABILITIES,
                "io.modelcontextprotocol/clientInfo": _CLIENT_INFO,
            }
            params = {**params, "_meta": {**meta, **params.get("_meta", {})}}
            headers["Mcp-Method"] = method
            if "name" in params:
                headers["Mcp-Name"] = params["name"]
        return self._frame({"id": request_id, "method": method, "params": params}, headers)

    def write(self, data: bytes) -> None:
        self._writer.write(data)

    async def send(self, method: str, params: JSON, request_id: int | None = None) -> Response:
        """Returns once the headers are in. The caller reads the body."""
        self.write(self.encode(method, params, request_id or next(self._ids)))
        return await self._receive()

    async def request(self, method: str, params: JSON) -> JSON:
        request_id = next(self._ids)
        response = await self.send(method, params, request_id)
        return result_of(response.last_message(await response.read()), request_id)

    async def call(self, tool: str, **arguments: object) -> Any:
        return value_of(await self.request("tools/call", {"name": tool, "arguments": arguments}))

    async def get(self, path: str, accept: str = "application/json") -> bytes:
        """A plain request for one of the site's URLs, with the same token."""
        headers = {name: self._headers[name] for name in ("Host", "Authorization")}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.write(f"GET {path} HTTP/1.1\r\n{lines}Accept: {accept}\r\n\r\n".encode())
        response = await self._receive()
        expect(response.status, 200)
        return await response.read()

    async def listen(self) -> AsyncIterator[JSON]:
        """Subscribe to changes in the list of tools, and wait until that is acknowledged."""
        wanted = {"notifications": {"toolsListChanged": True}}
        events = (await self.send("subscriptions/listen", wanted)).events()
        expect((await anext(events)).get("method"), "notifications/subscriptions/acknowledged")
        return events

    async def post(self, message: JSON) -> None:
        """Send a notification or a reply, which has no response of its own."""
        self.write(self._frame(message, {}))
        response = await self._receive()
        await response.read()
        expect(response.status, 202)

    async def _initialize(self) -> None:
        hello = {
            "protocolVersion": SESSION,
            "capabilities": _CAPABILITIES,
            "clientInfo": _CLIENT_INFO,
        }
        request_id = next(self._ids)
        response = await self.send("initialize", hello, request_id)
        result = result_of(response.last_message(await response.read()), request_id)
        expect(result["protocolVersion"], SESSION)
        self._headers["Mcp-Session-Id"] = response.headers["mcp-session-id"]
        await self.post({"method": "notifications/initialized"})

    def _frame(self, message: JSON, extra: Mapping[str, str]) -> bytes:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        headers = {**self._headers, **extra, "Content-Length": len(body)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST /mcp HTTP/1.1\r\n{lines}\r\n".encode() + body

    async def _receive(self) -> Response:
        status, *lines = (await self._reader.readuntil(b"\r\n\r\n"))[:-4].decode().split("\r\n")
        fields = (line.partition(":") for line in lines)
        headers = {name.lower(): value.strip() for name, _, value in fields}
        return Response(int(status.split()[1]), headers, self._reader)
