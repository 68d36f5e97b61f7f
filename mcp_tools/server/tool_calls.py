"""What a tool's run adds to a handler's: confirmation, a transaction and an audit record."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from mcp_tools.calls import failures, limits
from mcp_tools.calls.access import Gate
from mcp_tools.calls.answers import CONFIRMATION_KEY
from mcp_tools.calls.audit import Record
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.redaction import Redaction
from mcp_tools.declarations.questions import Pending, form_question
from mcp_tools.declarations.results import error_result
from mcp_tools.models.audit import Outcome
from mcp_tools.models.transactions import atomic
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InsufficientScope, InvalidParams, MCPError, quoted
from mcp_tools.protocol.headers import check_argument_headers
from mcp_tools.server.calls import Call
from mcp_tools.server.links import Link, Stop, Stopped
from mcp_tools.signals import tool_called


class _ErrorResult(Exception):
    """Carries an isError result out of the transaction, so that it rolls back."""

    def __init__(self, result: JSON) -> None:
        self.result = result


def call_tool(link: Link, name: str, arguments: JSON) -> Call | JSON:
    caller = link.caller
    tool = caller.registry.tools.get(name)
    entry = caller.catalog.entry(caller.registry, tool) if tool else None
    record = Record(caller, name, entry, arguments)
    if entry is None:
        record.finish(Outcome.INVALID, detail="There is no such tool.")
    elif refusal := Gate(caller).refusal(entry):
        record.finish(Outcome.DENIED, detail=refusal)
    elif not entry.is_offered_on(caller.revision):
        record.finish(Outcome.DENIED, detail="The tool is not offered on this revision.")
    else:
        return ToolRun(link, entry, arguments, record).admit()
    # The same words whatever the reason, so that a hidden tool cannot be told from a missing one.
    raise InvalidParams(f"Unknown tool: {quoted(name)}. List the tools to see those you can use.")


class ToolRun(Call):
    """Runs a tool, whose failures are results that the model can read."""

    def __init__(self, link: Link, entry: Entry, arguments: JSON, record: Record) -> None:
        super().__init__(link, entry.tool, arguments, entry.tool.handler.contract.tool_result)
        self.entry, self.tool, self.record = entry, entry.tool, record
        self._spent = False

    @property
    def read_only(self) -> bool:
        return self.entry.read_only

    @property
    def start_blocks(self) -> bool:
        return bool(self.link.dialogue.nonce or tool_called.receivers)

    @property
    def end_blocks(self) -> bool:
        return self._spent or self.record.blocks

    def check(self) -> None:
        self.caller.require_scope(write=not self.read_only)
        if self.caller.get_header and self.tool.mirrors:
            check_argument_headers(self.tool.mirrors, self.arguments, self.caller.get_header)
        super().check()
        # However many questions a call asks, it is one call.
        if self.entry.throttle and not self.link.dialogue.rounds:
            limits.throttle(self.entry.throttle, self.caller.identity, self.entry.label)

    def start(self) -> None:
        if self.link.dialogue.nonce and not self.tool.is_atomic:
            self.link.dialogue.spend()
            self._spent = True
        self.record.announce()

    def bind(self) -> Callable[[], Any]:
        handler = super().bind()
        if self.entry.confirm:  # After validation, so nobody confirms a call that cannot work.
            answer = self.link.ask(form_question(self._confirmation(), None), CONFIRMATION_KEY)
            if not answer.accepted:
                did = "declined" if answer.action == "decline" else "dismissed"
                raise failures.Declined(f"The user {did} the confirmation, so nothing was done.")
        return handler

    def invoke(self) -> JSON:
        if not self.tool.is_atomic:
            return super().invoke()
        with ExitStack() as stack:
            # Innermost, the default database commits first: no row claims a write that failed.
            for alias in (*self._other_databases(), DEFAULT_DB_ALIAS):
                stack.enter_context(self._transaction(alias))
            if self.link.dialogue.nonce:
                self.link.dialogue.spend()
            result = super().invoke()
            if transaction.get_rollback():
                raise transaction.TransactionManagementError(
                    "The tool returned, but its transaction is marked for rollback. Wrap a "
                    "query whose error you catch in transaction.atomic()."
                )
            self.record.save_in_transaction(result)
        return result

    def finish(self, value: Any) -> JSON:
        result = self.encode(value)
        if result.get("isError"):
            raise _ErrorResult(result)
        self.link.settle()
        return result

    def succeed(self, result: JSON) -> JSON:
        self.record.finish(Outcome.OK, result)
        return result

    def fail(self, error: BaseException) -> JSON:
        error = failures.sole_cause(error)
        if self.link.stopped or isinstance(error, Stopped | asyncio.CancelledError):
            self.record.finish(
                Outcome.CANCELLED, detail=(self.link.stopped or Stop.CANCELLED).value
            )
            raise Stopped
        if isinstance(error, Pending):
            # After any other failure it stays spent: with no transaction, the work may be done.
            if self._spent:
                self.link.dialogue.refund()
            self.record.finish(Outcome.ASKED)
            raise error
        if isinstance(error, MCPError):
            outcome = Outcome.DENIED if isinstance(error, InsufficientScope) else Outcome.INVALID
            self.record.finish(outcome, detail=error.message)
            raise error
        if isinstance(error, _ErrorResult):
            self.record.finish(Outcome.ERROR, error.result)
            return error.result
        failure = failures.explain(error, self.tool.name)
        result = error_result(failure.message)
        detail = type(error).__name__ if failure.reference else failure.message
        self.record.finish(failure.outcome, result, detail, failure.reference)
        return result

    @contextmanager
    def _transaction(self, alias: str) -> Iterator[None]:
        committed: list[bool] = []
        try:
            with atomic(alias, lambda: self.link.cancelled):
                transaction.on_commit(lambda: committed.append(True), alias)
                yield
        except Exception as error:
            if not committed:
                raise
            # A later on_commit() hook failed. The write stands, and an error would invite a second.
            failures.crash(error, self.tool.name)

    def _other_databases(self) -> list[str]:
        """Those that a view would have had a transaction on, and the audit log's."""
        aliases = {alias for alias, db in connections.settings.items() if db["ATOMIC_REQUESTS"]}
        if self.record.is_stored:
            aliases.add(self.record.database)
        return sorted(aliases - {DEFAULT_DB_ALIAS})

    def _confirmation(self) -> str:
        title = self.entry.overrides["title"] or self.tool.title or self.tool.name
        message = f"Run {title}?" if self.entry.confirm is True else str(self.entry.confirm)
        schema = self.tool.handler.contract.input_schema
        shown = Redaction(self.arguments, schema, by_name=False).arguments
        # As JSON, so that no argument can pose as another line of the question.
        arguments = json.dumps(shown, ensure_ascii=False, indent=2, sort_keys=True)
        return f"{message}\n\n{arguments}" if shown else message
