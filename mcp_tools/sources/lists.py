"""The caller's lists as a query reads them: which it may open, and under whose rules.

Opening one counts as a call of its tool, so it meets that tool's gate, confirmation and rate limit.
"""

import time
from collections.abc import Callable, Collection, Iterator
from datetime import datetime, tzinfo
from functools import cached_property
from typing import Any, TypeVar

from django.utils import timezone
from pydantic_core import from_json

from mcp_tools.calls import failures, invocation, limits
from mcp_tools.calls.access import Gate, recheck
from mcp_tools.calls.catalog import Catalog, Entry
from mcp_tools.calls.pipeline import RECHECK_AFTER
from mcp_tools.calls.secrets import CallMask
from mcp_tools.calls.state import CallState, Stopped
from mcp_tools.calls.unit import NO_EFFECT
from mcp_tools.conf import RUN_IN_SITE, get_settings
from mcp_tools.database import watcher
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.questions import form_question
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import MCPError, quoted
from mcp_tools.schemas.errors import MAX_NAMES, nearest_names, refuse
from mcp_tools.schemas.results import json_text
from mcp_tools.sources.sql import NARROW, Statement
from mcp_tools.sources.tables import (
    Failed,
    Listing,
    Source,
)
from mcp_tools.text import visible

T = TypeVar("T")

MAX_LOADING = 60  # Seconds.

_BELOW = " describe_data also gives the tables below each, which are named <table>__<part>."


def offered_lists(catalog: Catalog, registry: Registry) -> Iterator[tuple[str, Entry]]:
    """Those that may be tables, by name, whoever may use them."""
    for entry in catalog.entries(registry):
        if entry.read_only and getattr(entry.tool.handler, "table", None):
            yield entry.tool.name.removeprefix("list_").lower(), entry


def needing_approval(catalog: Catalog, registry: Registry, sql: Any) -> dict[str, Entry]:
    """The lists that some SQL seems to read, of those for which each call must be approved."""
    guarded = {name: each for name, each in offered_lists(catalog, registry) if each.approval}
    try:
        tables = Statement(sql).likely_tables if guarded and isinstance(sql, str) else set()
    except ToolError:
        return {}
    return {
        name: entry
        for name, entry in guarded.items()
        if any(table == name or table.startswith(f"{name}__") for table in tables)
    }


def source_of(entry: Entry) -> Source:
    source: Source = entry.tool.handler.table  # type: ignore[attr-defined]
    return source


def is_free(entry: Entry) -> bool:
    """Whether calling it asks nobody, and uses nothing up."""
    return not (entry.confirm or entry.approval or entry.throttle)


class Lists:
    """The caller's lists, and their other reads, for the length of one call. It is a Reader."""

    def __init__(
        self, state: CallState, filters: dict[str, JSON], approved: Collection[str] = ()
    ) -> None:
        self.state, self.caller, self._gate = state, state.caller, Gate(state.caller)
        self.filters = {name.lower(): arguments for name, arguments in filters.items()}
        self.may_stream = set(get_settings().CALL_MIDDLEWARE) <= {RUN_IN_SITE}
        self._offered = dict(offered_lists(self.caller.catalog, self.caller.registry))
        self._approved = approved
        self._used: dict[Tool, Entry] = {}
        self._deadline = time.monotonic() + MAX_LOADING

    @cached_property
    def zone(self) -> tzinfo:
        """The one that the site gives this user."""
        return self.caller.in_site(timezone.get_current_timezone)

    @cached_property
    def now(self) -> datetime:
        return datetime.now(self.zone)

    @cached_property
    def usable(self) -> dict[str, Entry]:
        return {name: each for name, each in self._offered.items() if self._may_use(each)}

    def owner_of(self, table: str) -> str | None:
        """The list that is this table, or that it would be below."""
        name = table.lower()
        while name and not (name in self._offered and self._may_use(self._offered[name])):
            name = name.rpartition("__")[0]
        return name or None

    def unknown_table(self, name: str, others: list[str]) -> ToolError:
        """The same words for a hidden table as for a missing one."""
        names = list(dict.fromkeys([*self.usable, *others]))
        return ToolError(f"There is no table {quoted(name)}. {valid_names(name, names)}{_BELOW}")

    def open(self, name: str, purpose: str) -> Listing:
        """It counts as one call of the list."""
        entry, arguments = self._offered[name], self.filters.get(name, {})
        tool = entry.tool
        if entry.approval and name not in self._approved:
            raise ToolError(
                f"Each read of {name} needs approval. Name it after FROM, in query_data."
            )
        if entry.confirm:
            self._confirm(entry, purpose)
        if entry.throttle:
            self._throttle(entry)
        self._use(entry)
        try:
            return source_of(entry).open(self, tool, arguments)
        except Failed as error:
            hint = f" Its arguments go in filters[{name!r}]." if error.is_invalid else ""
            error.args = (f"The table {name} is {tool.name}.{hint} That gave:\n{error}",)
            raise

    @property
    def tools_used(self) -> list[str]:
        return [tool.name for tool in self._used]

    def check_filters(self, opened: Any) -> None:
        if unused := [name for name in self.filters if name not in opened]:
            valid = ", ".join(opened) or "none"
            raise refuse(
                [f"filters: {quoted(unused[0])} is no list read here. Those are: {valid}."]
            )

    def recheck(self) -> None:
        if timezone.now() - self.caller.checked_at > RECHECK_AFTER:
            for entry in self._used.values():
                recheck(self.caller, entry, NO_EFFECT)

    def keep_going(self) -> None:
        if self.state.cancelled:
            raise Stopped
        if time.monotonic() > self._deadline:
            raise ToolError(f"Reading the rows took over {MAX_LOADING} seconds. {NARROW}")

    def mask(self) -> CallMask:
        return CallMask(self.caller.request.user, self.caller.auth)

    def find(self, matches: Callable[[Any], bool]) -> Tool | None:
        for entry in self.caller.catalog.entries(self.caller.registry):
            is_read = matches(entry.tool.handler) and entry.read_only
            if is_read and is_free(entry) and self._may_use(entry):
                self._use(entry)
                return entry.tool
        return None

    def call(self, tool: Tool, arguments: JSON) -> Any:
        contract = tool.handler.contract

        def work(context: Context) -> JSON:
            bound = contract.bind(arguments, context)
            result = invocation.run(self.state, tool, context, bound)
            return self._mask.result(result, contract.output_schema)

        result = self.run(tool, work)
        text = result["content"][0].get("text", "") if result["content"] else ""
        if result.get("isError"):
            raise Failed(text, is_refusal=True)
        try:
            return from_json(text)
        except ValueError:
            raise Failed("Its result is not data.", is_refusal=True) from None

    def view(self, tool: Tool, arguments: JSON) -> JSON | None:
        try:
            record = self.call(tool, arguments)
        except Failed as error:
            if error.is_refusal:
                return None
            raise
        return record if isinstance(record, dict) else None

    def masked(self, data: Any) -> Any:
        return self._mask.data(data)

    def run(self, tool: Tool, work: Callable[[Context], T]) -> T:
        self.keep_going()
        self._mask = mask = self.mask()

        def with_context() -> T:
            return work(self.caller.context(self.state))

        try:
            with mask:
                has_own = tool.handler.has_own_request
                return with_context() if has_own else self.caller.in_site(with_context)
        except (Failed, MCPError):
            raise
        except Exception as error:
            failure, status = failures.explain(error, tool.name), getattr(error, "status_code", 0)
            may_pass = isinstance(error, limits.Limited) or status == 429 or status >= 500
            raise Failed(
                mask.text(failure.message),
                is_refusal=not (may_pass or failure.reference),
                is_invalid=failure.outcome == Outcome.INVALID,
            ) from None

    def _may_use(self, entry: Entry) -> bool:
        return not self._gate.refusal(entry)

    def _use(self, entry: Entry) -> None:
        self._used[entry.tool] = entry

    def _confirm(self, entry: Entry, purpose: str) -> None:
        title = entry.overrides["title"] or entry.tool.title or entry.tool.name
        message = f"Run {title}?" if entry.confirm is True else str(entry.confirm)
        # As JSON, so that nothing in it can pose as another line of the question.
        detail = visible(json_text({"for": purpose, "filters": self.filters}))
        question = form_question(f"{message}\n\nAll of its rows would be read.\n{detail}", None)
        if not self.state.ask(question, None).accepted:
            raise failures.Declined("The user did not confirm, so nothing was read.")

    def _throttle(self, entry: Entry) -> None:
        def give_up() -> bool:
            return self.state.cancelled

        # A call that asks a question runs again from the top, and counts once.
        once, lifetime = f"{self.state.answers.id} {entry.label}", get_settings().ASK_TIMEOUT
        with watcher.only():
            if limits.is_first_use(once, lifetime, give_up):
                limits.throttle_tool(entry.throttle, self.caller.identity, entry.label, give_up)


def valid_names(wrong: str, names: list[str]) -> str:
    nearest = nearest_names(wrong, names)
    if len(names) <= (MAX_NAMES if nearest else 3 * MAX_NAMES):  # A longer list may save a call.
        return f"Valid ones: {', '.join(names) or 'none'}."
    return nearest or f"describe_data gives the {len(names):,} valid ones."
