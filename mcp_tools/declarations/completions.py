"""Suggestions for the arguments of prompts and resource templates."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import EnumType
from functools import cached_property
from itertools import islice
from typing import Any

from django.db.models import QuerySet

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Function, blame
from mcp_tools.declarations.tools import Declaration
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, choices_of
from mcp_tools.threads.coroutines import wait_for

MAX_SUGGESTIONS = 100  # The specification's limit.

# Values to filter by prefix, or a function of (ctx, text typed so far, other arguments).
Completer = Iterable[Any] | Callable[[Context, str, JSON], Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Completable(Declaration):
    handler: Function
    complete: Mapping[str, Completer] = field(default_factory=dict)

    def prepare(self) -> None:
        arguments = self.arguments
        with blame(self.handler.location):
            if unknown := self.complete.keys() - arguments.keys():
                raise ValueError(f"complete= names {min(unknown)!r}, which is not an argument.")

    @property
    def arguments(self) -> dict[str, JSON]:
        return dict(self.handler.contract.input_schema["properties"])

    def suggest(self, argument: str, typed: str, others: JSON, context: Context) -> JSON:
        completer = self._completers[argument]
        if callable(completer):
            values = completer(context, typed, others)
            if inspect.isawaitable(values):
                values = wait_for(values)
            if isinstance(values, QuerySet):
                values = values[: MAX_SUGGESTIONS + 1]
        else:
            if isinstance(completer, QuerySet):
                completer = completer.all()  # Or its first rows would be cached for good.
            values = (v for v in completer if str(v).casefold().startswith(typed.casefold()))
        found = [str(value) for value in islice(values, MAX_SUGGESTIONS + 1)]
        return {"values": found[:MAX_SUGGESTIONS], "hasMore": len(found) > MAX_SUGGESTIONS}

    @cached_property
    def _completers(self) -> dict[str, Completer]:
        return {name: self._completer_for(name) for name in self.arguments}

    def _completer_for(self, argument: str) -> Completer:
        given = self.complete.get(argument)
        if given is None:
            options = branches(self.arguments[argument], self.handler.contract.input_schema)
            return [each for option in options for each in choices_of(option) if each is not None]
        if isinstance(given, EnumType):
            return [member.value for member in given]  # type: ignore[var-annotated]
        return list(given) if isinstance(given, Iterator) else given
