"""Inspecting, calling and switching tools."""

import json
import sys
from typing import Any

from django.core.management.base import CommandError

from mcp_tools.calls.access import Gate
from mcp_tools.declarations.advice import advise, estimate_tokens
from mcp_tools.http.routes import endpoint_path
from mcp_tools.management.actions.base import Actions, all_tools, find_tool, find_user
from mcp_tools.management.terminal import ask_in_terminal
from mcp_tools.models import ToolSetting
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.errors import MCPError
from mcp_tools.protocol.revisions import LATEST, REVISIONS
from mcp_tools.server.local import LocalTransport
from mcp_tools.site.requests import make_request


class ToolActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        self.add(parsers, "list")
        self.add(parsers, "show", "name").add_argument(
            "--revision", choices=REVISIONS, default=LATEST.name
        )
        call = self.add(parsers, "call", "name")
        call.add_argument("arguments", nargs="?", default="{}", help="A JSON object.")
        call.add_argument("--user", help="The username to act as. Anonymous by default.")
        call.add_argument("--revision", choices=REVISIONS, default=LATEST.name)
        self.add(parsers, "enable", "name")
        self.add(parsers, "disable", "name")

    def handle_list(self, **options: Any) -> None:
        """List every tool, and whether it is on."""
        entries = [entry for _, entry in all_tools().values()]
        width = max((len(entry.label) for entry in entries), default=0)
        for entry in entries:
            description = (entry.definition(LATEST) or {}).get("description", "")
            state, kind = "on" if entry.enabled else "off", "reads" if entry.read_only else "writes"
            summary = description.partition("\n")[0]
            self.stdout.write(f"{entry.label:{width}}  {state:3}  {kind:6}  {summary}".rstrip())

    def handle_show(self, name: str, revision: str, **options: Any) -> None:
        """Print what the model receives for a tool, with advice on it."""
        _, entry = find_tool(name)
        definition = entry.definition(REVISIONS[revision])
        if definition is None:
            raise CommandError(f"{name} is not offered on revision {revision}.")
        self.stdout.write(json.dumps(definition, indent=2, ensure_ascii=False, default=str))
        self.stdout.write(f"\nDeclared by: {entry.tool.handler.location}")
        self.stdout.write(f"State: {'on' if entry.enabled else 'off'}")
        self.stdout.write(f"Permission: {', '.join(entry.tool.access.describe()) or 'none'}")
        self.stdout.write(f"Context cost: about {estimate_tokens(definition)} tokens")
        for advice in advise(definition):
            self.stdout.write(f"Advice: {advice}")

    def handle_call(
        self, name: str, arguments: str, user: str | None, revision: str, **options: Any
    ) -> None:
        """Call a tool as a client would, and print its result."""
        registry, entry = find_tool(name)
        interactive = sys.stdin is not None and sys.stdin.isatty()
        transport = LocalTransport(
            registry,
            make_request(find_user(user) if user else None, path=endpoint_path(registry)),
            Client("manage.py", capabilities={"elicitation": {}} if interactive else {}),
            REVISIONS[revision],
            ask_in_terminal,
        )
        try:
            result = transport.send("tools/call", {"name": entry.tool.name, "arguments": arguments})
        except MCPError as error:
            reason = Gate(transport.caller()).refusal(entry)
            hint = " Choose a user with --user." if "permission" in reason and not user else ""
            raise CommandError(reason + hint or error.message) from None
        text = "\n".join(block.get("text") or json.dumps(block) for block in result["content"])
        if result.get("isError"):
            raise CommandError(text)
        self.stdout.write(text)

    def handle_enable(self, name: str, **options: Any) -> None:
        """Switch a tool on, for every worker."""
        self._switch(name, enabled=True)

    def handle_disable(self, name: str, **options: Any) -> None:
        """Switch a tool off, for every worker."""
        self._switch(name, enabled=False)

    def _switch(self, name: str, *, enabled: bool) -> None:
        registry, entry = find_tool(name)
        ToolSetting.objects.update_or_create(
            registry=registry.key, name=entry.tool.name, defaults={"enabled": enabled}
        )
        self.stdout.write(f"{name} is {'on' if enabled else 'off'}.")
