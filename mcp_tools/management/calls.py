"""Reading the audit log, and listing, deciding and cancelling the calls that are stored."""

import json
import shutil
import unicodedata
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from typing import Any

from django.core.management.base import CommandError
from django.db.models import Prefetch, QuerySet, prefetch_related_objects

from mcp_tools.calls import links, uploads
from mcp_tools.calls.rounds import end_unanswered
from mcp_tools.changes import finding
from mcp_tools.changes.data import RowChange, as_lines, find_model, row_lines
from mcp_tools.changes.log import changes_of
from mcp_tools.database.rows import primary
from mcp_tools.database.search import MAX_TERMS, search_terms
from mcp_tools.management.base import Actions, find_user, format_time, text_of
from mcp_tools.models import StoredCall, ToolCall
from mcp_tools.models.audit import Action, Change
from mcp_tools.models.stored import OPEN, Status
from mcp_tools.models.tool_settings import qualified
from mcp_tools.protocol import JSON
from mcp_tools.server.tasks import describe
from mcp_tools.stored import approvals, lifecycle, queue, recovery
from mcp_tools.text import visible, visible_json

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
        add_filters(calls)
        calls.add_argument("--limit", type=int, default=20, help="How many (default: 20).")
        calls.add_argument("--json", action="store_true")

    def handle_calls(self, search: list[str], tool: str | None, limit: int, **options: Any) -> None:
        """List the latest calls, with what each changed."""
        if not 0 < limit <= 10_000:
            raise CommandError("--limit takes a number from 1 to 10000.")
        end_unanswered()
        calls = every = chosen_calls({**options, "tool": tool, "object": None})
        changes: QuerySet[Change] = Change.objects.all()
        if options["object"] is not None:
            changes = _changes_to(options["object"])
            calls = calls.filter(pk__in=changes.values("call"))
        text, in_arguments = search_text(search), bool(tool)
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


FILTERS = {
    "object": ("app.Model:PK", "Only what changed this object."),
    "model": ("app.Model", "Only what changed a row of this model."),
    "tool": ("NAME", "Only this tool's calls."),
    "token": ("TOKEN", "Only those of this token or OAuth client, by its name or a token's id."),
    "caller": ("USERNAME", "Only this user's calls."),
    "since": ("TIME", "Only from then on, as in 14:00 or '2026-03-02 14:00'."),
    "until": ("TIME", "Only before then."),
}


def add_filters(parser: Any) -> None:
    for name, (metavar, help) in FILTERS.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=help)


def chosen_calls(options: dict[str, Any]) -> QuerySet[ToolCall]:
    """By FILTERS, newest first. An empty one, as from an unset variable, must not choose all."""
    given = {name: options[name].strip() for name in FILTERS if options[name] is not None}
    if empty := [name for name, value in given.items() if not value and name != "object"]:
        raise CommandError(f"--{empty[0]} is empty.")
    calls: QuerySet[ToolCall] = ToolCall.objects.order_by("-started_at", "-pk")
    if "object" in given:
        calls = calls.filter(pk__in=_changes_to(given["object"]).values("call"))
    if "model" in given:
        calls = calls.filter(finding.of_model(_known_model(given["model"])))
    if "tool" in given:
        calls = calls.filter(finding.of_tool(given["tool"]))
    if "caller" in given:
        calls = calls.filter(username=given["caller"])
    for name, lookup in (("since", "started_at__gte"), ("until", "started_at__lt")):
        if name in given:
            if (moment := finding.moment_in(given[name])) is None:
                raise CommandError(f"--{name} takes a time, such as 14:00 or '2026-03-02 14:00'.")
            calls = calls.filter(**{lookup: moment})
    return _of_token(calls, given["token"]) if "token" in given else calls


def search_text(words: list[str], *, as_phrases: bool = True) -> str:
    # The shell has taken the quotes off a phrase.
    text = " ".join(f'"{each}"' if as_phrases and '"' not in each else each for each in words)
    if len(search_terms(text)) > MAX_TERMS:
        raise CommandError(f"A search takes up to {MAX_TERMS} words or phrases.")
    return text.strip()


def _of_token(calls: QuerySet[ToolCall], text: str) -> QuerySet[ToolCall]:
    """A name has to mean one token, or an undo would reach someone else's "laptop"."""
    if text.isdecimal() and len(text) < 19:
        return calls.filter(token=int(text))
    calls = calls.filter(token_name=text)
    holders = list(calls.order_by("username", "token").values_list("username", "token").distinct())
    if len(holders) > 1:
        listed = ", ".join(f"{name}'s (id {key})" if key else f"{name}'s" for name, key in holders)
        raise CommandError(visible(f"Several have that name: {listed}. Give an id, or --caller."))
    return calls


def _known_model(label: str) -> str:
    if not (find_model(label) or ToolCall.objects.filter(changes__model__iexact=label).exists()):
        raise CommandError(f"There is no model named {label!r}. Give it as app.Model.")
    return label


def _changes_to(reference: str) -> QuerySet[Change]:
    label, _, pk = (part.strip() for part in reference.partition(":"))
    if not pk:
        raise CommandError("--object takes a model and a primary key, such as shop.Product:7.")
    return Change.objects.filter(finding.changes_to(_known_model(label), pk))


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


MARGIN = "  | "  # Before each line that an agent or a tool wrote.


class StoredCallActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        pending = self.add(parsers, "pending")
        pending.add_argument(
            "--running", action="store_true", help="Also the calls that are queued or running."
        )
        pending.add_argument("--json", action="store_true")
        approve, reject = self.add(parsers, "approve", "id"), self.add(parsers, "reject", "id")
        for decision in (approve, reject):
            decision.add_argument("--user", required=True, help="The username of who decides.")
            decision.add_argument(
                "--if-version",
                type=int,
                metavar="N",
                help="Only if the call is still as 'mcp pending' showed it, with this version.",
            )
        reject.add_argument("--reason", default="", help="The agent gets this.")
        self.add(parsers, "cancel", "id")

    def handle_pending(self, running: bool, **options: Any) -> None:
        """List the calls that await approval, oldest first."""
        calls = approvals.pending()
        if running:
            recovery.sweep()
            calls = primary(StoredCall).filter(status__in=OPEN).order_by("created_at")
        if options["json"]:
            self.stdout.write(json.dumps(list(map(_review_as_json, _reviews(calls))), indent=2))
            return
        nothing = "No call is waiting or running." if running else "No call awaits approval."
        self.stdout.write("\n\n".join(map(self._as_text, _reviews(calls))) or nothing)

    def handle_approve(self, id: str, user: str, if_version: int | None, **options: Any) -> None:
        """Approve someone else's call. With no task backend, it runs in this command."""
        try:
            call = approvals.approve(id.strip(), find_user(user), if_version)
        except approvals.CannotDecide as refusal:
            raise CommandError(str(refusal)) from None
        self.stdout.write(f"Approved {call}.")
        if queue.has_backend():
            self.stdout.write("It is queued for a worker.")
            return
        queue.drain()
        self._report(primary(StoredCall).get(pk=call.pk))

    def handle_reject(self, id: str, user: str, reason: str, **options: Any) -> None:
        """Reject someone else's call."""
        try:
            call = approvals.reject(id.strip(), find_user(user), reason, options["if_version"])
        except approvals.CannotDecide as refusal:
            raise CommandError(str(refusal)) from None
        self.stdout.write(f"Rejected {call}.")

    def handle_cancel(self, id: str, **options: Any) -> None:
        """Cancel a call that is waiting or running."""
        if (call := recovery.find(id.strip())) is None:
            raise CommandError(f"There is no call with the id {id!r}. See 'mcp pending --running'.")
        call = lifecycle.cancel(call, "The site's staff cancelled the call.")
        if call.status != Status.CANCELLED:
            raise CommandError(f"The call had already ended. Its status is {call.status}.")
        self.stdout.write(visible(call.message))

    def _report(self, call: StoredCall) -> None:
        if call.status == Status.FINISHED and not call.result:  # Another SECRET_KEY sealed it.
            self.stdout.write("The call finished.")
        elif call.status == Status.FINISHED:
            result = self._quoted(text_of(json.loads(call.result)).split("\n"))
            if call.has_error_result:
                raise CommandError(f"The call ran, and the tool returned an error:\n{result}")
            self.stdout.write(f"The call finished:\n{result}")
        elif call.is_open:
            self.stdout.write(visible(describe(call)))
        else:
            raise CommandError(f"The call did not finish:\n{self._quoted([call.message])}")

    def _as_text(self, review: approvals.Review) -> str:
        call = review.call
        lines = [
            f"{call.pk}  {call.label}  {call.get_status_display()} (version {call.version})",
            f"  Asked at {format_time(call.created_at)}",
        ]
        if call.status == Status.AWAITING_APPROVAL and call.expires_at:
            lines.append(f"  Needs {call.permission} by {format_time(call.expires_at)}")
        facts = {
            "user": call.username or None,
            "client": call.client,
            "token": call.token_name,
            "approver": call.approver,
            "progress": recovery.progress_of(call),
            "message": call.message,
        }
        known = [f"{name}: {visible_json(value)}" for name, value in facts.items() if value != ""]
        lines.append(self._quoted(known))
        inputs = call.inputs
        lines += ["  Arguments:", self._quoted(visible_json(inputs["arguments"]).split("\n"))]
        for file in _uploads_of(call):
            about = [f"{visible_json(file['name'])}, of {file['size']:,} bytes"]
            about += [f"SHA-256 {file['sha256']}", f"Kept at {file['path']}"]
            lines += [f"  {file['upload']} is:", self._quoted(about)]
        if inputs["answers"]:
            lines += ["  Answers:", self._quoted(visible_json(inputs["answers"]).split("\n"))]
        if review.rehearsal:
            changes = as_lines({**review.rehearsal.changes, "rows": review.mask(review.rows)})
            lines += ["  It would change:", self._quoted(changes or ["Nothing."])]
        elif review.rows:
            aimed = [
                line.removeprefix(f"{Action.UPDATED.label} ")
                for line in _lines(review, review.rows)
            ]
            lines += ["  It is aimed at:", self._quoted(aimed)]
        for message in review.mail:
            lines += ["  It would send:", self._quoted(visible_json(message).split("\n"))]
        if review.edits:
            stale = "  STALE. If approved, it waits again. Since it was asked (then → now):"
            lines += [stale, self._quoted(_lines(review, review.edits))]
        return "\n".join(lines)

    def _quoted(self, lines: list[str]) -> str:
        parts = list(map(visible, lines))
        if self.stdout.isatty():  # A terminal's wrapping would leave lines with no margin.
            width = shutil.get_terminal_size().columns - len(MARGIN)
            parts = [part for line in parts for part in _wrap(line, width)]
        return "\n".join(MARGIN + part for part in parts)


def _reviews(calls: QuerySet[StoredCall]) -> Iterator[approvals.Review]:
    remaining = calls.iterator(approvals.BATCH_SIZE)
    while batch := list(islice(remaining, approvals.BATCH_SIZE)):
        yield from approvals.Review.of(*batch)


def _lines(review: approvals.Review, rows: list[RowChange]) -> list[str]:
    return row_lines(review.mask(rows))


def _uploads_of(call: StoredCall) -> list[JSON]:
    return [
        {"upload": row.pk, **uploads.receipt(row), "path": links.location_of(row)}
        for row in uploads.held_by(call)
    ]


def _review_as_json(review: approvals.Review) -> JSON:
    call, rehearsal, rows = review.call, review.rehearsal, review.mask(review.rows)
    return {
        "id": call.pk,
        "tool": call.label,
        "status": call.status,
        "version": call.version,
        "username": call.username,
        "client": call.client,
        "token_name": call.token_name,
        **call.inputs,
        "uploads": _uploads_of(call),
        "rehearsal": rehearsal and {**rehearsal.changes, "rows": rows, "mail": review.mail},
        "aimed_at": [] if rehearsal else rows,
        "edited_since": review.mask(review.edits),
        "permission": call.permission,
        "approver": call.approver,
        "progress": recovery.progress_of(call),
        "message": call.message,
        "created_at": call.created_at.isoformat(),
        "expires_at": call.expires_at and call.expires_at.isoformat(),
    }


def _wrap(line: str, width: int) -> Iterator[str]:
    """Unlike textwrap, it counts the characters that take two columns, and drops no space."""
    start = used = 0
    for index, character in enumerate(line):
        columns = 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        if used + columns > width:
            yield line[start:index]
            start, used = index, 0
        used += columns
    yield line[start:]
