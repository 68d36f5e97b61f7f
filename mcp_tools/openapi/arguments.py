"""An operation as a tool's flat arguments, and the way back to the parts of a request."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from django.http import QueryDict

from mcp_tools.openapi.query_params import Parameter, query_text
from mcp_tools.openapi.schemas import with_uploads
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import subschemas
from mcp_tools.schemas.errors import Misfit, refuse
from mcp_tools.schemas.json_schema import ALIASES, LABELS, RELATED, published_input
from mcp_tools.schemas.values import is_file
from mcp_tools.secrets.masking import MASK, has_mask, unmasked

WHOLE_BODY = "data"  # The argument for a body that is not an object, such as a list.
LIST_BODY = "body_as_list"  # The same, where nothing tells whether the view wants an object.
_LIST_BODY_SCHEMA = {
    "type": "array",
    "description": "Only if the API takes a list as its whole body, instead of named values.",
}

Query = dict[str, list[str]]


@dataclasses.dataclass
class Parts:
    """A tool's arguments, sorted into the parts of a request."""

    url: dict[str, Any] = dataclasses.field(default_factory=dict)
    query: QueryDict = dataclasses.field(default_factory=lambda: QueryDict(mutable=True))
    body: Any = None


class Layout:
    """What each argument is called, and which part of the request it goes to."""

    def __init__(
        self,
        method: str,
        parameters: Iterable[Parameter],
        body: JSON | None,
        convert: Callable[[str, str], Any],
        *,
        renamed: Mapping[str, str] | None = None,
        needs_body: bool = True,
        may_take_list: bool = False,
        has_open_query: bool = False,
    ) -> None:
        """`convert` is given a URL variable's name and text. Some variables are `renamed`."""
        self._method, self.body, self._convert = method, body, convert
        self._renamed, self._needs_body = renamed or {}, needs_body
        self._may_take_list = may_take_list
        self.parameters: dict[str, Parameter] = {}  # Of the URL and the query, by argument.
        self.fields: dict[str, str] = {}  # The names that the body has, by argument.
        self.schema: JSON = {"type": "object", "properties": {}}
        # Those of the URL come first, so that they keep their names.
        for parameter in sorted(parameters, key=lambda each: not each.in_url):
            self._add_parameter(parameter)
        if self.body:
            self._add_body(self.body)
        if has_open_query:
            self.schema["additionalProperties"] = True
        self.input_schema = published_input(self.schema)
        self.has_files = any(map(is_file, subschemas(self.input_schema)))
        self.takes_names = any(node.keys() & {LABELS, RELATED} for node in subschemas(self.schema))
        self._by_query_key = {
            each.name: name for name, each in self.parameters.items() if not each.in_url
        }

    def keeping(self, blanks: tuple[Any, ...], schema: JSON, arguments: JSON) -> JSON:
        """The schema to tidy a PATCH by, where a blank is a change, and never left out."""
        sent = [name for name in self.fields if name in arguments and arguments[name] in blanks]
        return {**schema, "required": [*schema.get("required", ()), *sent]}

    def fill(
        self, parts: Parts, arguments: JSON, problems: list[str], undescribed: Iterable[str] = ()
    ) -> None:
        """The `undescribed` arguments go in the query. What is wrong is added to `problems`."""
        guessed = {name: Parameter(name, False, {}, origin="guess") for name in undescribed}
        for name, parameter in (self.parameters | guessed).items():
            value = arguments.get(name)
            if value is None or (value == "" and parameter.in_url):
                if parameter.required:
                    problems.append(f"{name}: Field required")
                continue
            try:
                self._place(parameter, value, parts)
            except Misfit as misfit:
                problems.append(f"{name}: {misfit}")
        if self.body is not None:
            parts.body = self._body_from(arguments, self.body, problems)

    def refuse_masks(self, body: Any) -> None:
        """For a body that replaces no values that are known to us."""
        values = body if isinstance(body, dict) else {WHOLE_BODY: body}
        names = {field: name for name, field in self.fields.items()}
        problem = _mask_problem(is_optional=self._method == "patch" and values is body)
        if masked := [names.get(field, field) for field, each in values.items() if has_mask(each)]:
            raise refuse([f"{name}: {problem}" for name in masked])

    def arguments_for(self, arguments: JSON, sent: Query, query: Query) -> JSON:
        """The arguments that give the `query` of a page's link, where `arguments` gave `sent`."""
        linked = dict(arguments)
        for key in sent | query:
            values, name = query.get(key), self._by_query_key.get(key, key)
            is_argument = key in self._by_query_key or self._method == "get"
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
        if parameter.in_url:
            name = self._renamed.get(name, name)
        is_field = parameter.origin == "guess" and name in (self.body or {}).get("properties", ())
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
                self._add(name, schema, required=is_required and self._needs_body)
        else:
            whole = {key: value for key, value in body.items() if key != "$defs"}
            self._add(WHOLE_BODY, whole, required=self._needs_body)
        if self._may_take_list:
            self._add(LIST_BODY, _LIST_BODY_SCHEMA, required=False)
        self.schema |= {key: body[key] for key in ("$defs", "additionalProperties") if key in body}

    def _fills(self, field: str) -> bool:
        """Whether a parameter of the field's name also gives it its value, by default."""
        return field in self.parameters and self.parameters[field].origin == "view"

    def _place(self, parameter: Parameter, value: Any, parts: Parts) -> None:
        if self._method != "get" and has_mask(value):  # A write may store it, as it would a body.
            is_optional = self._method == "patch" and not parameter.required
            raise Misfit(_mask_problem(is_optional=is_optional))
        if parameter.in_url:
            try:
                parts.url[parameter.name] = self._convert(parameter.name, _segment(value))
            except ValueError:
                raise Misfit("No URL of this API has such a value.") from None
            return
        pairs = list(parameter.pairs(value))
        if taken := {key for key, _ in pairs if key in parts.query}:
            raise Misfit(f"Another argument also sets {min(taken)!r}. Send only one of the two.")
        for key, text in pairs:
            parts.query.appendlist(key, text)

    def _body_from(self, arguments: JSON, schema: JSON, problems: list[str]) -> Any:
        if self.has_files:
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


def _segment(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        raise ValueError(value)
    return query_text(value)


def _mask_problem(*, is_optional: bool) -> str:
    """Only a PATCH keeps what it is not sent. Any other write may reset it to a default."""
    fix = "Leave the argument out, or send" if is_optional else "Send"
    return (
        f"{MASK} stands for a secret that this tool cannot fill in. {fix} the real value in full. "
        "Ask the user for it, and do not make one up."
    )


def restored(name: str, sent: Any, stored: Any) -> Any:
    try:
        return unmasked(sent, stored)
    except ValueError as error:
        raise refuse([f"{name}: {error}"]) from None
