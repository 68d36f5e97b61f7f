"""A stand-in for a language model, in three vendors' streaming formats.

It makes a scripted tool call each turn, and keeps what the client gave it.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

DONE = "All done."


class Anthropic:
    def tools(self, request):
        return {tool["name"]: tool.get("input_schema") for tool in request.get("tools", [])}

    def results(self, request):
        contents = [each["content"] for each in request["messages"]]
        blocks = [block for content in contents if isinstance(content, list) for block in content]
        return [_text(block["content"]) for block in blocks if block["type"] == "tool_result"]

    def call(self, id, name, arguments):
        block = {"type": "tool_use", "id": id, "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        return self._message(id, block, delta, "tool_use")

    def say(self, text):
        delta = {"type": "text_delta", "text": text}
        return self._message("end", {"type": "text", "text": ""}, delta, "end_turn")

    def _message(self, id, block, delta, reason):
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": "stand-in"}
        return [
            {"type": "message_start", "message": {**message, "content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
            {"type": "message_stop"},
        ]


class OpenAI:
    def tools(self, request):
        return {
            f"{group['name']}.{tool['name']}": tool["parameters"]
            for group in request.get("tools", [])
            if group["type"] == "namespace"
            for tool in group["tools"]
        }

    def results(self, request):
        items = request["input"]
        return [_text(each["output"]) for each in items if each["type"] == "function_call_output"]

    def call(self, id, name, arguments):
        namespace, name = name.split(".")
        item = {"type": "function_call", "call_id": id, "namespace": namespace, "name": name}
        return self._response({**item, "arguments": json.dumps(arguments)})

    def say(self, text):
        content = [{"type": "output_text", "text": text}]
        return self._response({"type": "message", "role": "assistant", "content": content})

    def _response(self, item):
        return [
            {"type": "response.created", "response": {"id": "response"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": "response"}},
        ]


class Google:
    def tools(self, request):
        return {
            tool["name"]: tool.get("parametersJsonSchema")
            for group in request.get("tools", [])
            for tool in group.get("functionDeclarations", [])
        }

    def results(self, request):
        parts = [part for content in request["contents"] for part in content["parts"]]
        given = [
            part["functionResponse"]["response"] for part in parts if "functionResponse" in part
        ]
        return [response.get("error") or response["output"] for response in given]

    def call(self, id, name, arguments):
        return self._candidate({"functionCall": {"id": id, "name": name, "args": arguments}})

    def say(self, text):
        return self._candidate({"text": text})

    def _candidate(self, part):
        content = {"role": "model", "parts": [part]}
        return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


FORMATS = {"/messages": Anthropic(), "/responses": OpenAI(), ":streamGenerateContent": Google()}


class Own(str):
    """The name of one of the client's own tools, such as its shell."""


class Model(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.expect("", [])

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05]).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def expect(self, prefix, calls):
        """Make these calls next. A client puts its own `prefix` before our tools' names."""
        self.prefix, self.calls = prefix, calls
        self.tools, self.results = {}, []

    def answer(self, format, request):
        tools = {
            name.removeprefix(self.prefix): schema
            for name, schema in format.tools(request).items()
            if name.startswith(self.prefix)
        }
        if not tools:  # Such as a request for the conversation's title.
            return format.say(DONE)
        self.tools, self.results = tools, format.results(request)
        turn = len(self.results)
        if turn == len(self.calls):
            return format.say(DONE)
        name, arguments = self.calls[turn]
        if callable(arguments):  # They depend on what the calls before it gave.
            arguments = arguments(self.results)
        prefix = "" if isinstance(name, Own) else self.prefix
        return format.call(f"call_{turn}", prefix + name, arguments)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = urlsplit(self.path).path
        format = next((FORMATS[end] for end in FORMATS if path.endswith(end)), None)
        if format is None:
            self.send_error(404)
            return
        events = self.server.answer(format, json.loads(body))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())


def _text(content):
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content)
