"""What operators get to know of each tool call: a row, a log record and two signals."""

import logging
import math
import time
from datetime import timedelta
from functools import cached_property

from django.db import router
from django.db.models import Model
from django.utils import timezone
from pydantic_core import to_json

from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.redaction import Redaction, bounded, storable
from mcp_tools.conf import get_settings
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.transactions import Locked, writing
from mcp_tools.protocol import JSON
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.signals import tool_called, tool_finished
from mcp_tools.threads import pool as threads

logger = logging.getLogger("mcp_tools.calls")


class Record:
    """One attempt to call a tool. There is no entry if no tool has that name."""

    def __init__(self, caller: Caller, name: str, entry: Entry | None, arguments: JSON) -> None:
        self._caller, self._name, self._entry, self._arguments = caller, name, entry, arguments
        self._tool = entry.tool if entry else None
        self._started = time.monotonic()
        self._committed: ToolCall | None = None
        mode = get_settings().AUDIT
        self.is_stored = mode == "all" or (mode == "writes" and not (entry and entry.read_only))

    @property
    def blocks(self) -> bool:
        """Whether finish() needs a thread."""
        return self.is_stored or bool(tool_finished.receivers)

    @property
    def database(self) -> str:
        return router.db_for_write(ToolCall)

    def announce(self) -> None:
        if tool_called.receivers:
            arguments, context = self._redaction.arguments, self._caller.context()
            tool_called.send_robust(self._tool, context=context, arguments=arguments)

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
        row = self._committed if outcome == Outcome.OK else None
        if row is None:
            row = self._row(outcome, result, detail, reference)
            if self.is_stored:
                _save(row)
        _log(row)
        if tool_finished.receivers:
            tool_finished.send_robust(self._tool, context=self._caller.context(), call=row)

    @cached_property
    def _redaction(self) -> Redaction:
        offered = self._entry and self._entry.is_offered_on(LATEST)
        schema = self._tool.handler.contract.input_schema if self._tool and offered else {}
        return Redaction(self._arguments, schema)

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


def _save(row: ToolCall, *, can_wait: bool = False) -> None:
    try:
        with writing(ToolCall, math.inf if can_wait else 0):
            row.save(force_insert=True)
    except Locked:  # A slow tool has SQLite's write lock. That must not hold up every reply.
        threads.backlog().submit(_save, row, can_wait=True)
    except Exception:
        # The call is over. Reporting it as failed now would invite a second run.
        logger.exception("Could not write the audit row of a call to %r.", row.tool)


def _log(row: ToolCall) -> None:
    if logger.isEnabledFor(logging.INFO):
        fields = {name: getattr(row, name) for name in _LOGGED}
        logger.info(
            "%r called by %r: %s in %.1f ms",
            *(row.tool, row.username, row.outcome, row.duration_ms),
            extra={"mcp_call": fields},
        )


_LOGGED = (
    *("registry", "tool", "username", "token_name", "client", "revision"),
    *("outcome", "reference", "duration_ms", "result_size"),
)
