"""Tells whether a tool is still the one that was called, after a deploy."""

import inspect
import json
from contextlib import suppress

from mcp_tools.declarations.tools import Tool
from mcp_tools.models.base import digest


def fingerprint(tool: Tool) -> str:
    schema = tool.handler.contract.input_schema
    # Not the whole schema: its words depend on the language, and its choices may be rows.
    types = {name: each.get("type") for name, each in schema.get("properties", {}).items()}
    parts = [tool.handler.location, tool.read_only, tool.is_atomic, types]
    with suppress(AttributeError, OSError, TypeError):  # Only a function has source of its own.
        parts.append(inspect.getsource(tool.handler.source))  # type: ignore[attr-defined]
    return digest(json.dumps(parts, sort_keys=True))
