"""Ready-to-paste settings for MCP clients."""

import json
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.utils.text import slugify

from mcp_tools.declarations.registry import DEFAULT_KEY, Registry

PLACEHOLDER = "YOUR_TOKEN"
USER_PLACEHOLDER = "YOUR_USERNAME"
STDIO_CLIENT = "claude-desktop"


@dataclass(frozen=True)
class Server:
    """What a client is told of an endpoint."""

    name: str
    url: str
    authorization: str


@dataclass(frozen=True)
class Format:
    name: str
    file: str | None  # Where the settings go, or None if they are a command to run.
    write: Callable[[Server], str]


def _command(*start: str) -> Callable[[Server], str]:
    def write(server: Server) -> str:
        header = f"Authorization: {server.authorization}"
        return shlex.join([*start, server.name, server.url, "--header", header])

    return write


def _json_file(section: str, url_key: str = "url", **fixed: str) -> Callable[[Server], str]:
    def write(server: Server) -> str:
        entry = {**fixed, url_key: server.url, "headers": {"Authorization": server.authorization}}
        return _json({section: {server.name: entry}})

    return write


def _codex_toml(server: Server) -> str:
    # `codex mcp add` cannot store a token. A JSON string is also a TOML string.
    return (
        f"[mcp_servers.{server.name}]\n"
        f"url = {_json(server.url)}\n"
        f"http_headers = {{ Authorization = {_json(server.authorization)} }}"
    )


HTTP_CLIENTS = {
    "claude-code": Format(
        "Claude Code", None, _command("claude", "mcp", "add", "--transport", "http")
    ),
    "codex": Format("Codex", "~/.codex/config.toml", _codex_toml),
    "cursor": Format("Cursor", "~/.cursor/mcp.json", _json_file("mcpServers")),
    "gemini-cli": Format(
        "Gemini CLI",
        None,
        _command("gemini", "mcp", "add", "--scope", "user", "--transport", "http"),
    ),
    "opencode": Format(
        "opencode", "~/.config/opencode/opencode.json", _json_file("mcp", type="remote")
    ),
    "vscode": Format("VS Code", ".vscode/mcp.json", _json_file("servers", type="http")),
    "windsurf": Format(
        "Windsurf",
        "~/.codeium/windsurf/mcp_config.json",
        _json_file("mcpServers", url_key="serverUrl"),
    ),
    "zed": Format("Zed", "~/.config/zed/settings.json", _json_file("context_servers")),
}


def client_settings(client: str, registry: Registry, url: str, token: str = PLACEHOLDER) -> str:
    return HTTP_CLIENTS[client].write(Server(_name(registry), url, f"Bearer {token}"))


def stdio_settings(registry: Registry, username: str) -> str:
    """Claude Desktop starts its servers in no known directory, without the user's environment."""
    script = Path(sys.argv[0]).absolute()
    # A project's manage.py may do more than Django's own script, such as read a .env file.
    program = [str(script)] if script.name == "manage.py" else ["-m", "django"]
    server = {
        "command": sys.executable,  # Not resolved: the link is what selects a virtual environment.
        "args": [*program, "mcp", "serve", *_options(registry, username)],
        "env": {"DJANGO_SETTINGS_MODULE": _settings_module(), "PYTHONPATH": _python_path()},
    }
    return _json({"mcpServers": {_name(registry): server}})


def stdio_config_command(registry: Registry, username: str) -> str:
    """The command that prints `stdio_settings`."""
    command = ["python", "manage.py", "mcp", "config", STDIO_CLIENT]
    return shlex.join([*command, *_options(registry, username)])


def _options(registry: Registry, username: str) -> list[str]:
    # Given apart, a name such as "-ann" would be read as another option.
    options = [f"--user={username}"] if username.startswith("-") else ["--user", username]
    if registry.key != DEFAULT_KEY:
        options += ["--registry", registry.key]
    return options


def _settings_module() -> str:
    return os.environ["DJANGO_SETTINGS_MODULE"]


def _python_path() -> str:
    """The folder that the settings are imported from, and those that the user added."""
    name = _settings_module()
    file = Path(str(sys.modules[name].__file__))
    module = file.parent if file.stem == "__init__" else file
    folders = [str(module.parents[name.count(".")]), *os.getenv("PYTHONPATH", "").split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(os.path.abspath(each) for each in folders if each))


def _name(registry: Registry) -> str:
    return slugify(registry.name) or "django"


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
