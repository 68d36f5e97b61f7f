"""Ready-to-paste settings for MCP clients."""

import json
import os
import re
import shlex
import subprocess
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


_BARE = re.compile(r"(--)?[\w-]*|[\w/][\w./:@=+-]*", re.ASCII)
# What sh, cmd.exe or PowerShell acts on between double quotes. PowerShell takes curly quotes for
# straight ones, and passes a word with no space to a .cmd script bare.
_SPECIAL = re.compile(r"""["$`\\%!&|<>^“”„]""")


def command_line(words: list[str]) -> str:
    """One line for sh, cmd.exe and PowerShell, or if there can be none, a line for each."""

    def line(quote: Callable[[str], str]) -> str:
        return " ".join(word if word and _BARE.fullmatch(word) else quote(word) for word in words)

    if not _SPECIAL.search("".join(words)):
        return line('"{}"'.format)
    shells = {"sh": shlex.quote, "PowerShell": _for_powershell, "cmd.exe": _for_cmd}
    return "\n\n".join(f"In {name}:\n{line(quote)}" for name, quote in shells.items())


def _for_powershell(word: str) -> str:
    return "'{}'".format(re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word))


def _for_cmd(word: str) -> str:
    """Quoted for the program, which splits its own command line, and then escaped for the shell."""
    return re.sub(r'["%!&|<>^()]', r"^\g<0>", subprocess.list2cmdline([word]))


def _command(*start: str) -> Callable[[Server], str]:
    def write(server: Server) -> str:
        header = f"Authorization: {server.authorization}"
        return command_line([*start, server.name, server.url, "--header", header])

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
    return command_line([*command, *_options(registry, username)])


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
