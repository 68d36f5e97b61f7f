"""What a view does differently for a tool. It lives in a subclass: the view's own is untouched."""

from functools import cache
from typing import Any

from django.core.files.uploadedfile import UploadedFile
from django.db.models import QuerySet
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from rest_framework.exceptions import ValidationError
from rest_framework.filters import OrderingFilter
from rest_framework.parsers import JSONParser

from mcp_tools.conf import get_settings
from mcp_tools.declarations.instances import too_many_rows
from mcp_tools.drf.queries import query_text


@cache
def subclass_for(view: Any, serializer: Any, version: str | None) -> Any:
    attributes = {
        "__module__": view.__module__,
        "__doc__": view.__doc__,
        "mcp_serializer": serializer,
        "mcp_version": version,
    }
    return type(view.__name__, (_ForMCP, view), attributes)


# Goes in front of the project's view. A docstring here would become its description.
class _ForMCP:
    def initial(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        _give_parsed_body(request, request.mcp_payload)
        super().initial(request, *args, **kwargs)  # type: ignore[misc]
        for attribute, name in request.mcp_payload.renamed_paging.items():
            setattr(self.paginator, attribute, name)

    def determine_version(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if self.mcp_version and self.versioning_class:
            return self.mcp_version, self.versioning_class()
        return super().determine_version(request, *args, **kwargs)  # type: ignore[misc]

    def get_serializer_class(self: Any) -> Any:
        return self.mcp_serializer or super().get_serializer_class()  # type: ignore[misc]

    def filter_queryset(self, queryset: Any) -> Any:
        queryset = super().filter_queryset(queryset)  # type: ignore[misc]
        refuse_skipped(self, queryset)
        return queryset

    def paginate_queryset(self, queryset: Any, *args: Any, **kwargs: Any) -> Any:
        page = super().paginate_queryset(queryset, *args, **kwargs)  # type: ignore[misc]
        limit = get_settings().MAX_ROWS
        # Refused here, before the serializer loads every row.
        if page is None and isinstance(queryset, QuerySet) and queryset[limit:].exists():
            raise too_many_rows()
        if page is not None and len(page) > limit:
            raise too_many_rows()
        return page


def _give_parsed_body(request: Any, payload: Any) -> None:
    """JSON cannot carry a file, nor multipart a null, so such a body arrives already parsed."""
    takes_json = any(isinstance(parser, JSONParser) for parser in request.parsers)
    takes_json = takes_json and not payload.needs_form
    if not isinstance(payload.body, dict) or (takes_json and not payload.has_files):
        return
    form, files = QueryDict(mutable=True), {}
    for name, value in payload.body.items():
        values = value if isinstance(value, list) else [value]
        form.setlist(name, [_as_form_value(each) for each in values])
        if values and isinstance(values[0], UploadedFile):
            files[name] = values
    request._data = request._full_data = payload.body if takes_json else form
    request._files = MultiValueDict(files)
    if not takes_json:
        request.META["CONTENT_TYPE"] = "multipart/form-data"


def _as_form_value(value: Any) -> Any:
    return query_text(value) if isinstance(value, int | float) else value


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
