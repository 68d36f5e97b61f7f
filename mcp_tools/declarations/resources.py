"""Resources and prompts, and the suggestions for their arguments."""

import base64
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import EnumType
from functools import cached_property
from itertools import islice
from typing import Any

from django.db.models import QuerySet

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.functions import Function
from mcp_tools.declarations.handlers import blame
from mcp_tools.declarations.tools import Declaration
from mcp_tools.files import ReturnedFile
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.protocol.schemas import branches, choices_of
from mcp_tools.protocol.uris import URITemplate
from mcp_tools.schemas.results import as_text, content_block, json_text, wire, within_limit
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Prompt(Completable):
    def definition(self) -> JSON:
        required = self.handler.contract.input_schema.get("required", ())
        arguments = []
        for name, schema in self.arguments.items():
            argument = {"name": name, "required": name in required}
            if "description" in schema:
                argument["description"] = schema["description"]
            arguments.append(argument)
        return {**super().definition(), "arguments": arguments}

    def result(self, value: Any) -> JSON:
        if isinstance(value, wire_types.GetPromptResult):
            return wire(value)
        items = value if isinstance(value, list | tuple) else [value]
        return {"messages": [_message(item) for item in items]}


def _message(item: Any) -> JSON:
    if isinstance(item, dict) and item.keys() == {"role", "content"}:
        content = item["content"]
        block = content if isinstance(content, dict) else content_block(content)
        item = wire_types.PromptMessage.model_validate({**item, "content": block})
    if isinstance(item, wire_types.PromptMessage):
        return {"role": item.role, "content": content_block(item.content)}
    return {"role": "user", "content": content_block(item)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Resource(Completable):
    uri: str
    mime_type: str = ""

    def prepare(self) -> None:
        super().prepare()
        required = set(self.handler.contract.input_schema.get("required", ()))
        with blame(self.handler.location):
            if unknown := set(self.template.names) - self.arguments.keys():
                raise ValueError(f"the URI has the variable {min(unknown)!r}. Add that parameter.")
            if missing := required - set(self.template.path_names):
                raise ValueError(
                    f"parameter {min(missing)!r} is not in the URI's path. Add {{{min(missing)}}} "
                    "to the path, or give the parameter a default."
                )

    @cached_property
    def template(self) -> URITemplate:
        with blame(self.handler.location):
            return URITemplate(self.uri)

    def definition(self) -> JSON:
        definition = super().definition()
        if not self.description and self.handler.contract.docstring:
            # A resource lists no parameters for their descriptions to go to.
            definition["description"] = self.handler.contract.docstring
        definition["uriTemplate" if self.template.names else "uri"] = self.uri
        return {**definition, "mimeType": self.mime_type} if self.mime_type else definition

    def result(self, value: Any, uri: str) -> JSON:
        if isinstance(value, wire_types.ReadResourceResult):
            return wire(value)
        if isinstance(value, ReturnedFile):
            content: JSON = value.contents()
            kind = content.pop("mimeType")
        elif isinstance(value, bytes | bytearray | memoryview):
            kind, content = "application/octet-stream", {"blob": base64.b64encode(value).decode()}
        elif (text := as_text(value)) is not None:
            kind, content = "text/plain", {"text": within_limit(text)}
        else:
            text = json_text(self.handler.contract.returns.data(value))
            kind, content = "application/json", {"text": within_limit(text)}
        if meta := self.definition().get("_meta"):
            content["_meta"] = meta
        return {"contents": [{"uri": uri, "mimeType": self.mime_type or kind, **content}]}
