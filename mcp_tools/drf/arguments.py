"""An action's contract: reading a call's arguments, which may be a result that was sent back."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from django.utils.datastructures import MultiValueDictKeyError
from rest_framework.fields import HiddenField

from mcp_tools.calls import effects
from mcp_tools.conf import get_settings
from mcp_tools.database import watcher
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound
from mcp_tools.drf.actions import WRITES, Action
from mcp_tools.drf.dispatch import Payload, Send
from mcp_tools.drf.introspection import described_view, make_view
from mcp_tools.drf.openapi import inspecting
from mcp_tools.drf.relations import row_as_shown, shown_by, targets_of
from mcp_tools.drf.schemas import Description, output_schema
from mcp_tools.drf.values import NamedValues
from mcp_tools.openapi.arguments import Layout
from mcp_tools.openapi.query_params import BLANK, SINGLE, is_blank
from mcp_tools.openapi.responses import Refusal, credential, result_of
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, type_of, types_of
from mcp_tools.schemas.arguments import BLANKS, Tidier, closest, field_for
from mcp_tools.schemas.choices import Related
from mcp_tools.schemas.errors import MAX_SHOWN, Path, dotted, refuse, unknown_argument
from mcp_tools.schemas.json_schema import RELATED, raw_validator
from mcp_tools.schemas.values import is_file
from mcp_tools.sources.querydicts import Reads

_UNKNOWN_BODY = {"type": "object", "properties": {}, "additionalProperties": True}


class ActionContract:
    def __init__(
        self,
        action: Action,
        send: Send,
        related: Callable[[Context, str, Any, Any], Related],
        describe: Callable[[], str],
    ) -> None:
        self._action, self._send, self._related = action, send, related
        path = "/".join(f"{{{name}}}" for name in action.variables)
        try:
            view, has_queried = _view_to_describe(action)
            with inspecting(view, action.method, path) as inspector:
                inspector.has_live_choices, inspector.takes_names = has_queried, True
                described = Description(action, view, inspector)
                self.description = f"{describe()}\n\n{described.legend}".strip()
                self.output_schema = output_schema(described)
                self._layout = _layout_of(described)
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
        self._needs_form = described.needs_form
        self._renamed_paging = described.parameters.renamed_paging
        self.input_schema = self._layout.input_schema
        self.is_recursive = "$defs" in self.input_schema or "$defs" in (self.output_schema or {})
        self.hides_arguments = self.input_schema.get("additionalProperties") is True

    def bind(self, arguments: JSON, context: Context) -> Bound:
        undescribed, layout = self._undescribed(arguments), self._layout
        schema = self._schema_for(arguments, undescribed, context)
        tidier = Tidier(schema, partial=self._action.method == "patch")
        tidier.problems += self._blank_filters(arguments)
        change = _Change(layout, schema, partial(self._shown, arguments, context))
        if self._action.method in ("put", "patch") and layout.fields:
            arguments = change.read(arguments)
            tidier.problems += change.problems
        # To a filter, the text "null" may ask for the rows that have no value.
        verbatim = [name for name in layout.parameters if arguments.get(name) == "null"]
        arguments = tidier.tidy(arguments, verbatim)
        names = NamedValues(partial(self._related, context))
        if layout.takes_names and not tidier.problems:
            arguments = names.resolve(arguments, schema)
        payload = self._payload(arguments, undescribed, tidier.problems)
        payload.sent, payload.kept = change.sent, change.kept
        if tidier.problems:
            raise refuse(tidier.problems)
        if self._action.method not in ("put", "patch") or not isinstance(payload.body, dict):
            layout.refuse_masks(payload.body)
        run = partial(self._call, context, payload, arguments, undescribed, names)
        call = self._action, self._send, context, payload
        return Bound(run, arguments, partial(targets_of, *call), partial(row_as_shown, *call))

    def tool_result(self, value: JSON) -> JSON:
        return value

    def _payload(self, arguments: JSON, undescribed: list[str], problems: list[str]) -> Payload:
        payload = Payload(
            schema=self._layout.body or {},
            has_files=self._layout.has_files,
            needs_form=self._needs_form,
            renamed_paging=self._renamed_paging,
        )
        self._layout.fill(payload, arguments, problems, undescribed)
        if undescribed or any(len(values) > 1 for _, values in payload.query.lists()):
            payload.reads = Reads()
        return payload

    def _call(
        self,
        context: Context,
        payload: Payload,
        arguments: JSON,
        undescribed: list[str],
        names: "NamedValues",
    ) -> JSON:
        method = self._action.method
        if method == "get":  # Staff may let it write, and it may yet be refused.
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
            result = result_of(response, context.request, method, payload.base_url, arguments_for)
        except Refusal as refusal:
            raise Refusal(refusal.status_code, names.explain(refusal.detail)) from None
        # A wrong @extend_schema must not let a write commit and then fail the client's check.
        checked = self.output_schema and method != "get"
        if checked and (problems := self._check_output(result.get("structuredContent"))):
            raise TypeError(f"The response does not fit the declared schema: {problems[0]}")
        return result

    def _shown(self, arguments: JSON, context: Context) -> list[JSON]:
        parameters = {name: arguments.get(name) for name in self._layout.parameters}
        problems: list[str] = []
        payload = self._payload(parameters, [], problems)
        return [] if problems else shown_by(self._send, context, payload)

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
        if self._action.method == "patch":
            schema = self._layout.keeping((None, "null"), schema, arguments)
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
            if name not in reads.keys:
                names = self._layout.schema["properties"]
                problems.append(unknown_argument((name,), names, len(problems)))
        for name, values in payload.query.lists():
            if len(values) > 1 and name in reads.keys - reads.lists:
                advice = "" if name in undescribed else " Or try one text, joined with commas."
                problems.append(f"{name}: {SINGLE}{advice}")
        if problems:
            raise refuse(problems)


def _view_to_describe(action: Action) -> tuple[Any, bool]:
    """Also says whether building its serializer read the database."""
    statements = []

    def note(statement: watcher.Statement, run: Callable[[], Any]) -> Any:
        statements.append(statement)
        return run()

    with watcher.listening(note):
        return described_view(action), bool(statements)


def _layout_of(described: Description) -> Layout:
    action = described.action
    field, variable = action.lookup
    return Layout(
        action.method,
        described.parameters.all,
        described.body,
        action.convert,
        renamed={variable: _lookup_argument(field)},
        may_take_list=described.body == _UNKNOWN_BODY and not described.needs_form,
        has_open_query=described.has_open_query,
    )


def _lookup_argument(field: str) -> str:
    """The argument for a view's lookup_field, without any lookup such as "__iexact"."""
    if field == "pk":
        return "id"
    return field.partition("__")[0] if "__i" in field else field


class _Change:
    """The arguments of a PUT or a PATCH, which may be a result that was edited and sent back.

    What the serializer does not take, such as a read-only field or a file's URL, is left out if the
    row shows that very value. The row is looked at only then.
    """

    def __init__(self, layout: Layout, schema: JSON, look: Callable[[], list[JSON]]) -> None:
        self._layout, self._root, self._look = layout, schema, look
        self.problems: list[str] = []
        self.sent: JSON = {}
        self.kept: list[str] = []  # The fields that were left out, though they can be set.

    def read(self, arguments: JSON) -> JSON:
        layout, fields = self._layout, self._root["properties"]
        others = {*layout.parameters, *get_settings().IGNORED_ARGUMENTS} - layout.fields.keys()
        changed = {}
        for name, value in arguments.items():
            if name in others:
                changed[name] = value
            elif (
                name in fields
                and self._is_other_form(value, fields[name])
                and self._repeats(value, (name,))
            ):
                self.kept.append(layout.fields.get(name, name))
            else:
                changed |= self._member(name, value, self._root, (name,))
                self.sent[layout.fields.get(name, name)] = value
        return changed

    def _member(self, key: str, value: Any, holder: JSON, path: Path) -> JSON:
        """The key and its value, or nothing."""
        if (field := field_for(key, holder)) is None:
            if holder.get("additionalProperties") or not self._shown_at(path):
                return {key: value}
            if not self._repeats(value, path):
                self._refuse(path, "It is read-only. Leave it out, or send its present value.")
            return {}
        options = list(branches(field, self._root))
        takes_null = any("null" in types_of(each) for each in options)
        if value == "" and takes_null and any(RELATED in each for each in options):
            return {key: None}
        if value in BLANKS and not self._tidied(key, value, holder):
            if not any(
                each is False or each in (None, "", [], {}) for each in self._shown_at(path)
            ):
                advice = "Send null to empty it" if takes_null else "Send a value"
                self._refuse(
                    path, f"A blank is ambiguous here. {advice}, or leave it out to keep its value."
                )
            return {}
        return {key: self._inside(value, options, path)}

    def _inside(self, value: Any, options: list[JSON], path: Path) -> Any:
        if len(path) > _MAX_DEPTH or len(self.problems) > MAX_SHOWN:
            return value
        if isinstance(value, list):
            items = [
                each
                for option in options
                if "items" in option
                for each in branches(option["items"], self._root)
            ]
            return [self._inside(item, items, (*path, n)) for n, item in enumerate(value)]
        holders = closest(value, options) if isinstance(value, dict) else []
        if len(holders) != 1 or not holders[0].get("properties") or is_file(holders[0]):
            return value
        members = (self._member(key, item, holders[0], (*path, key)) for key, item in value.items())
        return {key: item for member in members for key, item in member.items()}

    def _is_other_form(self, value: Any, schema: Any) -> bool:
        """Whether a result may show it so, though the field takes something else."""
        options = list(branches(schema, self._root))
        if any(map(is_file, options)):
            return not isinstance(value, dict)
        fitting = [each for each in options if type_of(value) in types_of(each)]
        if fitting and isinstance(value, list) and "items" in fitting[0]:
            return any(self._is_other_form(item, fitting[0]["items"]) for item in value[:1])
        return not fitting and (value is None or isinstance(value, dict | list))

    def _tidied(self, key: str, value: Any, holder: JSON) -> JSON:
        schema = {**holder, "$defs": self._root.get("$defs", {})}
        return Tidier(schema, partial=True).tidy({key: value})

    def _repeats(self, value: Any, path: Path) -> bool:
        return _unsigned(value) in map(_unsigned, self._shown_at(path))

    def _shown_at(self, path: Path) -> list[Any]:
        found: list[Any] = self._shown
        for step in (self._layout.fields.get(str(path[0]), path[0]), *path[1:]):
            holders: list[Any] = [each for each in found if isinstance(each, dict | list)]
            found = []
            for holder in holders:
                with suppress(LookupError, TypeError):
                    found.append(holder[step])
        return found

    @cached_property
    def _shown(self) -> list[JSON]:
        return self._look()

    def _refuse(self, path: Path, problem: str) -> None:
        self.problems.append(f"{dotted(path)}: {problem}")


_MAX_DEPTH = 20
_SIGNATURE = re.compile(r"\?(?:\S*&)?(?:[\w-]*signature|sig)=\S*$", re.IGNORECASE)


def _unsigned(value: Any) -> Any:
    """A storage signs a file's URL anew each time that it is shown."""
    return (
        _SIGNATURE.sub("", value) if isinstance(value, str) and value.startswith("http") else value
    )
