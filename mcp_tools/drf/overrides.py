"""What a view does differently for a tool. It lives in a subclass: the view's own is untouched."""

from functools import cache
from typing import Any

from django.core.files.uploadedfile import UploadedFile
from django.db.models import QuerySet
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from rest_framework.parsers import JSONParser

from mcp_tools.conf import get_settings
from mcp_tools.declarations.instances import too_many_rows
from mcp_tools.drf.queries import query_text
from mcp_tools.drf.strictness import refuse_skipped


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
