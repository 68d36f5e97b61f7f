"""An action as a tool: flat arguments in, and the viewset's response out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from django.utils.datastructures import MultiValueDictKeyError
from rest_framework.fields import HiddenField

from mcp_tools.conf import get_settings
from mcp_tools.declarations.arguments import Tidier
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound
from mcp_tools.declarations.problems import refuse, unknown_argument
from mcp_tools.declarations.scalars import Misfit
from mcp_tools.declarations.schemas import ALIASES, published_input, raw_validator
from mcp_tools.drf.actions import Action
from mcp_tools.drf.credentials import credential
from mcp_tools.drf.descriptions import Description
from mcp_tools.drf.dispatch import dispatch
from mcp_tools.drf.files import FILE_SCHEMA, with_uploads
from mcp_tools.drf.openapi import inspecting
from mcp_tools.drf.outputs import output_schema
from mcp_tools.drf.queries import BLANK, SINGLE, Parameter, as_text, is_blank
from mcp_tools.drf.requests import Payload
from mcp_tools.drf.responses import result_of
from mcp_tools.drf.stand_ins import described_view, make_view
from mcp_tools.drf.watching import Reads
from mcp_tools.drf.wording import description_of
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import subschemas

WHOLE_BODY = "data"  # The argument for a body that is not an object, such as a list.
LIST_BODY = "body_as_list"  # The same, where nothing tells whether the view wants an object.
_LIST_BODY_SCHEMA = {
    "type": "array",
    "description": "Only if the API takes a list as its whole body, instead of named values.",
}

Query = dict[str, list[str]]


class ActionContract:
    def __init__(self, action: Action) -> None:
        self._action = action
        path = "/".join(f"{{{name}}}" for name in action.variables)
        try:
            view = described_view(action)
            with inspecting(view, action.method, path) as inspector:
                described = Description(action, view, inspector)
                self.description, self.output_schema = (
                    description_of(action),
                    output_schema(described),
                )
                self._body, parameters = described.body, described.parameters
                self._has_open_query = described.has_open_query
                self._needs_form = described.needs_form
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(
                f"describing the action raised {error!r}. State its schema with @extend_schema, "
                "pass version=... if the API is versioned, or leave it out of actions=[...]."
            ) from error
        # Each argument's name, and where it goes: a parameter, or a field of the body.
        self._parameters: dict[str, Parameter] = {}
        self._fields: dict[str, str] = {}
        self._schema = self._flatten(parameters.all)
        self._reserved, self._renamed_paging = parameters.reserved, parameters.renamed_paging
        self.input_schema = published_input(self._schema)
        self.is_recursive = "$defs" in self.input_schema or "$defs" in (self.output_schema or {})
        self.hides_arguments = self.input_schema.get("additionalProperties") is True
        self._has_files = any(
            node.get("properties") == FILE_SCHEMA["properties"]
            for node in subschemas(self.input_schema)
        )

    def bind(self, arguments: JSON, context: Context) -> Bound:
        schema, is_patch = self._schema, self._action.method == "patch"
        if arguments.keys() - schema["properties"].keys():
            schema = {**schema, "properties": {**self._own_fields(context), **schema["properties"]}}
        # A read is harmless to try, so the view itself shows whether it takes these.
        undescribed: JSON = {name: {} for name in self._undescribed(arguments)}
        if undescribed:
            schema = {**schema, "properties": schema["properties"] | undescribed}
        if is_patch:  # Here a null is a change, never a way to leave it out.
            nulls = [name for name in self._fields if arguments.get(name, "") in (None, "null")]
            schema = {**schema, "required": [*schema.get("required", ()), *nulls]}
        # To a filter, the text "null" may ask for the rows that have no value.
        verbatim = [name for name in self._parameters if arguments.get(name) == "null"]
        tidier = Tidier(schema, partial=is_patch)
        tidier.problems += self._blank_filters(arguments)
        arguments = tidier.tidy(arguments, verbatim)
        payload = self._sort(arguments, tidier.problems)
        if tidier.problems:
            raise refuse(tidier.problems)
        return Bound(partial(self._call, context, payload, arguments), arguments)

    def tool_result(self, value: JSON) -> JSON:
        return value

    def _call(self, context: Context, payload: Payload, arguments: JSON) -> JSON:
        try:
            response = dispatch(self._action, context, payload)
        except MultiValueDictKeyError:  # The key that it lacks may be one that was misspelt.
            self._check_reads(payload, arguments)
            raise
        # A view reads nothing for a page from its cache, which has an age, and little if it fails.
        if response.status_code < 400 and not response.has_header("Age"):
            self._check_reads(payload, arguments)
        arguments_for = partial(self._arguments_for, arguments, dict(payload.query.lists()))
        result = result_of(response, context.request, payload.base_url, arguments_for)
        # A wrong @extend_schema must not let a write commit and then fail the client's check.
        checked = self.output_schema and self._action.method != "get"
        if checked and (problems := self._check_output(result.get("structuredContent"))):
            raise TypeError(f"The response does not fit the declared schema: {problems[0]}")
        return result

    @cached_property
    def _check_output(self) -> Callable[[Any], list[str]]:
        return raw_validator(self.output_schema or {})

    def _flatten(self, parameters: list[Parameter]) -> JSON:
        body, properties, required = self._body or {}, {}, []
        aliases: dict[str, str] = {}
        field, variable = self._action.lookup
        for parameter in sorted(parameters, key=lambda each: not each.in_url):
            name = parameter.name
            if parameter.in_url and name == variable:
                name = (
                    "id" if field == "pk" else field.partition("__")[0] if "__i" in field else field
                )
            is_field = parameter.origin == "guess" and name in body.get("properties", ())
            if is_field:
                aliases[f"new_{name}"] = name
            name = f"query_{name}" if name in properties or is_field else name
            self._parameters[name], properties[name] = parameter, parameter.schema
            required += [name] * parameter.required
        if body and body.get("type") != "object":
            whole = {key: value for key, value in body.items() if key != "$defs"}
            properties[WHOLE_BODY], required = whole, [*required, WHOLE_BODY]
        else:
            for field, schema in body.get("properties", {}).items():
                # Such as a slug that both finds the object and can be changed.
                name = f"new_{field}" if field in properties else field
                self._fields[name], properties[name] = field, schema
                if field in body.get("required", ()) and not self._fills(field):
                    required.append(name)
        if self._may_take_list:
            properties[LIST_BODY] = _LIST_BODY_SCHEMA
        flat: JSON = {"type": "object", "properties": properties, "required": required}
        flat |= {key: body[key] for key in ("$defs", "additionalProperties") if key in body}
        if aliases:
            flat[ALIASES] = aliases
            self._fields = aliases | self._fields
        flat |= {"additionalProperties": True} if self._has_open_query else {}
        return {key: value for key, value in flat.items() if key != "required" or value}

    @property
    def _may_take_list(self) -> bool:
        is_unknown = self._body == {
            "type": "object",
            "properties": {},
            "additionalProperties": True,
        }
        return is_unknown and not self._needs_form

    def _fills(self, field: str) -> bool:
        """Whether a parameter of the field's name also gives it its value, by default."""
        return field in self._parameters and self._parameters[field].origin == "view"

    def _undescribed(self, arguments: JSON) -> list[str]:
        """The arguments to pass on in the query, though no such parameters are known."""
        known = self._schema["properties"]
        lacks_some = any(name not in arguments for name in self._schema.get("required", ()))
        if self._action.method != "get" or (lacks_some and not self._has_open_query):
            return []
        withheld = {*get_settings().IGNORED_ARGUMENTS}
        if not self._has_open_query:
            withheld |= self._reserved
        return [name for name in arguments if name not in known and name not in withheld]

    def _blank_filters(self, arguments: JSON) -> list[str]:
        """Elsewhere a blank is as good as left out. Here it would widen a write to every row."""
        if self._action.method == "get":
            return []
        return [
            f"{name}: {BLANK}"
            for name, parameter in self._parameters.items()
            if parameter.origin == "filter" and is_blank(arguments.get(name))
        ]

    def _check_reads(self, payload: Payload, arguments: JSON) -> None:
        reads = payload.reads
        if reads is None or reads.everything:
            return
        problems: list[str] = []
        for name in self._undescribed(arguments):
            values = payload.query.getlist(name)
            if name not in reads.keys:
                names = self._schema["properties"]
                problems.append(unknown_argument((name,), names, len(problems)))
            elif len(values) > 1 and name not in reads.lists:
                problems.append(f"{name}: {SINGLE}")
        if problems:
            raise refuse(problems)

    def _sort(self, arguments: JSON, problems: list[str]) -> Payload:
        payload = Payload(
            has_files=self._has_files,
            needs_form=self._needs_form,
            renamed_paging=self._renamed_paging,
        )
        others = {n: Parameter(n, False, {}, origin="guess") for n in self._undescribed(arguments)}
        if others:
            payload.reads = Reads()
        for name, parameter in (self._parameters | others).items():
            value = arguments.get(name)
            if value is None or (value == "" and parameter.in_url):
                problems += [f"{name}: Field required"] * parameter.required
                continue
            try:
                self._place(parameter, value, payload)
            except Misfit as misfit:
                problems.append(f"{name}: {misfit}")
        if self._body is None:
            return payload
        if self._has_files:
            arguments = with_uploads(arguments, self.input_schema, self.input_schema)
        if self._body.get("type") != "object":
            payload.body = arguments.get(WHOLE_BODY)
            return payload
        kept = {
            field: arguments[field]
            for field in self._fields.values()
            if self._fills(field) and field in arguments and field in self._body.get("required", ())
        }
        sent = {
            self._fields.get(k, k): v for k, v in arguments.items() if k not in self._parameters
        }
        payload.body = kept | sent
        if self._may_take_list and LIST_BODY in sent:
            payload.body = sent.pop(LIST_BODY)
            problems += [f"{name}: It cannot be sent along with {LIST_BODY}." for name in sent]
        return payload

    def _place(self, parameter: Parameter, value: Any, payload: Payload) -> None:
        if parameter.in_url:
            try:
                payload.url[parameter.name] = self._action.convert(parameter.name, _segment(value))
            except ValueError:
                raise Misfit("No URL of this API has such a value.") from None
            return
        pairs = list(parameter.pairs(value))
        if taken := {key for key, _ in pairs if key in payload.query}:
            raise Misfit(f"Another argument also sets {min(taken)!r}. Send only one of the two.")
        for key, text in pairs:
            payload.query.appendlist(key, text)

    def _own_fields(self, context: Context) -> JSON:
        """Fields that this caller's serializer has, and the one that was described lacks."""
        # With what middleware put on the MCP request, as there is no other request yet.
        action = replace(self._action, middleware=False)
        with suppress(Exception):
            if self._fields and action.name in ("create", "update", "partial_update"):
                view = make_view(action, context, credential(action.auth, context))
                fields = view.get_serializer().fields
                return {n: {} for n, f in fields.items() if not f.read_only and not _is_hidden(f)}
        return {}

    def _arguments_for(self, arguments: JSON, sent: Query, query: Query) -> JSON:
        """The arguments that would make the request which a page's link makes."""
        names = {each.name: name for name, each in self._parameters.items() if not each.in_url}
        linked = dict(arguments)
        for key in sent | query:
            values, name = query.get(key), names.get(key, key)
            if values == sent.get(key) or (key not in names and self._action.method != "get"):
                continue
            linked.pop(name, None)
            if values:
                kind = self._schema["properties"].get(name, {}).get("type")
                first = int(values[0]) if kind == "integer" and values[0].isdecimal() else values[0]
                linked[name] = values if len(values) > 1 else first
        return linked


def _segment(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        raise ValueError(value)
    return as_text(value)


def _is_hidden(field: Any) -> bool:
    return isinstance(field, HiddenField)
