"""Tells whether a tool is still the one that was called, after a deploy."""

import json

from mcp_tools.declarations.tools import Tool
from mcp_tools.models.base import digest


def fingerprint(tool: Tool) -> str:
    schema = tool.handler.contract.input_schema
    # Not the whole schema: its words depend on the language, and its choices may be rows.
    types = {name: each.get("type") for name, each in schema.get("properties", {}).items()}
    return digest(json.dumps([tool.handler.location, tool.read_only, types], sort_keys=True))
