"""Plain-words advice on a tool's contract, for the admin and `manage.py mcp show`."""

import math
import re
from collections.abc import Iterator

from django.utils.translation import gettext as _
from pydantic_core import to_json

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, types_of

BYTES_PER_TOKEN = 4  # A common rule of thumb for English and JSON.

_VAGUE_WORDS = {
    "action",
    "call",
    "data",
    "db",
    "do",
    "exec",
    "execute",
    "get",
    "handle",
    "helper",
    "info",
    "item",
    "it",
    "main",
    "manage",
    "process",
    "query",
    "request",
    "run",
    "stuff",
    "task",
    "thing",
    "tool",
    "util",
}


def estimate_tokens(definition: JSON) -> int:
    """Roughly what the definition adds to the model's context, in every conversation."""
    return math.ceil(len(to_json(definition, fallback=str)) / BYTES_PER_TOKEN)


def advise(definition: JSON) -> Iterator[str]:
    name, schema = definition["name"], definition["inputSchema"]
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    if len(words) < 2 or _VAGUE_WORDS.issuperset(word.lower() for word in words):
        yield _("The name “%s” is vague. Use a verb and what it acts on: find_orders.") % name
    if not definition.get("description"):
        yield _("There is no description. Say what the tool does, and when to use it.")
    if not any(key.endswith("Hint") for key in definition.get("annotations", ())):
        yield _("There are no hints, so clients assume that the tool is destructive.")
    for parameter, field in schema.get("properties", {}).items():
        if not (isinstance(field, dict) and field.get("description")):
            yield _("The parameter “%s” has no description. Say what to put in it.") % parameter
        if any(map(_is_untyped, branches(field, schema))):
            yield _("The parameter “%s” is untyped inside. Say what it holds.") % parameter


def _is_untyped(schema: JSON) -> bool:
    types = types_of(schema)
    if "array" in types and not (schema.get("items") or schema.get("prefixItems")):
        return True
    values = schema.get("additionalProperties", "type" not in schema)
    return "object" in types and not schema.get("properties") and values in (True, {})
