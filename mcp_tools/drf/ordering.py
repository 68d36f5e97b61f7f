"""Refusing the terms that DRF's OrderingFilter would skip without a word."""

from typing import Any

from rest_framework.exceptions import ValidationError
from rest_framework.filters import OrderingFilter


def check_ordering(view: Any, queryset: Any) -> None:
    """This waits for the call, as the valid terms can depend on the user and the queryset."""
    request = view.request
    for kind in getattr(view, "filter_backends", ()):
        if getattr(kind, "get_ordering", None) is not OrderingFilter.get_ordering:
            continue
        backend = kind()
        given = request.query_params.get(backend.ordering_param, "").split(",")
        for term in filter(None, map(str.strip, given)):
            if not backend.remove_invalid_fields(queryset, [term], view, request):
                valid = backend.get_valid_fields(queryset, view, {"request": request})
                names = ", ".join(name for name, *_ in valid)
                problem = f"Sort by one of: {names}. Start with - to reverse."
                raise ValidationError({backend.ordering_param: problem})
