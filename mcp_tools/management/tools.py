"""Inspecting, calling and switching tools."""

import json
import re
import sys
from fnmatch import fnmatchcase
from typing import Any

from django.core.management.base import CommandError

from mcp_tools.calls.access import Gate
from mcp_tools.calls.catalog import Entry
from mcp_tools.checks.declarations import advise, estimate_tokens
from mcp_tools.declarations.registry import DEFAULT_KEY, Registry
from mcp_tools.declarations.skills import Skill
from mcp_tools.http.routes import endpoint_path
from mcp_tools.management.base import (
    Actions,
    all_tools,
    ask_in_terminal,
    find_tool,
    find_user,
    follow,
    text_of,
)
from mcp_tools.models import ToolSetting
from mcp_tools.protocol.clients import EXTENSION, Client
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
        call.add_argument("arguments", nargs="*", help="NAME=VALUE for each, or one JSON object.")
        call.add_argument("--user", help="The username to act as. Anonymous by default.")
        call.add_argument("--revision", choices=REVISIONS, default=LATEST.name)
        for action in ("enable", "disable", "pin", "unpin", "require_approval", "lift_approval"):
            self.add(parsers, action).add_argument(
                "names",
                nargs="+",
                metavar="name",
                help="A name, or a pattern such as *_order, in double quotes. For a further "
                "registry, put REGISTRY: before it.",
            )

    def handle_list(self, **options: Any) -> None:
        """List every tool, and whether it is on."""
        own: list[Entry] = []
        skills: list[Entry] = []
        built_in: list[Entry] = []
        for registry, entry in all_tools().values():
            if isinstance(entry.tool, Skill):
                skills.append(entry)
            else:
                (own if entry.tool.name in registry.tools else built_in).append(entry)
        self._list(own)
        if skills:
            self.stdout.write("\nSkills:")
            self._list(skills)
        if built_in:
            self.stdout.write("\nBuilt in, and listed only to callers who have a use for them:")
            self._list(built_in)

    def _list(self, entries: list[Entry]) -> None:
        width = max((len(entry.label) for entry in entries), default=0)
        for entry in entries:
            description = str(entry.tool.description or entry.tool.handler.summary)
            state = "on" if entry.enabled else "off"
            kind = "reads" if entry.read_only else "writes"
            sentence = re.split(r"\n|(?<=\w\w\.) (?=[A-Z])", description)[0]
            summary = ("(pinned) " if entry.pinned else "") + sentence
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
        if isinstance(entry.tool, Skill):
            return
        self.stdout.write(f"Context cost: about {estimate_tokens(definition)} tokens")
        for advice in advise(definition):
            self.stdout.write(f"Advice: {advice}")

    def handle_call(
        self, name: str, arguments: list[str], user: str | None, revision: str, **options: Any
    ) -> None:
        """Call a tool as a client would, and print its result."""
        registry, entry = find_tool(name)
        if isinstance(entry.tool, Skill):
            raise CommandError(f"{name} is a skill, which clients read and do not call.")
        interactive = sys.stdin is not None and sys.stdin.isatty()
        capabilities: dict[str, Any] = {"extensions": {EXTENSION: {}}}
        if interactive:
            capabilities["elicitation"] = {}
        transport = LocalTransport(
            registry,
            make_request(find_user(user) if user else None, path=endpoint_path(registry)),
            Client("manage.py", capabilities=capabilities),
            REVISIONS[revision],
            ask_in_terminal,
        )
        try:
            params = {"name": entry.tool.name, "arguments": _as_json(arguments)}
            result = transport.send("tools/call", params)
            result = follow(transport, result)
        except MCPError as error:
            reason = Gate(transport.caller()).refusal(entry)
            if "permission" in reason and not user:
                reason += " Choose a user with --user."
            raise CommandError(reason or error.message) from None
        text = text_of(result)
        if result.get("isError"):
            raise CommandError(text)
        self.stdout.write(text)

    def handle_enable(self, names: list[str], **options: Any) -> None:
        """Switch tools on, for every worker."""
        self._set(names, "is on", enabled=True)

    def handle_disable(self, names: list[str], **options: Any) -> None:
        """Switch tools off, for every worker."""
        self._set(names, "is off", enabled=False)

    def handle_pin(self, names: list[str], **options: Any) -> None:
        """List tools even where agents search for the others."""
        self._set(names, "is pinned", pinned=True)

    def handle_unpin(self, names: list[str], **options: Any) -> None:
        """Leave tools to be found by search."""
        self._set(names, "is not pinned", pinned=False)

    def handle_require_approval(self, names: list[str], **options: Any) -> None:
        """Have each call of these tools wait until someone else approves it."""
        self._set(names, "needs approval", approval=True)

    def handle_lift_approval(self, names: list[str], **options: Any) -> None:
        """Stop requiring approval, unless a tool's code requires it."""
        for entry in _update(names, approval=False):
            if entry.tool.approval:
                state = "still needs approval, because its code requires that"
            else:
                state = "needs no approval"
            self.stdout.write(f"{entry.label} {state}.")

    def _set(self, names: list[str], state: str, **values: bool) -> None:
        for entry in _update(names, **values):
            self.stdout.write(f"{entry.label} {state}.")


def _as_json(words: list[str]) -> str:
    """No way of quoting JSON works in every shell. The tool reads a pair's value from its text."""
    if len(words) == 1 and not re.match(r"[\w.-]+=", words[0]):
        return words[0]
    values: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise CommandError(f"{word!r} is not NAME=VALUE. Quote text that has spaces.")
        if name in values:
            raise CommandError(f"{name} is given twice. For a list, write {name}=[1,2].")
        values[name] = value
    return json.dumps(values)


def _update(names: list[str], **values: bool) -> list[Entry]:
    # All are found first, so that a mistyped name changes nothing.
    found = {entry.label: (server, entry) for name in names for server, entry in _find(name)}
    relays = [label for label, (_, entry) in found.items() if entry.tool.is_relay]
    if relays and values.get("approval"):
        raise CommandError(f"{relays[0]} only leads to another call. Require approval of that.")
    skills = [label for label, (_, entry) in found.items() if isinstance(entry.tool, Skill)]
    if skills and "enabled" not in values:
        raise CommandError(f"{skills[0]} is a skill, which can only be switched on or off.")
    for registry, entry in found.values():
        ToolSetting.objects.update_or_create(
            registry=registry.key, name=entry.tool.name, defaults=values
        )
    return [entry for _, entry in found.values()]


def _find(pattern: str) -> list[tuple[Registry, Entry]]:
    tools = all_tools()
    if pattern in tools or not set(pattern) & set("*?["):
        return [find_tool(pattern)]
    # A pattern with no colon keeps to the default server, or "*_order" would reach the others.
    matches = [
        (registry, entry)
        for label, (registry, entry) in tools.items()
        if fnmatchcase(label, pattern) and (registry.key == DEFAULT_KEY or ":" in pattern)
        # A built-in tool has to be named, and a pattern for skills has to say "skills/".
        if entry.tool.name in registry.tools
        or (isinstance(entry.tool, Skill) and "skills/" in pattern)
    ]
    if not matches:
        raise CommandError(f"No tool matches {pattern!r}. See 'manage.py mcp list'.")
    return matches
