"""Refusing what a filter backend would skip without a word.

This waits for the call, as the valid values can depend on the user and on the rows.
"""

from typing import Any

from rest_framework.exceptions import ValidationError
from rest_framework.filters import OrderingFilter


def refuse_skipped(view: Any, queryset: Any) -> None:
    for kind in getattr(view, "filter_backends", ()):
        if getattr(kind, "get_ordering", None) is OrderingFilter.get_ordering:
            _check_ordering(kind(), view, queryset)
        elif hasattr(kind, "get_filterset") and not getattr(kind, "raise_exception", True):
            _check_filterset(kind(), view, queryset)


def _check_ordering(backend: Any, view: Any, queryset: Any) -> None:
    request = view.request
    given = request.query_params.get(backend.ordering_param, "").split(",")
    for term in filter(None, map(str.strip, given)):
        if not backend.remove_invalid_fields(queryset, [term], view, request):
            valid = backend.get_valid_fields(queryset, view, {"request": request})
            names = ", ".join(name for name, *_ in valid)
            problem = f"Sort by one of: {names}. Start with - to reverse."
            raise ValidationError({backend.ordering_param: problem})


def _check_filterset(backend: Any, view: Any, queryset: Any) -> None:
    filterset = backend.get_filterset(view.request, queryset, view)
    errors = filterset.errors if filterset else {}
    if sent := {name: [*errors[name]] for name in errors if name in view.request.query_params}:
        raise ValidationError(sent)
