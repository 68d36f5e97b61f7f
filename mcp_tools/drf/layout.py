"""An action's parameters and body as one flat set of arguments, and the way back to a request."""

from typing import Any

from mcp_tools.drf.arguments import with_uploads
from mcp_tools.drf.descriptions import Description
from mcp_tools.drf.queries import Parameter, query_text
from mcp_tools.drf.requests import Payload
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import subschemas
from mcp_tools.schemas.arguments import FILE_SCHEMA, Misfit
from mcp_tools.schemas.json_schema import ALIASES, published_input
from mcp_tools.sources.querydicts import Reads

WHOLE_BODY = "data"  # The argument for a body that is not an object, such as a list.
LIST_BODY = "body_as_list"  # The same, where nothing tells whether the view wants an object.
_LIST_BODY_SCHEMA = {
    "type": "array",
    "description": "Only if the API takes a list as its whole body, instead of named values.",
}
_UNKNOWN_BODY = {"type": "object", "properties": {}, "additionalProperties": True}

Query = dict[str, list[str]]


class Layout:
    """What each argument is called, and which part of the request it goes to."""

    def __init__(self, described: Description) -> None:
        self._action, self._body = described.action, described.body
        self.has_body, self._needs_form = bool(self._body), described.needs_form
        self._renamed_paging = described.parameters.renamed_paging
        self._may_take_list = self._body == _UNKNOWN_BODY and not self._needs_form
        self.parameters: dict[str, Parameter] = {}  # Of the URL and the query, by argument.
        self.fields: dict[str, str] = {}  # The names that the body has, by argument.
        self.schema: JSON = {"type": "object", "properties": {}}
        # Those of the URL come first, so that they keep their names.
        for parameter in sorted(described.parameters.all, key=lambda each: not each.in_url):
            self._add_parameter(parameter)
        if self._body:
            self._add_body(self._body)
        if described.has_open_query:
            self.schema["additionalProperties"] = True
        self.input_schema = published_input(self.schema)
        self._has_files = any(
            node.get("properties") == FILE_SCHEMA["properties"]
            for node in subschemas(self.input_schema)
        )
        self._by_query_key = {
            each.name: name for name, each in self.parameters.items() if not each.in_url
        }

    def payload(self, arguments: JSON, undescribed: list[str], problems: list[str]) -> Payload:
        """The `undescribed` arguments go in the query. What is wrong is added to `problems`."""
        payload = Payload(
            has_files=self._has_files,
            needs_form=self._needs_form,
            renamed_paging=self._renamed_paging,
            reads=Reads() if undescribed else None,
        )
        guessed = {name: Parameter(name, False, {}, origin="guess") for name in undescribed}
        for name, parameter in (self.parameters | guessed).items():
            value = arguments.get(name)
            if value is None or (value == "" and parameter.in_url):
                if parameter.required:
                    problems.append(f"{name}: Field required")
                continue
            try:
                self._place(parameter, value, payload)
            except Misfit as misfit:
                problems.append(f"{name}: {misfit}")
        if self._body is not None:
            payload.body = self._body_from(arguments, self._body, problems)
        return payload

    def arguments_for(self, arguments: JSON, sent: Query, query: Query) -> JSON:
        """The arguments that give the `query` of a page's link, where `arguments` gave `sent`."""
        linked = dict(arguments)
        for key in sent | query:
            values, name = query.get(key), self._by_query_key.get(key, key)
            is_argument = key in self._by_query_key or self._action.method == "get"
            if values == sent.get(key) or not is_argument:
                continue
            linked.pop(name, None)
            if values:
                kind = self.schema["properties"].get(name, {}).get("type")
                first = int(values[0]) if kind == "integer" and values[0].isdecimal() else values[0]
                linked[name] = values if len(values) > 1 else first
        return linked

    def _add(self, name: str, schema: JSON, *, required: bool) -> None:
        self.schema["properties"][name] = schema
        if required:
            self.schema.setdefault("required", []).append(name)

    def _add_parameter(self, parameter: Parameter) -> None:
        name = parameter.name
        lookup_field, lookup_variable = self._action.lookup
        if parameter.in_url and name == lookup_variable:
            name = _lookup_argument(lookup_field)
        is_field = parameter.origin == "guess" and name in (self._body or {}).get("properties", ())
        if is_field:  # The field keeps the plain name, and is also taken by this one.
            self.schema.setdefault(ALIASES, {})[f"new_{name}"] = name
            self.fields[f"new_{name}"] = name
        if is_field or name in self.parameters:
            name = f"query_{name}"
        self.parameters[name] = parameter
        self._add(name, parameter.schema, required=parameter.required)

    def _add_body(self, body: JSON) -> None:
        if body.get("type") == "object":
            for field, schema in body.get("properties", {}).items():
                # Such as a slug that both finds the object and can be changed.
                name = f"new_{field}" if field in self.schema["properties"] else field
                self.fields[name] = field
                is_required = field in body.get("required", ()) and not self._fills(field)
                self._add(name, schema, required=is_required)
        else:
            whole = {key: value for key, value in body.items() if key != "$defs"}
            self._add(WHOLE_BODY, whole, required=True)
        if self._may_take_list:
            self._add(LIST_BODY, _LIST_BODY_SCHEMA, required=False)
        self.schema |= {key: body[key] for key in ("$defs", "additionalProperties") if key in body}

    def _fills(self, field: str) -> bool:
        """Whether a parameter of the field's name also gives it its value, by default."""
        return field in self.parameters and self.parameters[field].origin == "view"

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

    def _body_from(self, arguments: JSON, schema: JSON, problems: list[str]) -> Any:
        if self._has_files:
            arguments = with_uploads(arguments, self.input_schema)
        if schema.get("type") != "object":
            return arguments.get(WHOLE_BODY)
        sent = {
            self.fields.get(name, name): value
            for name, value in arguments.items()
            if name not in self.parameters
        }
        if self._may_take_list and LIST_BODY in sent:
            rows = sent.pop(LIST_BODY)
            problems += [f"{name}: It cannot be sent along with {LIST_BODY}." for name in sent]
            return rows
        from_parameters = {
            field: arguments[field]
            for field in self.fields.values()
            if self._fills(field) and field in arguments and field in schema.get("required", ())
        }
        return from_parameters | sent


def _lookup_argument(field: str) -> str:
    """The argument for a view's lookup_field, without any lookup such as "__iexact"."""
    if field == "pk":
        return "id"
    return field.partition("__")[0] if "__i" in field else field


def _segment(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        raise ValueError(value)
    return query_text(value)
