"""Reading the audit log."""

import json
from operator import attrgetter
from typing import Any

from django.core.management.base import CommandError
from django.db.models import Prefetch, QuerySet, prefetch_related_objects

from mcp_tools.calls.history import end_unanswered
from mcp_tools.changes import finding
from mcp_tools.changes.data import as_lines, find_model
from mcp_tools.changes.log import changes_of
from mcp_tools.database.search import MAX_TERMS, search_terms
from mcp_tools.management.actions.base import Actions, format_time
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Action, Change
from mcp_tools.models.tool_settings import qualified
from mcp_tools.protocol import JSON
from mcp_tools.text import visible

_COPIED = [
    "outcome",
    "username",
    "token_name",
    "client",
    "arguments",
    "detail",
    "reference",
    "duration_ms",
]


class CallActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        calls = self.add(parsers, "calls")
        calls.add_argument("search", nargs="*", help="As on the admin's Calls page.")
        calls.add_argument("--object", metavar="app.Model:PK", help="Only what changed this.")
        calls.add_argument("--tool", metavar="NAME", help="Only this tool's calls.")
        calls.add_argument("--limit", type=int, default=20, help="How many (default: 20).")
        calls.add_argument("--json", action="store_true")

    def handle_calls(self, search: list[str], tool: str | None, limit: int, **options: Any) -> None:
        """List the latest calls, with what each changed."""
        if not 0 < limit <= 10_000:
            raise CommandError("--limit takes a number from 1 to 10000.")
        end_unanswered()
        calls: QuerySet[ToolCall] = ToolCall.objects.order_by("-started_at", "-pk")
        if tool:
            calls = calls.filter(finding.of_tool(tool))
        every = calls
        changes: QuerySet[Change] = Change.objects.all()
        if options["object"] is not None:
            changes = _changes_to(options["object"])
            calls = calls.filter(pk__in=changes.values("call"))
        # The shell has taken the quotes off a phrase.
        text = " ".join(f'"{each}"' if '"' not in each else each for each in search)
        if len(search_terms(text)) > MAX_TERMS:
            raise CommandError(f"A search takes up to {MAX_TERMS} words or phrases.")
        in_arguments = bool(tool)
        calls = finding.search(calls, text, in_arguments=in_arguments)
        found = list(calls[: limit + 1])
        if label := (options["object"] or "").partition(":")[0].strip():
            every = finding.search(every, text, in_arguments=in_arguments)
            changes |= Change.objects.filter(action=Action.UNLISTED)
        label, unsure = label or finding.model_in(text), []
        if label or text:
            others = finding.may_have_changed(every, label)
            unsure = list(others.exclude(pk__in=calls.order_by().values("pk"))[: limit + 1])
        if label:  # They are as much of an answer as those that did.
            found = sorted([*found, *unsure], key=attrgetter("started_at", "pk"), reverse=True)
        shown = found[:limit]
        prefetch_related_objects(shown, Prefetch("changes", changes.defer("sealed")))
        if options["json"]:
            self.stdout.write(
                json.dumps([_as_json(call, call in unsure) for call in shown], indent=2)
            )
        elif shown or not unsure:
            listed = (_as_text(call, call in unsure) for call in shown)
            self.stdout.write("\n".join(listed) or "No calls were found.")
        if unsure and not label:
            (self.stderr if options["json"] else self.stdout).write(
                "These calls made changes that are not listed, so they may have changed what you "
                f"are looking for: {visible(', '.join(map(str, unsure[:limit])))}"
            )
        if len(found) > limit:
            self.stderr.write("There are older calls. Raise --limit to see them.")


def _changes_to(reference: str) -> QuerySet[Change]:
    label, _, pk = (part.strip() for part in reference.partition(":"))
    if not pk:
        raise CommandError("--object takes a model and a primary key, such as shop.Product:7.")
    if not (find_model(label) or ToolCall.objects.filter(changes__model__iexact=label).exists()):
        raise CommandError(f"There is no model named {label!r}. Give it as app.Model.")
    return Change.objects.filter(finding.changes_to(label, pk))


def _as_json(call: ToolCall, is_unsure: bool) -> JSON:
    return {
        "id": call.pk,
        "started_at": call.started_at.isoformat(),
        "tool": qualified(call.registry, call.tool),
        **{name: getattr(call, name) for name in _COPIED},
        "changes": changes_of(call),
        "may_have_changed": is_unsure,
    }


def _as_text(call: ToolCall, is_unsure: bool) -> str:
    cells = [
        format_time(call.started_at),
        str(call),
        call.get_outcome_display(),
        call.username or "anonymous",
        call.client,
        call.detail,
    ]
    heading = visible("  ".join(map(str, filter(None, cells))))
    doubt = ["It may have changed that object."] if is_unsure else []
    return "\n  ".join([heading, *doubt, *as_lines(changes_of(call))])
