"""Conversations with a person present, by way of the protocols that these clients offer editors.

`answer` is given each question's text and schema, and returns the filled-in form.
"""

import json
import subprocess
from contextlib import contextmanager

from tests.clients.programs import ClaudeCode, Codex


@contextmanager
def json_lines(program, *command):
    with program.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def send(**message):
            process.stdin.write(json.dumps(message).encode() + b"\n")
            process.stdin.flush()

        yield send, map(json.loads, process.stdout)


def attend_claude_code(program, answer):
    formats = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    with json_lines(program, "claude", "-p", *formats, *program.options) as (send, messages):
        send(type="user", message={"role": "user", "content": "go"})
        for message in messages:
            if message["type"] == "control_request":
                question = message["request"]
                form = answer(question["message"], question["requested_schema"])
                response = {
                    "subtype": "success",
                    "request_id": message["request_id"],
                    "response": {"action": "accept", "content": form},
                }
                send(type="control_response", response=response)
            elif message["type"] == "result":
                return


def attend_codex(program, answer):
    with json_lines(program, "codex", "app-server", *program.options) as (send, messages):
        editor = {"name": "editor", "version": "1"}
        send(id="hello", method="initialize", params={"clientInfo": editor})
        for message in messages:
            assert "error" not in message, message
            if message.get("id") == "hello":
                send(method="initialized")
                send(id="thread", method="thread/start", params={})
            elif message.get("id") == "thread":
                thread, prompt = message["result"]["thread"]["id"], {"type": "text", "text": "go"}
                send(id="turn", method="turn/start", params={"threadId": thread, "input": [prompt]})
            elif message.get("method") == "mcpServer/elicitation/request":
                question = message["params"]
                form = answer(question["message"], question["requestedSchema"])
                send(id=message["id"], result={"action": "accept", "content": form})
            elif message.get("method") == "turn/completed":
                return


ATTEND = {ClaudeCode: attend_claude_code, Codex: attend_codex}
