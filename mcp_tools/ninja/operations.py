"""An API's operations: where each is routed, who signs in to it, and what it takes.

This is the only module that uses django-ninja's private names.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from django.conf import settings
from django.urls import converters, get_resolver
from ninja import FilterSchema, ModelSchema, NinjaAPI, security
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import PathView

from mcp_tools.openapi.query_params import Parameter
from mcp_tools.openapi.routes import HINTS, Route, walk
from mcp_tools.openapi.schemas import as_input, json_schema, without_null
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import map_children
from mcp_tools.schemas.json_schema import DECIMAL, DURATION
from mcp_tools.secrets.policy import is_secret_key

JSON_BODY = "application/json"
_FORM_BODIES = ("multipart/form-data", "application/x-www-form-urlencoded")


@dataclass(frozen=True, eq=False)
class Operation:
    """One HTTP method of one of the API's functions."""

    declared: Any  # django-ninja's own Operation.
    method: str
    route: Route
    is_shadowed: bool  # By an earlier view at the same URL.

    @property
    def api(self) -> NinjaAPI:
        return self.declared.api  # type: ignore[no-any-return]

    @property
    def function_name(self) -> str:
        name = str(self._function.__name__)
        if config := getattr(self._controller, "model_config", None):
            # django-ninja-extra calls them get_item_3cbf77, with other digits at each start.
            return re.sub(r"_items?_[0-9a-f]{6}$", f"_{config.model._meta.model_name}", name)
        return name

    @property
    def operation_id(self) -> str:
        """Empty unless its author chose one, or it is a controller's."""
        chosen = self.declared.operation_id or ""
        if self._controller:
            owner = self._controller.__name__.lower().replace("controller", "")
            # That is django-ninja-extra's own, and ends in other digits at each start.
            if re.fullmatch(rf"{owner}_{self._function.__name__}_[0-9a-f]{{8}}", chosen):
                return f"{self.function_name}_{owner}"
        return chosen

    @property
    def location(self) -> str:
        if owner := self._controller:  # Its function may be inherited, or generated.
            return f"{owner.__module__}.{owner.__qualname__}.{self.function_name}"
        return f"{self._function.__module__}.{self._function.__qualname__}"

    @cached_property
    def _controller(self) -> Any:
        """Its class, if it is of django-ninja-extra."""
        get = getattr(self._function, "get_route_function", None)
        return get and get().api_controller.controller_class

    @property
    def _function(self) -> Any:
        return self.declared.signature.view_func  # Without its routers' decorators.

    @property
    def description(self) -> str:
        summary, text = str(self.declared.summary).rstrip("."), str(self.declared.description or "")
        if summary == self.function_name.title().replace("_", " "):  # It is ninja's own.
            summary = "" if text else summary.capitalize()
        warning = "Deprecated." if self.declared.deprecated else ""
        return "\n\n".join(filter(None, (summary and f"{summary}.", text, warning)))

    def is_served_by(self, view: Any) -> bool:
        """Whether a view from the URLconf answers the operation's method with the operation."""
        offered = (each for each in _served_by(view) if self.method.upper() in each.methods)
        return next(offered, None) is self.declared

    # Signing in.

    @property
    def callbacks(self) -> list[Any]:
        return list(self.declared.auth_callbacks)

    @property
    def session_callbacks(self) -> list[Any]:
        return [
            each
            for each in self.callbacks
            if isinstance(each, security.APIKeyCookie)
            and each.param_name == settings.SESSION_COOKIE_NAME
        ]

    @property
    def required_headers(self) -> list[str]:
        """The headers and cookies that it cannot do without, apart from a credential."""
        return [
            field.alias or name
            for model in self._models("header", "cookie")
            for name, field in _fields_of(model)
            if field.is_required()
        ]

    @property
    def needs_headers(self) -> bool:
        return bool(self.required_headers or (self.callbacks and not self.session_callbacks))

    # What it takes and gives.

    @property
    def fault(self) -> str | None:
        """Why it cannot be a tool, whatever the options are."""
        if self.is_shadowed:
            return "Django serves an earlier view at its URL."
        if getattr(self.declared, "stream_format", None):  # Since 1.6.
            return "It streams its answer, which may never end."
        if self.callbacks and all(isinstance(c, security.APIKeyQuery) for c in self.callbacks):
            return "It takes its key only in the query. Let it take one in a header too."
        return self.route.fault

    @property
    def looks_sound(self) -> bool:
        """Whether django-ninja itself describes its body, which is then JSON or a form."""
        return "requestBody" not in (self.declared.openapi_extra or {})

    @property
    def takes_files(self) -> bool:
        return bool(self._models("file"))

    @cached_property
    def json_parts(self) -> set[str]:
        """The fields of its form that it reads as JSON."""
        parts = (getattr(each, "__ninja_body_params__", {}) for each in self._models("body"))
        return {name for each in parts for name, is_json in each.items() if is_json}

    @cached_property
    def body_name(self) -> str | None:
        """The function's parameter that gets the whole body, which its errors name."""
        names = (getattr(each, "__read_from_single_attr__", None) for each in self._models("body"))
        return next(names, None)

    def declares(self, status: int) -> bool:
        return status in self.declared.response_models

    @cached_property
    def rows_key(self) -> str | None:
        """Where a page has its rows, if it is paginated."""
        for kind in self._results:
            if getattr(kind, "__name__", "").startswith("Paged"):
                return next(iter(inspect.get_annotations(kind)), None)
        return None

    @property
    def shown_models(self) -> list[Any]:
        """The Django models whose rows are its result."""
        kinds = list(self._results)
        if self.rows_key:
            fields = (getattr(kind, "model_fields", {}).get(self.rows_key) for kind in kinds)
            kinds = [field.annotation for field in fields if field]
        return [
            getattr(getattr(kind, "Meta", None), "model", None)
            for kind in _members(kinds)
            if _extends(kind, ModelSchema)
        ]

    @property
    def secret_filters(self) -> set[str]:
        """To filter by a secret would let a caller guess it, a letter at a time."""
        kinds = _members([each.annotation for each in self.declared.signature.params])
        return {
            field.alias or name
            for kind in kinds
            if _extends(kind, FilterSchema)
            for name, field in kind.model_fields.items()
            if any(map(is_secret_key, name.split("__")))
        }

    @property
    def _results(self) -> list[Any]:
        models = self.declared.response_models.values()
        return [m.model_fields["response"].annotation for m in models if hasattr(m, "model_fields")]

    def _models(self, *sources: str) -> list[Any]:
        return [each for each in self.declared.models if each.__ninja_param_source__ in sources]


def routed_operations() -> list[Operation]:
    """Those of every API's public schema. Of an API that is routed twice, the first URL is used."""
    found: dict[tuple[Any, str], Operation] = {}
    first: dict[tuple[str, ...], list[Any]] = {}
    patterns = get_resolver().url_patterns if getattr(settings, "ROOT_URLCONF", None) else []
    for route in walk(patterns, Route(), _served_by):
        served = _served_by(route.view)
        at_url = first.setdefault(tuple(map(str, route.patterns)), served)
        for declared in served:
            for method in map(str.lower, declared.methods):
                if declared.include_in_schema and method in HINTS:
                    operation = Operation(declared, method, route, declared not in at_url)
                    found.setdefault((declared, method), operation)
    return list(found.values())


def _served_by(view: Any) -> list[Any]:
    """A URL's view function has its operations only in its closure."""
    with suppress(TypeError, ValueError):
        view = inspect.unwrap(view)
        if getattr(view, "__module__", "") == PathView.__module__:
            return list(inspect.getclosurevars(view).nonlocals["self"].operations)
    return []


def _fields_of(model: Any) -> Iterator[tuple[str, Any]]:
    """With those of a schema that only groups parameters."""
    for name, field in model.model_fields.items():
        if hasattr(field.annotation, "model_fields"):
            yield from _fields_of(field.annotation)
        else:
            yield name, field


def _members(kinds: Any) -> Iterator[Any]:
    """With lists and unions opened."""
    for kind in kinds:
        yield from _members(get_args(kind)) if get_args(kind) else [kind]


def _extends(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


class _OneAtATime(OpenAPISchema):
    """In the whole document, two schemas with one name overwrite each other."""

    def get_paths(self) -> JSON:
        return {}

    def get_webhooks(self) -> JSON:
        return {}

    def responses(self, operation: Any) -> dict[int, JSON]:
        return {}


class Description:
    """An operation's part of the OpenAPI schema. Raises ValueError if it cannot be a tool's."""

    def __init__(self, operation: Operation) -> None:
        document = _OneAtATime(operation.api, "")
        details = document.operation_details(operation.declared)
        self._components = {name: _as_json(each) for name, each in document.schemas.items()}
        declared = {(each["in"], each["name"]): each for each in details["parameters"]}
        route, withheld = operation.route, operation.secret_filters
        # Not the schema's, which lacks any variable that is only in the API's prefix.
        self.parameters = [
            self._variable(name, convert, declared.get(("path", name), {}), route)
            for name, convert in route.variables.items()
        ] + [
            self._parameter(each)
            for (place, name), each in declared.items()
            if place == "query" and name not in withheld
        ]
        body = details.get("requestBody", {})
        self.needs_body, content = bool(body.get("required")), body.get("content", {})
        kind = next((each for each in (JSON_BODY, *_FORM_BODIES) if each in content), None)
        if content and kind is None:
            raise ValueError(f"its body is {min(content)}, and a tool sends only JSON or a form.")
        self.is_form = kind in _FORM_BODIES
        self.body = self._body(content[kind].get("schema", {}), operation) if kind else None

    def _variable(self, name: str, convert: Any, declared: JSON, route: Route) -> Parameter:
        is_number = isinstance(getattr(convert, "__self__", None), converters.IntConverter)
        schema = declared.get("schema") or {"type": "integer" if is_number else "string"}
        return Parameter(name, True, self._plain(schema), name not in route.optional)

    def _parameter(self, declared: JSON) -> Parameter:
        schema = {"description": declared.get("description"), **declared.get("schema", {})}
        return Parameter(
            declared["name"],
            False,
            without_null(self._plain(_as_json(schema))),
            declared.get("required", False),
            declared.get("style"),
            declared.get("explode"),
            is_validated=True,
        )

    def _body(self, schema: JSON, operation: Operation) -> JSON:
        body = self._plain(schema if self.is_form else _as_json(schema))
        if self.is_form:
            fields = body.get("properties", {})
            fields |= {n: without_null(fields[n]) for n in fields.keys() - operation.json_parts}
        elif body.get("type") == ["object", "null"]:  # No arguments are then no body.
            body = without_null(body)
        return body

    def _plain(self, schema: JSON) -> JSON:
        return json_schema(schema, self._components, lambda each: as_input(_as_read(each)))


def _as_json(schema: JSON) -> JSON:
    """Outside a form, "binary" is how pydantic describes bytes, which are sent as text."""
    node = map_children(schema, _as_json)
    return {key: value for key, value in node.items() if (key, value) != ("format", "binary")}


def _as_read(schema: JSON) -> JSON:
    """With what pydantic's own schema does not say of durations and decimals."""
    node = map_children(schema, _as_read)
    if node.get("format") == "duration":
        node[DURATION] = True
    if [each.get("type") for each in node.get("anyOf", ())][:2] == ["number", "string"]:
        number, text, *others = node["anyOf"]
        text = {key: value for key, value in text.items() if key != "pattern"}
        node["anyOf"] = [number, {**text, DECIMAL: True}, *others]
    return node
