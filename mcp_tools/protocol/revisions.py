"""Everything that differs between protocol revisions, and cutting a message down to fit one.

Code outside this package asks a revision what it can do. It never compares dates.
"""

from dataclasses import dataclass

from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams, UnsupportedVersion, quoted

_SHARED_METHODS = frozenset(
    {
        "completion/complete",
        "prompts/get",
        "prompts/list",
        "resources/directory/read",
        "resources/list",
        "resources/read",
        "resources/templates/list",
        "skills/get",
        "skills/list",
        "tools/call",
        "tools/list",
    }
)
_SESSION_METHODS = _SHARED_METHODS | {
    "initialize",
    "logging/setLevel",
    "ping",
    "resources/subscribe",
    "resources/unsubscribe",
}
_STATELESS_METHODS = _SHARED_METHODS | {
    "server/discover",
    "subscriptions/listen",
    "tasks/cancel",
    "tasks/get",
    "tasks/update",
}


@dataclass(frozen=True, eq=False)
class Revision:
    name: str
    methods: frozenset[str] = _SESSION_METHODS
    # With sessions: a handshake, pushed questions, and cancellation by notification only.
    # Without: per-request _meta, mirrored headers, resultType, and cancellation by closing.
    has_sessions: bool = True
    has_batches: bool = False
    has_null_ids: bool = False  # In an error whose request had no readable id.
    has_structured_content: bool = True
    has_resource_links: bool = True
    has_schema_references: bool = False
    has_rich_forms: bool = True  # Defaults, titled choices and multiple choice.
    has_elicitation_ids: bool = False
    has_tasks: bool = False  # The extension, which a client must also declare.
    elicitation_modes: tuple[str, ...] = ("form", "url")
    # Fields of definitions and content blocks that this revision does not define.
    missing_fields: frozenset[str] = frozenset()
    resource_not_found: int = -32002

    def is_at_least(self, other: "Revision") -> bool:
        return self.name >= other.name


REVISIONS = {
    revision.name: revision
    for revision in (
        Revision(
            "2025-03-26",
            has_batches=True,
            has_null_ids=True,
            has_structured_content=False,
            has_resource_links=False,
            has_rich_forms=False,
            elicitation_modes=(),
            missing_fields=frozenset({"_meta", "icons", "lastModified", "outputSchema", "title"}),
        ),
        Revision(
            "2025-06-18",
            has_null_ids=True,
            has_rich_forms=False,
            elicitation_modes=("form",),
            missing_fields=frozenset({"icons"}),
        ),
        Revision("2025-11-25", has_elicitation_ids=True),
        Revision(
            "2026-07-28",
            methods=_STATELESS_METHODS,
            has_sessions=False,
            has_schema_references=True,
            has_tasks=True,
            resource_not_found=InvalidParams.code,
        ),
    )
}
OLDEST, *_, LATEST = REVISIONS.values()
SESSION_REVISIONS = {name: row for name, row in REVISIONS.items() if row.has_sessions}


def get_revision(name: str) -> Revision:
    if name not in REVISIONS:
        raise UnsupportedVersion(
            f"Protocol version {quoted(name)} is not supported.",
            data={"supported": list(reversed(REVISIONS)), "requested": name},
        )
    return REVISIONS[name]


def negotiate(requested: str) -> Revision:
    """The revision that initialize settles on: the client's, or else our counter-offer."""
    return SESSION_REVISIONS.get(requested) or SESSION_REVISIONS[max(SESSION_REVISIONS)]


def definition(item: JSON, revision: Revision) -> JSON:
    """A tool, resource, prompt or content block, less the fields that the revision lacks."""
    if not revision.missing_fields:
        return item
    return {key: value for key, value in item.items() if key not in revision.missing_fields}


def tool_definition(tool: JSON, revision: Revision) -> JSON:
    if "title" in tool and "title" in revision.missing_fields:
        tool = {**tool, "annotations": {**tool.get("annotations", {}), "title": tool["title"]}}
    return definition(tool, revision)


def result(value: JSON, revision: Revision) -> JSON:
    """The result of a tool, a prompt or a resource, for a revision that has sessions."""
    value = dict(value)
    if not revision.has_structured_content:
        value.pop("structuredContent", None)
    elif not isinstance(value.get("structuredContent", {}), dict):
        # Only the stateless revision lets it be something other than an object.
        value["structuredContent"] = {"result": value["structuredContent"]}
    if "content" in value:
        value["content"] = [_block(block, revision) for block in value["content"]]
    if "contents" in value:
        value["contents"] = [definition(item, revision) for item in value["contents"]]
    if "messages" in value:
        value["messages"] = [
            {**message, "content": _block(message["content"], revision)}
            for message in value["messages"]
        ]
    return value


def form(schema: JSON, revision: Revision) -> JSON | None:
    """An elicitation form, or None if the revision cannot show it."""
    if revision.has_rich_forms:
        return schema
    fields = {}
    for name, field in schema["properties"].items():
        if field["type"] == "array":
            return None
        fields[name] = field = dict(field)
        if field["type"] != "boolean":
            field.pop("default", None)
        if options := field.pop("oneOf", None):
            field["enum"] = [option["const"] for option in options]
            field["enumNames"] = [option.get("title", option["const"]) for option in options]
    return {**schema, "properties": fields}


def _block(block: JSON, revision: Revision) -> JSON:
    if block["type"] == "resource_link" and not revision.has_resource_links:
        parts = (block["name"], f"<{block['uri']}>", block.get("description"))
        return {"type": "text", "text": " ".join(filter(None, parts))}
    return {
        key: definition(value, revision) if key in ("annotations", "resource") else value
        for key, value in definition(block, revision).items()
    }
