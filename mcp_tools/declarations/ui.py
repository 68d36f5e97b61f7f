"""A tool's view: a page that the client shows with its result (MCP Apps, revision 2026-01-26).

The client finds it through the tool's definition, and reads it as a resource. A client without the
extension is told nothing of it.
"""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from django.template import loader
from django.template.backends.django import DjangoTemplates

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.functions import Function
from mcp_tools.declarations.resources import Resource
from mcp_tools.declarations.tools import Tool
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import UI_TYPE

PREFIX = "ui://mcp-tools/"
OWN_TEMPLATES = "mcp_tools/ui/"

# A tool's meta["ui"] holds both kinds of option, and a client looks for these on the resource.
_OF_THE_PAGE = frozenset({"csp", "domain", "permissions", "prefersBorder"})


def uri_of(tool: Tool) -> str:
    return PREFIX + quote(tool.name, safe="")


def tool_named_by(uri: str) -> str | None:
    return unquote(uri.removeprefix(PREFIX)) if uri.startswith(PREFIX) else None


def definition(tool: Tool, *, has_ui: bool) -> JSON:
    """The tool's definition, with its view or with no trace of one."""
    told = tool.definition()
    if not tool.ui:
        return told
    meta = told.pop("_meta", {})
    options = {key: value for key, value in meta.pop("ui", {}).items() if key not in _OF_THE_PAGE}
    if has_ui:
        meta["ui"] = {**options, "resourceUri": uri_of(tool)}
    elif tool.ui_arguments:
        schema = told["inputSchema"]
        kept = {
            name: v for name, v in schema["properties"].items() if name not in tool.ui_arguments
        }
        told["inputSchema"] = {**schema, "properties": kept}
    return {**told, "_meta": meta} if meta else told


@lru_cache(maxsize=256)
def resource_of(tool: Tool) -> Resource:
    """It has no permission of its own: the gate asks about the tool."""

    def render(ctx: Context) -> str:
        # With no context processors, as they expect a browser's session and cookies.
        return str(template_of(tool).render({"request": ctx.request, "user": ctx.user}))

    options = {key: value for key, value in tool.meta.get("ui", {}).items() if key in _OF_THE_PAGE}
    return Resource(
        handler=Function(render),
        name=tool.name,
        uri=uri_of(tool),
        mime_type=UI_TYPE,
        meta={"ui": options} if options else {},
    )


def template_of(tool: Tool) -> Any:
    engine = own_templates() if tool.ui.startswith(OWN_TEMPLATES) else loader
    return engine.get_template(tool.ui)


@cache
def own_templates() -> DjangoTemplates:
    """The built-in views must work on a site with only an API, whose TEMPLATES may be empty."""
    folder = Path(__file__).parent.parent / "templates"
    return DjangoTemplates({"NAME": __name__, "DIRS": [folder], "APP_DIRS": False, "OPTIONS": {}})
