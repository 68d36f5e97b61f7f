"""Definitions, results and forms are built for the latest revision, then cut down to fit."""

from mcp_tools.protocol import JSON
from mcp_tools.protocol.revisions import Revision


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
