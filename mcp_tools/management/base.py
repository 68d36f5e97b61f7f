"""What the command's actions share: parsers, what they name, and the person at the terminal."""

import argparse
import difflib
import json
import sys
import time
from datetime import datetime
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ObjectDoesNotExist
from django.core.management.base import BaseCommand, CommandError
from django.utils import dateformat, timezone

from mcp_tools.calls import catalog
from mcp_tools.declarations.questions import CONFIRM, YES_OR_NO
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.skills import skills_of
from mcp_tools.http.routes import registries
from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON
from mcp_tools.server.local import LocalTransport
from mcp_tools.server.tasks import describe
from mcp_tools.stored import lifecycle, recovery
from mcp_tools.text import visible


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
    """All that has a switch, which skills have too."""
    snapshot = catalog.load()
    found: dict[str, tuple[Registry, catalog.Entry]] = {}
    for registry in registries().values():
        skills = [snapshot.entry(registry, skill) for skill in skills_of(registry).values()]
        found |= {each.label: (registry, each) for each in snapshot.all_entries(registry) + skills}
    return found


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


def ask_in_terminal(request: JSON) -> JSON:
    form = request["params"]["requestedSchema"]
    fields = {} if form == YES_OR_NO else form["properties"]
    print(request["params"]["message"], file=sys.stderr)
    try:
        content = {name: _read_field(name, field) for name, field in fields.items()}
        accepted = _read("Accept? [y/N]").lower() in ("y", "yes")
    except EOFError:
        return {"action": "cancel"}
    if not accepted:
        return {"action": "decline"}
    if form == YES_OR_NO:
        return {"action": "accept", "content": {CONFIRM: True}}
    return {"action": "accept", "content": {k: v for k, v in content.items() if v != ""}}


def _read_field(name: str, field: JSON) -> Any:
    choices = field.get("items", field).get("enum")
    title = field.get("title", name)
    text = _read(f"{title} {choices}:" if choices else f"{title}:")
    if not text or field["type"] == "string":
        return text
    if field["type"] == "array":
        return [part.strip() for part in text.split(",")]
    if field["type"] == "boolean":
        return text.lower() in ("y", "yes", "true")
    return text  # The tool reads a number from its text, with every digit.


def _read(label: str) -> str:
    print(label, end=" ", file=sys.stderr, flush=True)  # Standard output is for the result.
    return input().strip()


PAUSE = 0.2


def follow(transport: LocalTransport, result: JSON) -> JSON:
    """The tool's own result, or the call's status if it has to wait for approval."""
    if (call_id := _stored_id(result)) is None:
        return result
    check = {
        "name": transport.registry.built_in_name("check_call"),
        "arguments": {"call_id": call_id},
    }
    while True:
        status = _wait_for_worker(call_id)
        result = transport.send("tools/call", check)  # It asks any question that is open.
        if status != Status.INPUT_REQUIRED or _stored_id(result) != call_id:
            return result


def text_of(result: JSON) -> str:
    return "\n".join(block.get("text") or json.dumps(block) for block in result["content"])


def _stored_id(result: JSON) -> str | None:
    if result.get("resultType") == "task":
        return str(result["taskId"])
    status = result.get("structuredContent")
    if not isinstance(status, dict) or status.keys() != {"call_id", "status", "message"}:
        return None
    call = lifecycle.fetch(str(status["call_id"]))
    return call.pk if call else None


def _wait_for_worker(call_id: str) -> str | None:
    said = ""
    while (call := recovery.find(call_id)) and call.status in (Status.QUEUED, Status.RUNNING):
        if (news := describe(call)) != said:
            print(visible(news), file=sys.stderr)  # Standard output is for the result.
            said = news
        time.sleep(PAUSE)
    return call.status if call else None
