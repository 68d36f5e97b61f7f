"""The query parameters of a view's filter backends and paginator, and how far each checks them."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django import forms
from django.db.models import QuerySet
from drf_spectacular.contrib.django_filters import DjangoFilterExtension
from drf_spectacular.extensions import OpenApiFilterExtension
from rest_framework import filters, pagination

from mcp_tools.protocol import JSON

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
