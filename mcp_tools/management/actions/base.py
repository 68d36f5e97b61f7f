"""What every action shares: its parser, and the tools and users that it names."""

import argparse
import difflib
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ObjectDoesNotExist
from django.core.management.base import BaseCommand, CommandError, OutputWrapper

from mcp_tools.calls import catalog
from mcp_tools.declarations.registry import Registry
from mcp_tools.http.routes import registries


class Actions:
    """A group of actions. Each is a method named handle_<action>, whose docstring is its help."""

    def __init__(self, command: BaseCommand) -> None:
        self._command = command

    @property
    def stdout(self) -> OutputWrapper:
        return self._command.stdout

    def add_parsers(self, parsers: Any) -> None:
        raise NotImplementedError

    def add(self, parsers: Any, name: str, *positional: str) -> argparse.ArgumentParser:
        summary = getattr(self, f"handle_{name}").__doc__
        parser: argparse.ArgumentParser = parsers.add_parser(
            name, help=summary, description=summary
        )
        for argument in positional:
            parser.add_argument(argument)
        if "name" in positional:
            parser.epilog = "A tool of a further registry is named REGISTRY:NAME."
        return parser


def all_tools() -> dict[str, tuple[Registry, catalog.Entry]]:
    snapshot = catalog.load()
    return {
        entry.label: (registry, entry)
        for registry in registries().values()
        for entry in snapshot.entries(registry)
    }


def find_tool(name: str) -> tuple[Registry, catalog.Entry]:
    entries = all_tools()
    if name not in entries:
        close = difflib.get_close_matches(name, entries, cutoff=0.5)
        hint = f"Did you mean {' or '.join(close)}?" if close else "See 'manage.py mcp list'."
        raise CommandError(f"There is no tool named {name!r}. {hint}")
    return entries[name]


def find_user(username: str) -> Any:
    try:
        user = get_user_model()._default_manager.get_by_natural_key(username)
    except ObjectDoesNotExist:
        raise CommandError(f"There is no user named {username!r}.") from None
    if not user.is_active:
        raise CommandError(f"The user {username!r} is inactive.")
    return user
