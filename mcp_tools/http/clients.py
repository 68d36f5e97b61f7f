"""Ready-to-paste settings for MCP clients."""

import json
import shlex

from django.utils.text import slugify

from mcp_tools.declarations.registry import Registry

# Each client's name, and where its settings go.
CLIENTS = {
    "claude-code": ("Claude Code", "terminal"),
    "cursor": ("Cursor", "~/.cursor/mcp.json"),
    "vscode": ("VS Code", ".vscode/mcp.json"),
}
PLACEHOLDER = "YOUR_TOKEN"


def client_settings(client: str, registry: Registry, url: str, token: str = PLACEHOLDER) -> str:
    name, authorization = slugify(registry.name) or "django", f"Bearer {token}"
    if client == "claude-code":
        command = ["claude", "mcp", "add", "--transport", "http", name, url]
        return shlex.join([*command, "--header", f"Authorization: {authorization}"])
    server = {"url": url, "headers": {"Authorization": authorization}}
    if client == "cursor":
        return json.dumps({"mcpServers": {name: server}}, indent=2)
    return json.dumps({"servers": {name: {"type": "http", **server}}}, indent=2)
