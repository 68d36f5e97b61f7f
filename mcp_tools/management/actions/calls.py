"""Reading the audit log."""

import json
from typing import Any

from django.core.management.base import CommandError
from django.db.models import Prefetch, QuerySet

from mcp_tools.calls.history import end_unanswered
from mcp_tools.changes import finding
from mcp_tools.changes.data import as_lines, find_model, printable
from mcp_tools.changes.log import changes_of
from mcp_tools.management.actions.base import Actions, format_time
from mcp_tools.models import ToolCall
from mcp_tools.models.changes import Change
from mcp_tools.models.search import MAX_TERMS, search_terms
from mcp_tools.models.tool_settings import qualified
from mcp_tools.protocol import JSON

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
        changes: QuerySet[Change] = Change.objects.all()
        if options["object"] is not None:
            changes = _changes_to(options["object"])
            calls = calls.filter(pk__in=changes.values("call"))
        if tool:
            calls = calls.filter(finding.of_tool(tool))
        # The shell has taken the quotes off a phrase.
        text = " ".join(f'"{each}"' if '"' not in each else each for each in search)
        if len(search_terms(text)) > MAX_TERMS:
            raise CommandError(f"A search takes up to {MAX_TERMS} words or phrases.")
        calls = finding.search(calls, text, in_arguments=bool(tool))
        found = list(calls.prefetch_related(Prefetch("changes", changes))[: limit + 1])
        if options["json"]:
            self.stdout.write(json.dumps([_as_json(call) for call in found[:limit]], indent=2))
        else:
            self.stdout.write("\n".join(map(_as_text, found[:limit])) or "No calls were found.")
        if len(found) > limit:
            self.stderr.write("There are older calls. Raise --limit to see them.")


def _changes_to(reference: str) -> QuerySet[Change]:
    label, _, pk = (part.strip() for part in reference.partition(":"))
    if not pk:
        raise CommandError("--object takes a model and a primary key, such as shop.Product:7.")
    if not (find_model(label) or Change.objects.filter(model__iexact=label).exists()):
        raise CommandError(f"There is no model named {label!r}. Give it as app.Model.")
    return Change.objects.filter(finding.changes_to(label, pk))


def _as_json(call: ToolCall) -> JSON:
    return {
        "id": call.pk,
        "started_at": call.started_at.isoformat(),
        "tool": qualified(call.registry, call.tool),
        **{name: getattr(call, name) for name in _COPIED},
        "changes": changes_of(call),
    }


def _as_text(call: ToolCall) -> str:
    cells = [
        format_time(call.started_at),
        str(call),
        call.get_outcome_display(),
        call.username or "anonymous",
        call.client,
        call.detail,
    ]
    heading = printable("  ".join(map(str, filter(None, cells))))
    return "\n  ".join([heading, *as_lines(changes_of(call))])
