"""A tool's result and notifications, as the console's page shows them."""

import json
import re
from typing import Any
from urllib.parse import unquote

from mcp_tools.admin.formatting import pretty
from mcp_tools.declarations.results import json_text
from mcp_tools.protocol import JSON

_IMAGE_TYPES = re.compile(r"image/(png|jpeg|gif|webp|avif|bmp)")
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|\[\s*\]|\{\s*\}|[\[\]{},:]|[^\s"\[\]{},:]+')


def shown_result(result: JSON) -> JSON:
    structured = result.get("structuredContent")
    # Where the text is the structured result over again, show it once.
    repeated = json_text(structured)
    blocks = [block for block in result["content"] if block.get("text") != repeated]
    if blocks and _repeats(structured, blocks[0]):
        structured = None
    if not structured:
        blocks = result["content"]
    return {
        "finished": True,
        "failed": result.get("isError"),
        "blocks": [_shown(block) for block in blocks],
        "structured": structured is not None and pretty(structured),
    }


def shown_steps(notifications: list[JSON]) -> list[str]:
    """Progress and log messages, one line each, in the order in which they came."""
    return [_step(each["params"]) for each in notifications]


def _step(params: JSON) -> str:
    if "level" in params:
        data = params["data"]
        return f"{params['level']}: {data if isinstance(data, str) else json_text(data)}"
    total = f" / {params['total']}" if params.get("total") else ""
    return f"{params['progress']}{total} {params.get('message', '')}".rstrip()


def _repeats(structured: Any, block: JSON) -> bool:
    if not (isinstance(structured, dict) and structured.keys() == {"result"}):
        return False
    return block.get("text") in (structured["result"], json_text(structured["result"]))


def _shown(block: JSON) -> JSON:
    if block["type"] == "resource_link" and block["uri"].startswith(("https://", "http://")):
        return {"link": block}
    if block["type"] == "image" and _IMAGE_TYPES.fullmatch(block["mimeType"]):
        return {"image": block}
    if block["type"] == "resource":
        resource = block["resource"]
        name = unquote(resource["uri"].removeprefix("file:///"))
        return {"file": {**resource, "name": name, "text": _indented(resource.get("text", ""))}}
    return {"text": _indented(block["text"]) if block["type"] == "text" else pretty(block)}


def _indented(text: str) -> str:
    """Changes only the white space of JSON. Encoding it again would round long numbers."""
    try:
        if not isinstance(json.loads(text), dict | list):
            return text
    except (ValueError, RecursionError):
        return text
    parts, depth = [], 0
    for token in _JSON_TOKEN.findall(text):
        if token in ("]", "}"):
            depth -= 1
            parts.append("\n" + "  " * depth)
        parts.append(": " if token == ":" else token)
        if token in ("[", "{"):
            depth += 1
        if token in ("[", "{", ","):
            parts.append("\n" + "  " * depth)
    return "".join(parts)
