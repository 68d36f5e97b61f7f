"""Puts a tool's questions to the person who ran `manage.py mcp call`."""

import sys
from typing import Any

from mcp_tools.declarations.forms import CONFIRM, YES_OR_NO
from mcp_tools.protocol import JSON


def ask_in_terminal(request: JSON) -> JSON:
    form = request["params"]["requestedSchema"]
    fields = {} if form == YES_OR_NO else form["properties"]
    print(request["params"]["message"], file=sys.stderr)
    try:
        content = {name: _read_field(name, field) for name, field in fields.items()}
        accepted = _read("Accept? [y/N]").lower() in ("y", "yes")
    except EOFError:
        return {"action": "cancel"}
    if not accepted:
        return {"action": "decline"}
    if form == YES_OR_NO:
        return {"action": "accept", "content": {CONFIRM: True}}
    return {"action": "accept", "content": {k: v for k, v in content.items() if v != ""}}


def _read_field(name: str, field: JSON) -> Any:
    choices = field.get("items", field).get("enum")
    title = field.get("title", name)
    text = _read(f"{title} {choices}:" if choices else f"{title}:")
    if not text or field["type"] == "string":
        return text
    if field["type"] == "array":
        return [part.strip() for part in text.split(",")]
    if field["type"] == "boolean":
        return text.lower() in ("y", "yes", "true")
    return text  # The tool reads a number from its text, with every digit.


def _read(label: str) -> str:
    print(label, end=" ", file=sys.stderr, flush=True)  # Standard output is for the result.
    return input().strip()
