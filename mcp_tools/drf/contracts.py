"""An action as a tool: flat arguments in, and the viewset's response out."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from rest_framework.fields import HiddenField

from mcp_tools.declarations.arguments import Tidier, refuse
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound
from mcp_tools.declarations.results import json_text
from mcp_tools.declarations.schemas import published_input, raw_validator
from mcp_tools.drf.actions import Action, Payload
from mcp_tools.drf.descriptions import Description, Parameter
from mcp_tools.drf.files import FILE_SCHEMA, with_uploads
from mcp_tools.drf.openapi import inspecting
from mcp_tools.drf.outputs import output_schema
from mcp_tools.drf.responses import result_of
from mcp_tools.protocol import JSON
from mcp_tools.protocol.numbers import with_digits
from mcp_tools.protocol.schemas import subschemas

WHOLE_BODY = "data"  # The argument for a body that is not an object, such as a list.


class ActionContract:
    def __init__(self, action: Action) -> None:
        self._action = action
        path = "/".join(f"{{{name}}}" for name in action.variables)
        try:
            view = action.make_described_view()
            with inspecting(view, action.method, path) as inspector:
                described = Description(action, view, inspector)
                self.description, self.output_schema = described.text, output_schema(described)
                self._body, parameters = described.body, described.parameters
                self._has_open_query = described.has_open_query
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
        self._schema = self._flatten(parameters)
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
        if is_patch:  # Here a null is a change, never a way to leave it out.
            nulls = [name for name in self._fields if arguments.get(name, "") in (None, "null")]
            schema = {**schema, "required": [*schema.get("required", ()), *nulls]}
        # To a filter, the text "null" may ask for the rows that have no value.
        verbatim = [name for name in self._parameters if arguments.get(name) == "null"]
        tidier = Tidier(schema, partial=is_patch)
        arguments = tidier.tidy(arguments, verbatim)
        payload = self._sort(arguments, tidier.problems)
        if tidier.problems:
            raise refuse(tidier.problems)
        return Bound(partial(self._call, context, payload, arguments), arguments)

    def tool_result(self, value: JSON) -> JSON:
        return value

    def _call(self, context: Context, payload: Payload, arguments: JSON) -> JSON:
        response = self._action.dispatch(context, payload)
        arguments_for = partial(self._arguments_for, arguments)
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
        field, variable = self._action.lookup
        for parameter in sorted(parameters, key=lambda each: not each.in_url):
            name = parameter.name
            if parameter.in_url and name == variable:
                name = (
                    "id" if field == "pk" else field.partition("__")[0] if "__i" in field else field
                )
            name = f"query_{name}" if name in properties else name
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
                required += [name] * (name == field and field in body.get("required", ()))
        flat: JSON = {"type": "object", "properties": properties, "required": required}
        flat |= {key: body[key] for key in ("$defs", "additionalProperties") if key in body}
        flat |= {"additionalProperties": True} if self._has_open_query else {}
        return {key: value for key, value in flat.items() if key != "required" or value}

    def _sort(self, arguments: JSON, problems: list[str]) -> Payload:
        payload = Payload(has_files=self._has_files)
        for name, parameter in self._with_undescribed(arguments).items():
            value = arguments.get(name)
            if value is None or (value == "" and parameter.in_url):
                problems += [f"{name}: Field required"] * parameter.required
                continue
            if not parameter.in_url:
                texts = [_text(each) for each in (value if isinstance(value, list) else [value])]
                texts = [",".join(texts)] if parameter.is_comma_separated else texts
                payload.query.setlist(parameter.name, texts)
                continue
            try:
                payload.url[parameter.name] = self._action.convert(parameter.name, _segment(value))
            except ValueError:
                problems.append(f"{name}: No URL of this API has such a value.")
        if self._body is None:
            return payload
        if self._has_files:
            arguments = with_uploads(arguments, self.input_schema, self.input_schema)
        if self._body.get("type") != "object":
            payload.body = arguments.get(WHOLE_BODY)
            return payload
        kept = {
            field: arguments[field]
            for name, field in self._fields.items()
            if name != field and field in arguments and field in self._body.get("required", ())
        }
        sent = {
            self._fields.get(k, k): v for k, v in arguments.items() if k not in self._parameters
        }
        payload.body = kept | sent
        return payload

    def _own_fields(self, context: Context) -> JSON:
        """Fields that this caller's serializer has, and the one that was described lacks."""
        with suppress(Exception):
            if self._fields and self._action.name in ("create", "update", "partial_update"):
                fields = self._action.make_view(context).get_serializer().fields
                return {n: {} for n, f in fields.items() if not f.read_only and not _is_hidden(f)}
        return {}

    def _with_undescribed(self, names: Iterable[str]) -> dict[str, Parameter]:
        others = {name: Parameter(name, False, {}) for name in names if self._has_open_query}
        return others | self._parameters

    def _arguments_for(self, arguments: JSON, query: dict[str, list[str]]) -> JSON:
        """The arguments that would make the request which a page's link makes."""
        linked = dict(arguments)
        for name, parameter in self._with_undescribed([*arguments, *query]).items():
            values = query.get(parameter.name)
            if parameter.in_url or (
                values and name in arguments and _same(values, arguments[name])
            ):
                continue
            linked.pop(name, None)
            if values:
                is_number = parameter.schema.get("type") == "integer" and values[0].isdecimal()
                linked[name] = int(values[0]) if is_number else values[0]
        return linked


def _text(value: Any) -> str:
    value = with_digits(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json_text(value)


def _segment(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        raise ValueError(value)
    return _text(value)


def _same(values: list[str], argument: Any) -> bool:
    return isinstance(argument, list) or values == [_text(argument)]


def _is_hidden(field: Any) -> bool:
    return isinstance(field, HiddenField)
