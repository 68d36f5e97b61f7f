import argparse
import difflib
import json
import sys
from datetime import timedelta
from functools import partial
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.core.exceptions import ObjectDoesNotExist
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.utils import timezone
from django.utils.module_loading import import_string

from mcp_tools.declarations.advice import advise, estimate_tokens
from mcp_tools.declarations.registry import DEFAULT_KEY, Registry
from mcp_tools.management.terminal import ask_in_terminal
from mcp_tools.models import AccessToken, ToolSetting
from mcp_tools.models.base import delete_batch
from mcp_tools.models.transactions import writing
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.errors import MCPError
from mcp_tools.protocol.revisions import LATEST, REVISIONS
from mcp_tools.server import catalog, cleanup
from mcp_tools.server.access import Gate
from mcp_tools.server.local import LocalOrigin, make_request
from mcp_tools.transport.client_settings import CLIENTS, PLACEHOLDER, client_settings
from mcp_tools.transport.routes import endpoint_path, registries


class Command(BaseCommand):
    help = "Inspect, call and switch MCP tools, issue tokens and clean up."
    requires_system_checks = []  # A tool must be easy to switch off, whatever else is wrong.

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)

        def add(name: str, *positional: str) -> argparse.ArgumentParser:
            summary = getattr(self, f"handle_{name}").__doc__
            action = actions.add_parser(name, help=summary, description=summary)
            for argument in positional:
                action.add_argument(argument)
            if "name" in positional:
                action.epilog = "A tool of a further registry is named REGISTRY:NAME."
            return action

        add("list")
        add("show", "name").add_argument("--revision", choices=REVISIONS, default=LATEST.name)
        call = add("call", "name")
        call.add_argument("arguments", nargs="?", default="{}", help="A JSON object.")
        call.add_argument("--user", help="The username to act as. Anonymous by default.")
        call.add_argument("--revision", choices=REVISIONS, default=LATEST.name)
        add("enable", "name")
        add("disable", "name")
        token = add("token", "username")
        token.add_argument("--name", default="Command line", help="Where it will be used.")
        token.add_argument("--days", type=float, help="Expire after this many days.")
        token.add_argument("--read-only", action="store_true")
        token.add_argument("--tool", action="append", default=[], help="Allow only this tool.")
        config = add("config")
        config.add_argument("client", choices=CLIENTS)
        config.add_argument("--url", default="http://127.0.0.1:8000", help="The site's address.")
        config.add_argument("--token", default=PLACEHOLDER)
        config.add_argument("--registry", default=DEFAULT_KEY)
        add("cleanup")

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        getattr(self, f"handle_{action}")(**options)

    def handle_list(self, **options: Any) -> None:
        """List every tool, and whether it is on."""
        entries = [entry for _, entry in self._entries().values()]
        width = max((len(entry.label) for entry in entries), default=0)
        for entry in entries:
            description = (entry.definition(LATEST) or {}).get("description", "")
            state, kind = "on" if entry.enabled else "off", "reads" if entry.read_only else "writes"
            summary = description.partition("\n")[0]
            self.stdout.write(f"{entry.label:{width}}  {state:3}  {kind:6}  {summary}".rstrip())

    def handle_show(self, name: str, revision: str, **options: Any) -> None:
        """Print what the model receives for a tool, with advice on it."""
        _, entry = self._find(name)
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
        registry, entry = self._find(name)
        interactive = sys.stdin is not None and sys.stdin.isatty()
        origin = LocalOrigin(
            registry,
            make_request(self._user(user) if user else None),
            Client("manage.py", capabilities={"elicitation": {}} if interactive else {}),
            REVISIONS[revision],
            ask_in_terminal,
        )
        try:
            result = origin.send("tools/call", {"name": entry.tool.name, "arguments": arguments})
        except MCPError as error:
            reason = Gate(origin.identify(origin.request)).refusal(entry)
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

    def handle_token(
        self, username: str, name: str, days: float | None, tool: list[str], **options: Any
    ) -> None:
        """Issue a token for a user. Only the token goes to standard output."""
        user = self._user(username)
        if len(name) > 100 or not (days is None or 0 < days <= 36_500):
            raise CommandError("--name takes up to 100 characters, and --days from 0 to 36500.")
        _, secret = AccessToken.objects.issue(
            user,
            name,
            expires_at=timezone.now() + timedelta(days) if days else None,
            read_only=options["read_only"],
            tools=[self._find(each)[1].label for each in tool],
        )
        self.stdout.write(secret)

    def handle_config(self, client: str, url: str, token: str, **options: Any) -> None:
        """Print the settings to paste into a client."""
        registry = registries().get(options["registry"])
        path = endpoint_path(registry) if registry else None
        if registry is None or path is None:
            raise CommandError(f"No endpoint serves the registry {options['registry']!r}.")
        url = url.rstrip("/").removesuffix(path) + path
        self.stdout.write(client_settings(client, registry, url, token))

    def handle_cleanup(self, **options: Any) -> None:
        """Delete expired sessions, old audit rows and other leftovers. Run it daily."""
        stale = list(cleanup.stale_rows())
        if apps.is_installed("oauth2_provider"):
            stale += import_string("mcp_tools.oauth.cleanup.stale_rows")()
        for what, rows in stale:
            count = sum(iter(partial(delete_batch, rows), 0))
            self.stdout.write(f"Deleted {what}: {count:,}")

    def _switch(self, name: str, *, enabled: bool) -> None:
        registry, entry = self._find(name)
        with writing(ToolSetting):
            ToolSetting.objects.update_or_create(
                registry=registry.key, name=entry.tool.name, defaults={"enabled": enabled}
            )
        self.stdout.write(f"{name} is {'on' if enabled else 'off'}.")

    def _entries(self) -> dict[str, tuple[Registry, catalog.Entry]]:
        snapshot = catalog.load()
        return {
            entry.label: (registry, entry)
            for registry in registries().values()
            for entry in snapshot.entries(registry)
        }

    def _find(self, name: str) -> tuple[Registry, catalog.Entry]:
        entries = self._entries()
        if name not in entries:
            close = difflib.get_close_matches(name, entries, cutoff=0.5)
            hint = f"Did you mean {' or '.join(close)}?" if close else "See 'manage.py mcp list'."
            raise CommandError(f"There is no tool named {name!r}. {hint}")
        return entries[name]

    def _user(self, username: str) -> Any:
        try:
            user = get_user_model()._default_manager.get_by_natural_key(username)
        except ObjectDoesNotExist:
            raise CommandError(f"There is no user named {username!r}.") from None
        if not user.is_active:
            raise CommandError(f"The user {username!r} is inactive.")
        return user
