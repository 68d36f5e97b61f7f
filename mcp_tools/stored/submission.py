"""The request's part of a call that may be deferred: every check, and then a row, not a run."""

import json
from collections.abc import Callable
from contextlib import suppress

from django.core.exceptions import PermissionDenied
from django.db import router

from mcp_tools.calls import transactions
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.redaction import Redaction, storable
from mcp_tools.calls.state import Deferred
from mcp_tools.conf import get_settings
from mcp_tools.models import StoredCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.base import primary
from mcp_tools.models.stored import OPEN, Status
from mcp_tools.protocol import JSON, numbers
from mcp_tools.protocol.tasks import require_tasks
from mcp_tools.stored import approvals, callers, lifecycle, queue, recovery, reviews
from mcp_tools.stored.fingerprints import fingerprint
from mcp_tools.stored.runs import RunInSite


class Submission(RunInSite):
    def __init__(self, run: ToolRun, reply: Callable[[StoredCall], JSON]) -> None:
        """It takes the place of `run`. `reply` gives the result, if the call is stored."""
        super().__init__(run.state, run.entry, run.arguments)
        self._reply = reply

    def run(self) -> JSON:
        with suppress(Deferred):
            return super().run()  # It failed, or it had no need to wait.
        try:
            call = self._store()
        except BaseException as error:
            return self.fail(error)
        return self._reply(call)

    def authorize(self) -> None:
        super().authorize()
        if self.tool.background == "required":
            require_tasks(self.caller.revision, self.caller.client)

    def _store(self) -> StoredCall:
        recovery.sweep_now_and_then()
        _check_room(self.caller)
        call, answers = self._row(), self.state.answers
        databases = transactions.databases(self.record.is_stored)
        with self.record.recording(), transactions.atomic(databases, self.state, self.name):
            if answers.is_replayable and not self.has_spent:
                answers.spend()
            call.save(force_insert=True)
            self.state.settle()
            self.record.save_in_transaction({}, Outcome.WAITING)
            if call.status == Status.QUEUED:
                queue.enqueue(call.pk)
            else:
                approvals.announce(call)
        self.record.finish(Outcome.WAITING)
        return call

    def _row(self) -> StoredCall:
        caller, entry, user = self.caller, self.entry, self.caller.request.user
        status = Status.AWAITING_APPROVAL if entry.approval else Status.QUEUED
        masked = Redaction(self.arguments, entry.secrets).arguments
        credential = caller.token or getattr(caller.auth, "application", None) or ""
        return StoredCall(
            id=self.state.answers.id,
            registry=caller.registry.key,
            tool=self.name,
            fingerprint=fingerprint(self.tool),
            read_only=entry.read_only,
            is_repeatable=_is_repeatable(entry),
            has_run=self.has_run,
            user_id=caller.user_id,
            identity=storable(caller.identity, 100),
            username=storable(str(user.get_username()), 255) if user.is_authenticated else "",
            token_name=storable(str(credential), 255),
            client=storable(caller.client.name, 200),
            masked_arguments=json.dumps(numbers.with_digits(masked)),
            caller=callers.dump(caller),
            arguments=numbers.encode(self.arguments),
            answers=json.dumps(numbers.with_digits(self.state.answers.dump())),
            permission=entry.approval,
            review=reviews.dump(self) if entry.approval else "",
            rehearsal=json.dumps(self.shown) if self.shown else "",
            status=status,
            expires_at=lifecycle.deadline(status),
        )


def _check_room(caller: Caller) -> None:
    limit = get_settings().MAX_STORED_CALLS_PER_USER
    calls = primary(StoredCall).filter(status__in=OPEN, identity=storable(caller.identity, 100))
    if limit is None or calls.count() < limit:
        return
    recovery.sweep(calls)
    if (count := calls.count()) >= limit:
        raise PermissionDenied(
            f"You already have {count} calls that are waiting or running, which is the limit. "
            "Wait for one to end, or cancel one."
        )


def _is_repeatable(entry: Entry) -> bool:
    """Whether it writes nothing, or only in the very transaction that stores its result."""
    if entry.tool.read_only:
        return True
    only = [router.db_for_write(StoredCall)]
    return entry.is_atomic and transactions.configured() == only
