"""How the list of a registered model is filtered and sorted."""

from collections.abc import Iterable
from typing import Any

from django.db import models
from rest_framework import exceptions, filters, serializers
from rest_framework.settings import api_settings

from mcp_tools.drf.scopeless import UNNAMED

_WORDS = {
    "exact": "Only rows with this {}.",
    "gte": "Only rows whose {} is at least this.",
    "lte": "Only rows whose {} is at most this.",
}


def lookups_for(exact: Iterable[str], ranges: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Each argument, with the field and the lookup that it stands for."""
    taken = ("page", api_settings.SEARCH_PARAM, api_settings.ORDERING_PARAM)
    lookups = {f"{name}__exact" if name in taken else name: (name, "exact") for name in exact}
    return lookups | {f"{name}__{end}": (name, end) for name in ranges for end in ("gte", "lte")}


class Lookups(filters.BaseFilterBackend):
    validates_values = True

    def filter_queryset(self, request: Any, queryset: Any, view: Any) -> Any:
        for argument, (name, lookup) in view.lookups.items():
            if (text := request.query_params.get(argument)) is not None:
                column = queryset.model._meta.get_field(name)
                try:
                    value = _value_field(column).run_validation(text)
                except exceptions.ValidationError as error:
                    raise exceptions.ValidationError({argument: error.detail}) from None
                path = f"{name}__pk" if column.is_relation else name
                queryset = queryset.filter(**{f"{path}__{lookup}": value})
        return queryset

    def get_schema_operation_parameters(self, view: Any) -> list[Any]:
        from mcp_tools.drf.openapi import inspecting  # Imports drf-spectacular.

        parameters = []
        with inspecting(view, "GET") as inspector:
            for argument, (name, lookup) in view.lookups.items():
                column = view.queryset.model._meta.get_field(name)
                words = _WORDS[lookup].format(column.attname)
                if lookup == "lte" and isinstance(column, models.DateTimeField):
                    words += " A date alone means the start of that day."
                schema = inspector.describe_field(_value_field(column))
                parameters.append(
                    {"name": argument, "in": "query", "description": words, "schema": schema}
                )
        return parameters


class Ordering(filters.OrderingFilter):
    def get_ordering(self, request: Any, queryset: Any, view: Any) -> list[Any]:
        given = request.query_params.get(self.ordering_param)
        terms = [term.strip() for term in given.split(",")] if given else []
        if any(term.removeprefix("-") not in view.ordering_fields for term in terms):
            raise exceptions.ValidationError({self.ordering_param: self._help(view)})
        # Ends with the primary key, or rows that tie could repeat or vanish between pages.
        return [*(terms or queryset.query.order_by or queryset.model._meta.ordering), "pk"]

    def get_schema_operation_parameters(self, view: Any) -> list[Any]:
        (parameter,) = super().get_schema_operation_parameters(view)
        return [{**parameter, "description": self._help(view)}]

    def _help(self, view: Any) -> str:
        return f"Sort by one of: {', '.join(view.ordering_fields)}. Start with - to reverse."


def _value_field(column: Any) -> serializers.Field[Any, Any, Any, Any]:
    """A serializer field for a column's values. A relation's are its ids, existing or not."""
    while column.is_relation:
        column = column.related_model._meta.pk
    kind, options = serializers.ModelSerializer().build_standard_field(UNNAMED, column)
    kept = ("choices", "max_digits", "decimal_places", "model_field")
    field: Any = kind(**{key: value for key, value in options.items() if key in kept})
    field.field_name = column.name
    return field  # type: ignore[no-any-return]
