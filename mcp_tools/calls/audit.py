"""What operators get to know of each tool call: a row, a log record and two signals."""

import logging
import threading
import time
from datetime import timedelta
from functools import cached_property

from django.db import connections, router
from django.db.models import Model
from django.utils import timezone
from pydantic_core import to_json

from mcp_tools.calls import limits
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.redaction import Redaction, SecretMap, bounded, storable
from mcp_tools.calls.state import CallState
from mcp_tools.conf import get_settings
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.base import is_in_a_test
from mcp_tools.models.sqlite import insert_without_waiting
from mcp_tools.protocol import JSON
from mcp_tools.signals import tool_called, tool_finished
from mcp_tools.threads import pool

REFUSALS_PER_MINUTE = 60

_LOGGED = [
    "registry",
    "tool",
    "username",
    "token_name",
    "client",
    "revision",
    "outcome",
    "reference",
    "duration_ms",
    "result_size",
]

logger = logging.getLogger("mcp_tools.calls")


class Record:
    """One attempt to call a tool. There is no entry if no tool has that name."""

    def __init__(self, state: CallState, name: str, entry: Entry | None, arguments: JSON) -> None:
        self._answers, self._caller = state.answers, state.caller
        self._name, self._entry, self._arguments = name, entry, arguments
        self._tool = entry.tool if entry else None
        self._started = time.monotonic()
        self._committed: ToolCall | None = None
        self._ending = threading.Lock()  # Never released: whoever takes it writes the one row.
        mode = get_settings().AUDIT
        self.is_stored = mode == "all" or (mode == "writes" and not (entry and entry.read_only))
        self.is_admitted = False  # Whether it got past the gate and the limits.
        database = router.db_for_write(ToolCall)
        self._is_nested = self.is_stored and connections[database].in_atomic_block
        self._is_in_a_test = self._is_nested and is_in_a_test(database)
        self.blocks = self.is_stored or bool(tool_finished.receivers)  # So finish() needs a thread.

    def announce(self) -> None:
        tool_called.send_robust(
            self._tool,
            call_id=self._answers.id,
            context=self._caller.context(),
            arguments=self._redaction.arguments,
        )

    def save_in_transaction(self, result: JSON) -> None:
        """Write a success's row beside the tool's own writes, so that both commit or neither."""
        if self.is_stored:
            self._committed = self._row(Outcome.OK, result)
            self._committed.save(force_insert=True)

    def finish(
        self, outcome: Outcome, result: JSON | None = None, detail: str = "", reference: str = ""
    ) -> None:
        if not (self.blocks or logger.isEnabledFor(logging.INFO)):
            return
        if not self._ending.acquire(blocking=False):
            return
        row = self._committed if outcome == Outcome.OK else None
        if row is None:
            row = self._row(outcome, result, detail, reference)
            if self.is_stored and (self.is_admitted or self._has_room_for_refusal(row)):
                self._store(row)
        if logger.isEnabledFor(logging.INFO):
            self._log(row)
        if tool_finished.receivers:
            context = self._caller.context()
            tool_finished.send_robust(
                self._tool, call_id=self._answers.id, context=context, call=row
            )

    def abandon(self, detail: str) -> None:
        """From another thread: end the record of a handler that may never return."""
        if not self._is_in_a_test:  # No other thread can write in a test's transaction.
            self.finish(Outcome.CANCELLED, detail=detail)

    def _store(self, row: ToolCall) -> None:
        """It never raises. The call is over, and to fail it now would invite a second run."""
        if self._is_nested and not self._is_in_a_test and row.outcome == Outcome.CANCELLED:
            # A transaction of the site's middleware, which rolls back if the client has left.
            pool.shared().submit(insert_without_waiting, row)
        else:
            insert_without_waiting(row)

    def _has_room_for_refusal(self, row: ToolCall) -> bool:
        """No rate limit holds refusals back, so this keeps them from filling the table."""
        count = limits.count_refusal(self._caller.identity)
        if count == REFUSALS_PER_MINUTE:
            row.detail += " Further refusals of this caller in this minute are only logged."
        return count is not None and count <= REFUSALS_PER_MINUTE

    @cached_property
    def _redaction(self) -> Redaction:
        return Redaction(self._arguments, self._entry.secrets if self._entry else SecretMap({}))

    def _row(
        self, outcome: Outcome, result: JSON | None, detail: str = "", reference: str = ""
    ) -> ToolCall:
        caller, user = self._caller, self._caller.request.user
        elapsed = time.monotonic() - self._started
        credential = caller.token or getattr(caller.auth, "application", None) or ""
        return ToolCall(
            started_at=timezone.now() - timedelta(seconds=elapsed),
            registry=caller.registry.key,
            tool=storable(self._name, 200),
            user_id=user.pk if isinstance(user, Model) else None,
            username=storable(str(user.get_username()), 255) if user.is_authenticated else "",
            token_id=caller.token.pk if caller.token else None,
            token_name=storable(str(credential), 255),
            client=storable(caller.client.name, 200),
            revision=caller.revision.name,
            arguments=bounded(self._redaction.arguments),
            outcome=outcome,
            detail=storable(self._redaction.scrub(detail)) if detail else "",
            reference=reference,
            duration_ms=round(elapsed * 1000, 2),
            result_size=len(to_json(result)) if result else 0,
        )

    def _log(self, row: ToolCall) -> None:
        fields = {name: getattr(row, name) for name in _LOGGED}
        logger.info(
            "%r called by %r: %s in %.1f ms",
            row.tool,
            row.username,
            row.outcome,
            row.duration_ms,
            extra={"mcp_call": {"call_id": self._answers.id, **fields}},
        )
