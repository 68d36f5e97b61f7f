"""Listing, deciding and cancelling the calls that wait for approval or run in the background."""

import json
import shutil
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import Any

from django.core.management.base import CommandError
from django.db.models import QuerySet

from mcp_tools.changes.data import RowChange, as_lines
from mcp_tools.management.actions.base import Actions, find_user, format_time
from mcp_tools.management.terminal import text_of
from mcp_tools.models import StoredCall
from mcp_tools.models.audit import Action
from mcp_tools.models.base import primary
from mcp_tools.models.stored import OPEN, Status
from mcp_tools.protocol import JSON
from mcp_tools.server.tasks import describe
from mcp_tools.stored import approvals, heartbeats, lifecycle, queue, recovery
from mcp_tools.stored.display import has_error_result, visible_json
from mcp_tools.text import visible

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
            self.stdout.write(json.dumps(list(map(_as_json, _reviews(calls))), indent=2))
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
            if has_error_result(call):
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
            "progress": heartbeats.progress_of(call),
            "message": call.message,
        }
        known = [f"{name}: {visible_json(value)}" for name, value in facts.items() if value != ""]
        lines.append(self._quoted(known))
        inputs = call.inputs
        lines += ["  Arguments:", self._quoted(visible_json(inputs["arguments"]).split("\n"))]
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
    return as_lines({"rows": review.mask(rows), "unlisted": [], "complete": True})


def _as_json(review: approvals.Review) -> JSON:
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
        "rehearsal": rehearsal and {**rehearsal.changes, "rows": rows, "mail": review.mail},
        "aimed_at": [] if rehearsal else rows,
        "edited_since": review.mask(review.edits),
        "permission": call.permission,
        "approver": call.approver,
        "progress": heartbeats.progress_of(call),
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
