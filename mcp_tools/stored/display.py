"""A stored call as a person reads it. An agent wrote much of it, so nothing in it may hide."""

import json
from typing import Any

from mcp_tools.models import StoredCall
from mcp_tools.models.stored import Status
from mcp_tools.text import json_lines, visible


def visible_json(value: Any) -> str:
    """Text keeps its quotes, so that "1" differs from 1, and its line breaks are escapes."""
    return "\n".join(json_lines(value))


def visible_items(values: dict[str, Any]) -> list[tuple[str, str]]:
    return [(visible(name), visible_json(value)) for name, value in values.items()]


def visible_data(value: Any) -> Any:
    """JSON data for a page that lays it out itself. Text keeps its line breaks."""
    if isinstance(value, dict):
        return {visible(key): visible_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(visible_data, value))
    return "\n".join(map(visible, value.split("\n"))) if isinstance(value, str) else value


def has_error_result(call: StoredCall) -> bool:
    return call.status == Status.FINISHED and bool(json.loads(call.result or "{}").get("isError"))
