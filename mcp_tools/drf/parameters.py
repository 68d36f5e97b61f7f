"""An action's URL variables and query parameters, with those of its filters and paginator."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from django import forms
from django.db.models import QuerySet
from django.urls import converters
from drf_spectacular.contrib.django_filters import DjangoFilterExtension
from drf_spectacular.extensions import OpenApiFilterExtension
from rest_framework import filters, pagination
from rest_framework.settings import api_settings

from mcp_tools.drf.actions import Action
from mcp_tools.drf.queries import Parameter
from mcp_tools.drf.sources import Usage
from mcp_tools.protocol import JSON
from mcp_tools.secrets.policy import is_secret_path


class Parameters:
    """Raises ValueError, with the fix, if they cannot be described."""

    def __init__(self, action: Action, inspector: Any, model: Any, usage: Usage) -> None:
        self._action, self._inspector, self._usage = action, inspector, usage
        self._view = view = inspector.view
        # Names that are read, but are not the caller's to set.
        self.reserved: set[Any] = {
            api_settings.URL_FORMAT_OVERRIDE,
            getattr(view.versioning_class, "version_param", None),
        }
        self.renamed_paging: dict[str, str] = {}
        if model:
            # Or spectacular calls get_queryset(), and drops the filters if that needs a user.
            view.queryset = QuerySet(model).none()
        filters = self._filters(model)
        paging = self._paging({each["name"] for each in filters})
        variables = [self._typed(each) for each in inspector.describe_variables(action.variables)]
        overrides = [*inspector.get_override_parameters(), *action.parameters]
        self.reserved |= {each.name for each in overrides if getattr(each, "exclude", None) is True}
        found = inspector.describe_parameters(
            variables, filters, paging, overrides, is_list=action.name == "list"
        )
        # A parameter that @extend_schema describes anew is still read by the same code.
        traits = {each["name"]: each[TRAITS] for each in (*paging, *filters)}
        declared = [
            self._parameter(each, traits)
            for each in found
            if each["in"] == "query" or (each["in"] == "path" and each["name"] in action.variables)
        ]
        names = {each.name for each in declared if not each.in_url}
        guessed = [
            Parameter(name, False, listed({"type": "string"}, many), origin="guess")
            for name, many in usage.keys["query"].items()
            if name not in names
        ]
        self.all = [*declared, *guessed]

    def _filters(self, model: Any) -> list[JSON]:
        view, calls = self._view, self._usage.calls
        if "filter_queryset" not in calls or "get_object" in calls:
            return []
        classes = getattr(view, "filter_backends", ())
        filterset = any(getattr(view, f"filterset_{kind}", None) for kind in ("class", "fields"))
        if classes and filterset and model is None:
            raise ValueError(
                "its filters cannot be described without the model. Add "
                "'queryset = Model.objects.none()' to the viewset."
            )
        found = []
        for backend in (kind() for kind in classes):
            if is_idle_search(backend, view):
                self.reserved.add(backend.search_param)
            else:
                found += filter_parameters(backend, self._inspector, model)
        return found

    def _paging(self, taken: set[str]) -> list[JSON]:
        if not {"paginate_queryset", "paginator"} & self._usage.calls:
            return []
        if not (paginator := self._inspector.make_paginator()):
            return []
        self.renamed_paging = rename_paging(paginator, taken)
        return paging_parameters(paginator, self._inspector)

    def _typed(self, variable: JSON) -> JSON:
        """Spectacular goes by the model's field of that name, which the URL need not mean."""
        name = variable["name"]
        converter = getattr(self._action.route.variables[name], "__self__", None)
        is_key = name in ("id", "pk", self._action.lookup[1]) or name.endswith(("_id", "_pk"))
        if not self._action.is_of_viewset and "get_object" not in self._usage.calls:
            # Its queryset may be of the rows that it makes, and the key that of their parent.
            is_key, variable = False, {**variable, "schema": {}}
        if isinstance(converter, converters.IntConverter):
            schema = {"type": "integer"}
        elif isinstance(converter, converters.UUIDConverter):
            schema = {"type": "string", "format": "uuid"}
        elif is_key and (converter is None or type(converter) is converters.StringConverter):
            return variable
        else:
            schema = {"type": "string"}
        if schema["type"] == variable["schema"].get("type"):
            return {**variable, "schema": variable["schema"] | schema}
        return {**variable, "schema": schema, "description": None}

    def _parameter(self, declared: JSON, traits: dict[str, JSON]) -> Parameter:
        name, schema = declared["name"], declared.get("schema", {})
        schema = {**_without_null(schema), "description": declared.get("description")}
        parameter = Parameter(
            name,
            declared["in"] == "path",
            self._inspector.json_schema(schema),
            declared.get("required", False),
            declared.get("style"),
            declared.get("explode"),
        )
        if parameter.in_url:
            return replace(parameter, required=name not in self._action.route.optional)
        if self._usage.keys["query"].get(name) and parameter.schema.get("type") != "array":
            items = {key: each for key, each in parameter.schema.items() if key != "description"}
            notes = {key: each for key, each in parameter.schema.items() if key == "description"}
            parameter = replace(parameter, schema=listed(items, many=True) | notes)
        return replace(parameter, **traits.get(name, {}))


def listed(schema: JSON, many: bool) -> JSON:
    return {"type": "array", "items": schema} if many else dict(schema)


def _without_null(schema: JSON) -> JSON:
    """A query has no null, so to offer one would suggest that it finds the rows with no value."""
    schema = {key: value for key, value in schema.items() if key != "nullable"}
    if isinstance(schema.get("type"), list):
        types = [name for name in schema["type"] if name != "null"]
        schema["type"] = types[0] if len(types) == 1 else types
    if "enum" in schema:
        schema["enum"] = [choice for choice in schema["enum"] if choice is not None]
    if isinstance(schema.get("items"), dict):
        schema["items"] = _without_null(schema["items"])
    return schema


logger = logging.getLogger("mcp_tools")

TRAITS = "x-traits"  # On an OpenAPI parameter: further fields for its Parameter.

# These refuse what they cannot read, and may take more than their published type does.
_STRICT_FIELDS = (
    forms.ChoiceField,
    forms.DateField,
    forms.DateTimeField,
    forms.MultiValueField,
    forms.UUIDField,
)


def filter_parameters(backend: Any, inspector: Any, model: Any) -> list[JSON]:
    view = inspector.view
    filterset = _filterset_of(backend, view, model)
    try:
        found = _described(backend, inspector)
    except Exception as error:  # Such as for want of a tenant, which a real call will have.
        found = list(_from_filterset(filterset, backend, inspector, model))
        if not found:
            _warn(backend, view, error)
    traits = {"origin": "filter", "is_validated": getattr(backend, "validates_values", False)}
    known = getattr(filterset, "base_filters", {})
    parameters = []
    for each in found:
        each = {**each, TRAITS: traits}
        # A range is one filter with a parameter for each end, such as price_min.
        if rule := known.get(each["name"]) or known.get(each["name"].rpartition("_")[0]):
            each = _as_filtered(each, rule, backend)
        if not (model and is_secret_path(model, getattr(rule, "field_name", each["name"]))):
            parameters.append(each)
    return parameters


def paging_parameters(paginator: Any, inspector: Any) -> list[JSON]:
    try:
        found = _described(paginator, inspector)
    except Exception as error:
        _warn(paginator, inspector.view, error)
        return []
    parameters = []
    for each in found:
        is_page = isinstance(paginator, pagination.PageNumberPagination) and (
            each["name"] == paginator.page_query_param  # Which also takes "last".
        )
        each = {**each, TRAITS: {"origin": "paging", "is_validated": is_page}}
        if not is_page and each.get("schema", {}).get("type") == "integer":
            each["schema"] = {"minimum": 0, **each["schema"]}
        parameters.append(each)
    return parameters


def rename_paging(paginator: Any, taken: set[str]) -> dict[str, str]:
    """Move the paginator off the names that filters have. Returns the attributes that changed."""
    attributes = [name for name in dir(paginator) if name.endswith("_query_param")]
    renamed = {
        attribute: f"paging_{name}"
        for attribute in attributes
        if (name := getattr(paginator, attribute)) in taken
    }
    vars(paginator).update(renamed)
    return renamed


def is_idle_search(backend: Any, view: Any) -> bool:
    """A default SearchFilter offers its parameter even where it has no fields to search."""
    is_stock = all(
        getattr(type(backend), hook, None) is getattr(filters.SearchFilter, hook)
        for hook in ("filter_queryset", "get_search_fields")
    )
    return is_stock and not getattr(view, "search_fields", None)


def _described(helper: Any, inspector: Any) -> list[JSON]:
    extension: Any = OpenApiFilterExtension.get_match(helper)
    if extension:
        return list(extension.get_schema_operation_parameters(inspector))
    return list(helper.get_schema_operation_parameters(inspector.view))


def _filterset_of(backend: Any, view: Any, model: Any) -> Any:
    """Each class is asked in turn, as an override may need a real request."""
    for base in type(backend).__mro__:
        if model and "get_filterset_class" in vars(base):
            with suppress(Exception):
                return vars(base)["get_filterset_class"](backend, view, QuerySet(model).none())
    return None


def _from_filterset(filterset: Any, backend: Any, inspector: Any, model: Any) -> Iterator[JSON]:
    """What spectacular would say, without its use of the model's manager."""
    extension: Any = DjangoFilterExtension(backend)  # type: ignore[no-untyped-call]
    for name, each in getattr(filterset, "base_filters", {}).items():
        with suppress(Exception):
            yield from extension.resolve_filter_field(inspector, model, filterset, name, each)


def _as_filtered(parameter: JSON, rule: Any, backend: Any) -> JSON:
    is_strict = getattr(backend, "raise_exception", False)
    is_validated = is_strict and issubclass(rule.field_class, _STRICT_FIELDS)
    traits = {"origin": "filter", "is_validated": is_validated, "skips_blank": True}
    widget, schema = rule.extra.get("widget", rule.field_class.widget), parameter["schema"]
    if getattr(widget, "allow_multiple_selected", False) and schema.get("type") != "array":
        schema = {"type": "array", "items": schema}
    return {**parameter, "schema": schema, TRAITS: traits}


def _warn(helper: Any, view: Any, error: Exception) -> None:
    logger.warning(
        "The parameters of %s are not published for %s, as describing them raised %r. Declare "
        "them with the action's 'parameters' option.",
        type(helper).__name__,
        type(view).__name__,
        error,
    )
