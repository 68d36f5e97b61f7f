"""An action as a tool: flat arguments in, and the viewset's response out."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from django.db import connections
from django.utils.datastructures import MultiValueDictKeyError
from rest_framework.fields import HiddenField

from mcp_tools.calls import effects
from mcp_tools.conf import get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound
from mcp_tools.drf.actions import WRITES, Action
from mcp_tools.drf.arguments import NamedValues
from mcp_tools.drf.authentication import credential
from mcp_tools.drf.descriptions import Description, output_schema
from mcp_tools.drf.dispatch import Refusal, Send, result_of
from mcp_tools.drf.fake_views import described_view, make_view
from mcp_tools.drf.layout import Layout
from mcp_tools.drf.openapi import inspecting
from mcp_tools.drf.queries import BLANK, SINGLE, is_blank
from mcp_tools.drf.requests import Payload
from mcp_tools.drf.rows import targets_of
from mcp_tools.drf.secrets import refuse_masks
from mcp_tools.drf.wording import description_of
from mcp_tools.protocol import JSON
from mcp_tools.schemas.arguments import Tidier
from mcp_tools.schemas.choices import Related
from mcp_tools.schemas.errors import refuse, unknown_argument
from mcp_tools.schemas.json_schema import raw_validator


class ActionContract:
    def __init__(
        self, action: Action, send: Send, related: Callable[[Context, str, Any], Related]
    ) -> None:
        self._action, self._send, self._related = action, send, related
        path = "/".join(f"{{{name}}}" for name in action.variables)
        try:
            view, has_queried = _view_to_describe(action)
            with inspecting(view, action.method, path) as inspector:
                inspector.has_live_choices, inspector.takes_names = has_queried, True
                described = Description(action, view, inspector)
                self.description = description_of(action)
                self.output_schema = output_schema(described)
                self._layout = Layout(described)
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(
                f"describing the action raised {error!r}. State its schema with @extend_schema, "
                "pass version=... if the API is versioned, or leave it out of actions=[...]."
            ) from error
        self._has_open_query = described.has_open_query
        self._may_try = action.method == "get" and (action.is_read or self._has_open_query)
        self._reserved = described.parameters.reserved
        self.input_schema = self._layout.input_schema
        self.is_recursive = "$defs" in self.input_schema or "$defs" in (self.output_schema or {})
        self.hides_arguments = self.input_schema.get("additionalProperties") is True

    def bind(self, arguments: JSON, context: Context) -> Bound:
        undescribed = self._undescribed(arguments)
        schema = self._schema_for(arguments, undescribed, context)
        tidier = Tidier(schema, partial=self._action.method == "patch")
        tidier.problems += self._blank_filters(arguments)
        # To a filter, the text "null" may ask for the rows that have no value.
        parameters = self._layout.parameters
        verbatim = [name for name in arguments if arguments[name] == "null" and name in parameters]
        arguments = tidier.tidy(arguments, verbatim)
        names = NamedValues(partial(self._related, context))
        if self._layout.has_body and not tidier.problems:
            arguments = names.resolve(arguments, schema)
        payload = self._layout.payload(arguments, undescribed, tidier.problems)
        if tidier.problems:
            raise refuse(tidier.problems)
        if self._action.method not in ("put", "patch") or not isinstance(payload.body, dict):
            refuse_masks(payload.body)
        run = partial(self._call, context, payload, arguments, undescribed, names)
        return Bound(
            run, arguments, partial(targets_of, self._action, self._send, context, payload)
        )

    def tool_result(self, value: JSON) -> JSON:
        return value

    def _call(
        self,
        context: Context,
        payload: Payload,
        arguments: JSON,
        undescribed: list[str],
        names: NamedValues,
    ) -> JSON:
        if self._action.method == "get":  # Staff may let it write, and it may yet be refused.
            effects.hold()
        try:
            response = self._send(context, payload)
        except MultiValueDictKeyError:  # The key that it lacks may be one that was misspelt.
            self._check_reads(payload, undescribed)
            raise
        # A view reads nothing for a page from its cache, which has an age, and little if it fails.
        if response.status_code < 400 and not response.has_header("Age"):
            self._check_reads(payload, undescribed)
        arguments_for = partial(self._layout.arguments_for, arguments, dict(payload.query.lists()))
        try:
            result = result_of(response, context.request, payload.base_url, arguments_for)
        except Refusal as refusal:
            raise Refusal(refusal.status_code, names.explain(refusal.detail)) from None
        # A wrong @extend_schema must not let a write commit and then fail the client's check.
        checked = self.output_schema and self._action.method != "get"
        if checked and (problems := self._check_output(result.get("structuredContent"))):
            raise TypeError(f"The response does not fit the declared schema: {problems[0]}")
        return result

    @cached_property
    def _check_output(self) -> Callable[[Any], list[str]]:
        return raw_validator(self.output_schema or {})

    def _undescribed(self, arguments: JSON) -> list[str]:
        """The arguments to pass on in the query, though no such parameters are known.

        A read is harmless to try, so the view itself shows whether it takes them.
        """
        schema = self._layout.schema
        lacks_some = any(name not in arguments for name in schema.get("required", ()))
        if not self._may_try or (lacks_some and not self._has_open_query):
            return []
        withheld = set(get_settings().IGNORED_ARGUMENTS)
        if not self._has_open_query:
            withheld |= self._reserved
        known = schema["properties"]
        return [name for name in arguments if name not in known and name not in withheld]

    def _schema_for(self, arguments: JSON, undescribed: list[str], context: Context) -> JSON:
        """The schema that one call's arguments are tidied by."""
        schema = self._layout.schema
        if any(name not in schema["properties"] for name in arguments):
            own: JSON = {name: {} for name in self._own_fields(context)}
            others: JSON = {name: {} for name in undescribed}
            schema = {**schema, "properties": own | schema["properties"] | others}
        if self._action.method == "patch":  # Here a null is a change, never a way to leave it out.
            fields = self._layout.fields
            nulls = [name for name in fields if arguments.get(name, "") in (None, "null")]
            schema = {**schema, "required": [*schema.get("required", ()), *nulls]}
        return schema

    def _own_fields(self, context: Context) -> list[str]:
        """The fields of this caller's serializer, which the described one may not all have."""
        if self._layout.fields and self._action.name in WRITES:
            with suppress(Exception):
                view = make_view(self._unrouted, context, credential(self._action.auth, context))
                return [
                    name
                    for name, field in view.get_serializer().fields.items()
                    if not field.read_only and not isinstance(field, HiddenField)
                ]
        return []

    @cached_property
    def _unrouted(self) -> Action:
        """Its view sees what middleware put on the MCP request, as there is no other one yet."""
        return replace(self._action, middleware=False)

    def _blank_filters(self, arguments: JSON) -> list[str]:
        """Elsewhere a blank is as good as left out. Here it would widen a write to every row."""
        if self._action.method == "get":
            return []
        return [
            f"{name}: {BLANK}"
            for name, parameter in self._layout.parameters.items()
            if parameter.origin == "filter" and is_blank(arguments.get(name))
        ]

    def _check_reads(self, payload: Payload, undescribed: list[str]) -> None:
        reads = payload.reads
        if reads is None or reads.everything:
            return
        problems: list[str] = []
        for name in undescribed:
            values = payload.query.getlist(name)
            if name not in reads.keys:
                names = self._layout.schema["properties"]
                problems.append(unknown_argument((name,), names, len(problems)))
            elif len(values) > 1 and name not in reads.lists:
                problems.append(f"{name}: {SINGLE}")
        if problems:
            raise refuse(problems)


def _view_to_describe(action: Action) -> tuple[Any, bool]:
    """Also says whether building its serializer read the database."""
    statements = []

    def note(execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
        statements.append(sql)
        return execute(sql, *arguments)

    with ExitStack() as stack:
        for connection in connections.all():
            stack.enter_context(connection.execute_wrapper(note))
        return described_view(action), bool(statements)
