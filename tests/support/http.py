"""A bare MCP client that shows what is on the wire, with a real socket or without."""

import http.client
import itertools
import json
from dataclasses import dataclass, field, replace

import django.test
from asgiref.sync import async_to_sync
from asgiref.testing import ApplicationCommunicator

from mcp_tools.asgi import MCPRouter

OLDEST, MIDDLE, SESSION, STATELESS = REVISIONS = (
    "2025-03-26",
    "2025-06-18",
    "2025-11-25",
    "2026-07-28",
)
META = "io.modelcontextprotocol/"

_ids = itertools.count(1)


def text_of(result):
    if not isinstance(result, dict):
        result = result.model_dump()
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")


def raw_call(client, tool, **arguments):
    params = {"name": tool, "arguments": arguments, "_meta": {"progressToken": 1}}
    body = json.dumps(client.envelope("tools/call", params))
    return (
        f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {client.token}\r\n"
        f"MCP-Protocol-Version: {STATELESS}\r\nMcp-Method: tools/call\r\nMcp-Name: {tool}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


class Reply:
    def __init__(self, status, headers, lines, close=lambda: None):
        self.status, self.headers, self.lines, self.close = status, headers, iter(lines), close
        self.is_stream = headers.get("Content-Type") == "text/event-stream"

    def __iter__(self):
        return self

    def __next__(self):
        for line in self.lines:
            if line.strip() and (line.startswith(b"data:") or not self.is_stream):
                return json.loads(line.removeprefix(b"data:"))
        self.close()
        raise StopIteration

    @property
    def final(self):
        return list(self)[-1]

    @property
    def refusal(self):
        """The status, and the code and message of the JSON-RPC error."""
        error = self.final["error"]
        return self.status, error["code"], error["message"]


@dataclass
class Client:
    token: str | None = None
    revision: str = STATELESS
    path: str = "/mcp"
    session: str | None = None
    name: str = "tests"
    capabilities: dict = field(default_factory=lambda: {"elicitation": {}})
    headers: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    def on(self, revision):
        """A client on that revision, with its handshake made."""
        client = self.but(revision=revision, session=None)
        if revision != STATELESS:
            reply = client.initialize(revision)
            assert reply.final["result"]["protocolVersion"] == revision
            client.session = reply.headers["Mcp-Session-Id"]
        return client

    def initialize(self, version):
        info = {"name": self.name, "version": "1"}
        params = {"protocolVersion": version, "capabilities": self.capabilities, "clientInfo": info}
        return self.but(revision=None).send("initialize", params)

    def envelope(self, method, params=None, id=None):
        params = dict(params or {})
        if self.revision == STATELESS:
            params["_meta"] = {
                f"{META}protocolVersion": STATELESS,
                f"{META}clientCapabilities": self.capabilities,
                f"{META}clientInfo": {"name": self.name, "version": "1"},
                **params.get("_meta", {}),
            }
        return {"jsonrpc": "2.0", "id": id or next(_ids), "method": method, "params": params}

    def send(self, method, params=None, headers=None, id=None):
        mirrored = {}
        if self.revision == STATELESS:
            target = next(filter(None, map((params or {}).get, ("name", "uri", "taskId"))), None)
            mirrored = {"Mcp-Method": method, "Mcp-Name": target}
        return self.post(self.envelope(method, params, id), {**mirrored, **(headers or {})})

    def post(self, body, headers=None, method="POST"):
        """A header that is None is left out."""
        headers = {
            "Accept": "application/json, text/event-stream",
            "Authorization": self.token and f"Bearer {self.token}",
            "Content-Type": "application/json",
            "MCP-Protocol-Version": self.revision,
            "Mcp-Session-Id": self.session,
            **self.headers,
            **(headers or {}),
        }
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.transmit(method, body, {k: v for k, v in headers.items() if v is not None})

    def result(self, method, params=None):
        message = self.send(method, params).final
        assert "result" in message, message
        return message["result"]

    def tools(self):
        return {tool["name"]: tool for tool in self.result("tools/list")["tools"]}

    def start(self, tool, /, id=None, **arguments):
        params = {"name": tool, "arguments": arguments, "_meta": {"progressToken": "step"}}
        return self.send("tools/call", params, id=id)

    def call(self, tool, /, **arguments):
        return self.result("tools/call", {"name": tool, "arguments": arguments})

    def text(self, tool, /, **arguments):
        result = self.call(tool, **arguments)
        assert not result.get("isError"), result
        return text_of(result)

    def answer(self, question, **content):
        result = {"action": "accept", "content": content}
        return self.post({"jsonrpc": "2.0", "id": question["id"], "result": result})

    def cancel(self, id):
        params = {"requestId": id}
        return self.post({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})

    def listen(self, **notifications):
        if self.revision != STATELESS:
            return self.post(b"", {"Accept": "text/event-stream"}, "GET")
        wanted = notifications or {"toolsListChanged": True}
        stream = self.send("subscriptions/listen", {"notifications": wanted})
        if stream.is_stream:
            stream.acknowledgement = next(stream)
        return stream


@dataclass
class InProcess(Client):
    browser: django.test.Client = field(default_factory=django.test.Client)

    def transmit(self, method, body, headers):
        kind = headers.pop("Content-Type", "")
        response = self.browser.generic(method, self.path, body, kind, headers=headers)
        return Reply(response.status_code, response.headers, [response.content])


@dataclass
class Routed(Client):
    def transmit(self, method, body, headers):
        @async_to_sync
        async def exchange():
            pairs = [
                (k.lower().encode(), v.encode())
                for k, v in {"Host": "testserver", **headers}.items()
            ]
            scope = {"type": "http", "method": method, "path": self.path, "headers": pairs}
            server = ApplicationCommunicator(MCPRouter(None), scope)
            await server.send_input({"type": "http.request", "body": body})
            return await server.receive_output(30), await server.receive_output(30)

        start, end = exchange()
        return Reply(
            start["status"], {k.decode(): v.decode() for k, v in start["headers"]}, [end["body"]]
        )


@dataclass
class OverSocket(Client):
    port: int = 0

    def transmit(self, method, body, headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, self.path, body or None, headers)
        response = connection.getresponse()

        def close():
            response.close()
            connection.close()

        return Reply(response.status, response.headers, response, close)
