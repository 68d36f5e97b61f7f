"""What every action shares: its parser, and the tools, servers and users that it names."""

import argparse
import difflib
from datetime import datetime
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ObjectDoesNotExist
from django.core.management.base import BaseCommand, CommandError
from django.utils import dateformat, timezone

from mcp_tools.calls import catalog
from mcp_tools.declarations.registry import Registry
from mcp_tools.http.routes import registries


class Actions:
    """A group of actions. Each is a method named handle_<action>, whose docstring is its help."""

    def __init__(self, command: BaseCommand) -> None:
        self.stdout, self.stderr = command.stdout, command.stderr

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
        for entry in snapshot.all_entries(registry)
    }


def find_tool(name: str) -> tuple[Registry, catalog.Entry]:
    entries = all_tools()
    if name not in entries:
        close = difflib.get_close_matches(name, entries, cutoff=0.5)
        hint = f"Did you mean {' or '.join(close)}?" if close else "See 'manage.py mcp list'."
        raise CommandError(f"There is no tool named {name!r}. {hint}")
    return entries[name]


def find_registry(key: str) -> Registry:
    if (registry := registries().get(key)) is None:
        raise CommandError(f"There is no registry named {key!r}.")
    return registry


def find_user(username: str, *, must_be_active: bool = True) -> Any:
    try:
        user = get_user_model()._default_manager.get_by_natural_key(username)
    except ObjectDoesNotExist:
        raise CommandError(f"There is no user named {username!r}.") from None
    if must_be_active and not user.is_active:
        raise CommandError(f"The user {username!r} is inactive.")
    return user


def format_time(moment: datetime, format: str = "Y-m-d H:i:s T") -> str:
    local = timezone.localtime(moment) if timezone.is_aware(moment) else moment
    return dateformat.format(local, format)
