"""What a view does differently for a tool. It lives in a subclass: the view's own is untouched.

It refuses a filter that it would skip, searches and sorts by no secret, and stores no mask.
Its body reaches the serializer whole, whatever parsers the view has.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial, reduce
from operator import getitem
from typing import Any

from django.core.files import File
from django.core.files.uploadedfile import UploadedFile
from django.db.models import Model, QuerySet
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from pydantic_core import to_json
from rest_framework import serializers
from rest_framework.exceptions import NotFound, ValidationError
from rest_framework.fields import empty
from rest_framework.filters import OrderingFilter
from rest_framework.generics import GenericAPIView
from rest_framework.pagination import PageNumberPagination
from rest_framework.parsers import JSONParser
from rest_framework.viewsets import ViewSetMixin

from mcp_tools.calls import effects
from mcp_tools.conf import get_settings
from mcp_tools.openapi.arguments import restored
from mcp_tools.openapi.query_params import query_text
from mcp_tools.openapi.secret_lookups import NO_COLUMN, secrets_in
from mcp_tools.protocol.schemas import branches, type_of, types_of
from mcp_tools.schemas.errors import Path, dotted, refuse
from mcp_tools.schemas.json_schema import IN_FORM
from mcp_tools.schemas.results import json_text, too_many_rows
from mcp_tools.schemas.values import is_file
from mcp_tools.secrets.masking import MASK, has_mask
from mcp_tools.secrets.policy import (
    is_secret_path,
)
from mcp_tools.site.passes import bare_response
from mcp_tools.sources.querydicts import WatchedDict
from mcp_tools.stock import module_of

_NOT_IN_A_FORM = "This API takes only forms, and a form has no way to say that this is empty."

# In a form, DRF takes one of these that is missing for a box that is not ticked.
_UNTICKED = serializers.BooleanField, serializers.ManyRelatedField, serializers.MultipleChoiceField
_INEXACT = (
    serializers.CharField,
    serializers.DateTimeField,
    serializers.DecimalField,
    serializers.TimeField,
)


def filter_without_secrets(view: Any, queryset: Any, apply: Callable[[Any], Any]) -> Any:
    """What `apply` makes of the rows. Which of them match would spell out a secret."""
    request = view.request._request
    if not request.GET or not isinstance(queryset, QuerySet):
        return apply(queryset)
    fields = getattr(view, "search_fields", None) or ()
    if searched := [name for name in fields if not is_secret_path(queryset.model, name)]:
        view.search_fields = searched
    filtered = apply(queryset)
    if used := secrets_in(filtered):
        query, request.GET = request.GET, QueryDict()
        with suppress(Exception):  # What the view uses whatever the arguments are tells nothing.
            used -= secrets_in(apply(queryset))
        request.GET = query
    if used:
        raise ValidationError(NO_COLUMN)
    return filtered


class KeptValues:
    """The body of a PUT or a PATCH, with the row's own values wherever it repeats a mask."""

    def __init__(self, view: Any, row: Any, body: dict[str, Any], kept: list[str]) -> None:
        """The `kept` fields stay too. Raises InvalidArguments for a mask that hides nothing."""
        self._view, self._row, self._has_mask = view, row, has_mask(body)
        self._is_generic = hasattr(view, "get_serializer")
        stored, self.body = self._shown(), {}
        # Where it can be, a secret is left out: a serializer may hash whatever it is given.
        may_omit = view.request.method == "PATCH" or (self._is_generic and row is not None)
        self._omitted = [name for name in body if body[name] == MASK and may_omit] + kept
        self._restored: set[str] = set()
        for name in (name for name in body if name not in self._omitted):
            self.body[name] = value = restored(name, body[name], stored.get(name))
            self._restored |= {*_texts_in(value)} - {*_texts_in(body[name])}
        self._sources = self._omitted
        if self._is_generic:
            fields = view.get_serializer(row).fields if row is not None else {}
            self._sources = [fields[name].source for name in self._omitted if name in fields]
            self._get_serializer, view.get_serializer = view.get_serializer, self._serializer
        self._before = self._omitted_values()
        effects.hold()

    def check(self) -> None:
        """The view's own code may have cleared what was left out, or hashed what was put back."""
        if self._row is None:
            return
        self._row.refresh_from_db()
        is_lost = self._restored and not self._restored <= {*_texts_in(self._shown())}
        if is_lost or self._omitted_values() != self._before:
            what = f"the value that {MASK} stands for" if self._has_mask else "what was sent back"
            raise refuse([f"This API would not keep {what}."])

    def _serializer(self, *args: Any, **kwargs: Any) -> Any:
        serializer = self._get_serializer(*args, **kwargs)
        fields = getattr(serializer, "fields", {}) if hasattr(serializer, "initial_data") else {}
        for name in fields.keys() & self._omitted:
            fields[name].required, fields[name].default = False, empty
            _leave_out(fields[name])
        return serializer

    def _shown(self) -> Any:
        if self._row is None:
            return {}
        if self._is_generic:
            return self._view.get_serializer(self._row).data
        return {each.name: each.value_from_object(self._row) for each in self._row._meta.fields}

    def _omitted_values(self) -> list[Any]:
        columns = self._row._meta.fields if self._row is not None else ()
        return [each.value_from_object(self._row) for each in columns if each.name in self._sources]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif not isinstance(value, File):
        yield str(value)


@cache
def subclass_for(view: Any, serializer: Any, version: str | None) -> Any:
    attributes = {
        "__module__": view.__module__,
        "__doc__": view.__doc__,
        "mcp_serializer": serializer,
        "mcp_version": version,
    }
    return type(view.__name__, (_ForMCP, view), attributes)


@cache
def without_handlers(view: Any, action: str) -> Any:
    """A subclass that calls the payload's `instead` in place of any handler."""

    def handler(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.request.mcp_payload.instead(self)
        return bare_response(400)  # No cache or log of the site's takes this for the real thing.

    # A property, since a viewset has bound its handlers to the instance before it is adopted.
    stand_in = property(handler.__get__, lambda self, value: None)
    is_viewset = issubclass(view, ViewSetMixin)
    names = [
        name for name in (action, *view.http_method_names) if is_viewset or hasattr(view, name)
    ]
    attributes: dict[str, Any] = dict.fromkeys(names, stand_in)
    attributes |= {"__module__": view.__module__, "check_throttles": lambda self, request: None}
    return type(view.__name__, (view,), attributes)


def object_of(view: Any) -> Any:
    """The row that its get_object() finds, or None. That of a plain view takes URL variables."""
    if not hasattr(view, "get_object"):
        return None
    is_stock = type(view).get_object is GenericAPIView.get_object
    if is_stock and (view.lookup_url_kwarg or view.lookup_field) not in view.kwargs:
        return None
    parameters = inspect.signature(view.get_object).parameters.values()
    kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    names = [
        each.name for each in parameters if each.default is each.empty and each.kind not in kinds
    ]
    known = {"request": view.request, **view.kwargs}
    if len(unknown := set(names) - known.keys()) == len(view.kwargs) == 1:
        known[unknown.pop()] = next(iter(view.kwargs.values()))
    if unknown:
        return None
    row = view.get_object(**{name: known[name] for name in names})
    return row if isinstance(row, Model) else None


# Goes in front of the project's view. A docstring here would become its description.
class _ForMCP:
    mcp_kept: KeptValues | None = None

    def initial(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        payload = request.mcp_payload
        _give_parsed_body(request, payload)
        super().initial(request, *args, **kwargs)  # type: ignore[misc]
        _refuse_emptying(self, payload.empties)
        for attribute, name in payload.renamed_paging.items():
            setattr(self.paginator, attribute, name)
        is_form = isinstance(request._data, QueryDict)
        if (payload.sent or is_form) and hasattr(self, "get_serializer"):
            self.get_serializer = partial(_reading_as_sent, self.get_serializer, payload)
        if (payload.kept or has_mask(payload.body)) and not payload.instead:
            self.mcp_kept = KeptValues(self, object_of(self), payload.body, payload.kept)
            request._data = request._full_data = payload.body = self.mcp_kept.body
            request._request._body = to_json(payload.body, fallback=str)
            _give_parsed_body(request, payload)

    def finalize_response(self, request: Any, response: Any, *args: Any, **kwargs: Any) -> Any:
        if self.mcp_kept and response.status_code < 400:
            self.mcp_kept.check()
        serializer = getattr(data := getattr(response, "data", None), "serializer", None)
        if serializer is None and isinstance(data, dict):
            serializer = getattr(data := data.get("results"), "serializer", None)
        if serializer is not None and "request" not in serializer.context:
            _with_absolute_urls(data, serializer, request)
        return super().finalize_response(request, response, *args, **kwargs)  # type: ignore[misc]

    def determine_version(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if self.mcp_version and self.versioning_class:
            return self.mcp_version, self.versioning_class()
        return super().determine_version(request, *args, **kwargs)  # type: ignore[misc]

    def get_serializer_class(self: Any) -> Any:
        return self.mcp_serializer or super().get_serializer_class()  # type: ignore[misc]

    def filter_queryset(self, queryset: Any) -> Any:
        queryset = filter_without_secrets(self, queryset, super().filter_queryset)  # type: ignore[misc]
        _refuse_skipped(self, queryset)
        return queryset

    def paginate_queryset(self, queryset: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            page = super().paginate_queryset(queryset, *args, **kwargs)  # type: ignore[misc]
        except NotFound as error:
            raise NotFound(f"{error.detail} {_last_page(self, queryset)}".strip()) from None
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
    request._data = request._full_data = payload.body if takes_json else _as_form(payload)
    files = {
        name: values
        for name, value in payload.body.items()
        if (values := value if isinstance(value, list) else [value])
        and isinstance(values[0], UploadedFile)
    }
    request._files = MultiValueDict(files)
    if not takes_json:
        request.META["CONTENT_TYPE"] = "multipart/form-data"


def _as_form(payload: Any) -> QueryDict:
    """In the spelling that DRF's fields read: size.width, lines[0], and JSON as text."""
    form, root = QueryDict(mutable=True), payload.schema

    def put(path: Path, value: Any, schema: Any) -> None:
        key, options = dotted(path), list(branches(schema, root))
        types = frozenset().union(*map(types_of, options)) - {"null"}
        kind = schema.get(IN_FORM) if isinstance(schema, dict) else None
        is_object = types == {"object"} and not any(map(is_file, options))
        items = value if isinstance(value, list) else [value]
        if kind == "json":
            form[key] = json_text(value)
        elif (is_object or kind == "items") and not value:
            payload.empties[path] = value
        elif is_object and isinstance(value, dict):
            fields = options[0].get("properties", {})
            for name, item in value.items():
                if name in fields:
                    put((*path, name), item, fields[name])
                else:
                    form.setlist(f"{key}.{name}", [item])
        elif is_object or (isinstance(value, dict | list) and type_of(value) not in types):
            raise refuse([f"{key}: Input should be of type {' or '.join(sorted(types))}."])
        elif kind == "items" and any(isinstance(item, dict) for item in items):
            for index, item in enumerate(items):
                form.setlist(f"{key}[{index}]", [item])
        elif types == {"array"} or schema is None or any(isinstance(item, File) for item in items):
            form.setlist(key, list(map(_as_form_value, items)))
        else:  # What reads one value would keep only the last of a list.
            form[key] = json_text(value) if isinstance(value, list) else _as_form_value(value)

    for name, value in payload.body.items():
        put((name,), value, root.get("properties", {}).get(name))
    return form


def _refuse_emptying(view: Any, empties: dict[Path, Any]) -> None:
    """A form cannot empty a nested object or a list, but one that is empty may stay so."""
    if not empties:
        return
    is_change = view.request.method in ("PUT", "PATCH") and hasattr(view, "get_serializer")
    row = object_of(view) if is_change else None
    shown = {} if row is None else view.get_serializer(row).data
    for path, value in empties.items():
        with suppress(LookupError, TypeError):
            if reduce(getitem, path, shown) == value:
                continue
        raise refuse([f"{dotted(path)}: {_NOT_IN_A_FORM}"])


def _as_form_value(value: Any) -> Any:
    return query_text(value) if isinstance(value, int | float | dict) else value


def _reading_as_sent(get_serializer: Any, payload: Any, *args: Any, **kwargs: Any) -> Any:
    """A serializer that changes no field which was left out, or was sent back as it is shown."""
    serializer = get_serializer(*args, **kwargs)
    data = getattr(serializer, "initial_data", None)
    if not (isinstance(serializer, serializers.Serializer) and isinstance(data, dict)):
        return serializer
    unspelt = {path[0] for path in payload.empties} & payload.body.keys() if payload.empties else ()
    for name, field in serializer.fields.items():
        _keep_companions(field, serializer.instance, data)
        if name in unspelt:
            _give(field, payload.body[name])
        elif name not in data:
            if isinstance(data, QueryDict) and isinstance(field, _UNTICKED):
                _leave_out(field)
        elif name in payload.sent and data[name] == payload.body.get(name):
            _keep_exact(field, serializer.instance, payload.sent[name])
    return serializer


def _leave_out(field: Any) -> None:
    _give(field, empty)


def _give(field: Any, value: Any) -> None:
    field.get_value = lambda data: value


def companions_of(field: Any) -> list[str]:
    """The keys that only this field takes besides its own, as an amount takes its currency."""
    get_value = type(field).get_value
    if field.read_only or module_of(get_value).startswith("rest_framework."):
        return []
    data = WatchedDict(mutable=True)
    data[field.field_name] = "1"
    with suppress(Exception):
        get_value(field, data)
    taken = {name for name, each in field.parent.fields.items() if not each.read_only}
    return sorted(key for key in data.reads.keys - taken if str(key).isidentifier())


def _keep_companions(field: Any, row: Any, data: Any) -> None:
    """Sent alone, an amount would get the default currency, and a currency would be ignored."""
    if not isinstance(row, Model):
        return
    stored = {key: vars(row)[key] for key in companions_of(field) if key in vars(row)}
    name = field.field_name
    if not stored or not any(key in data for key in (name, *stored)):
        return
    if name not in data:
        value = field.get_attribute(row)
        if value is None:
            if changed := [key for key in stored if key in data and data[key] != stored[key]]:
                raise refuse([f"{changed[0]}: It can be set only along with {name}."])
            return
        stored[name] = field.to_representation(value)
    get_value = field.get_value

    def with_stored(sent: Any) -> Any:
        whole = copy.copy(sent)
        for key, value in stored.items():
            whole.setdefault(key, value)
        return get_value(whole)

    field.get_value = with_stored


def _keep_exact(field: Any, row: Any, sent: Any) -> None:
    """Reading it again would trim the text, or lose the digits that its format does not show."""
    is_stock = module_of(type(field).to_internal_value) == serializers.Field.__module__
    if is_stock and isinstance(field, _INEXACT) and isinstance(row, Model) and not field.write_only:
        stored = vars(row).get(str(field.source))
        if stored is not None and field.to_representation(stored) == sent:
            field.trim_whitespace = False  # type: ignore[union-attr]
            field.to_internal_value = lambda data: stored  # type: ignore[method-assign]


def _with_absolute_urls(data: Any, field: Any, request: Any) -> Any:
    """A serializer that was not given the request shows only a file's path."""
    if isinstance(field, serializers.FileField) and isinstance(data, str) and data.startswith("/"):
        return request.build_absolute_uri(data)
    if isinstance(data, list) and hasattr(field, "child"):
        data[:] = [_with_absolute_urls(item, field.child, request) for item in data]
    elif isinstance(data, dict) and isinstance(field, serializers.Serializer):
        for name in data.keys() & field.fields.keys():
            data[name] = _with_absolute_urls(data[name], field.fields[name], request)
    return data


def _last_page(view: Any, queryset: Any) -> str:
    paginator = view.paginator
    if not isinstance(paginator, PageNumberPagination):
        return ""
    pages = paginator.django_paginator_class(queryset, paginator.get_page_size(view.request) or 1)
    return f"The count is {pages.count}, so the last page is {pages.num_pages}."


def _refuse_skipped(view: Any, queryset: Any) -> None:
    """What a filter would skip without a word. The valid values may depend on the user."""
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
            names = ", ".join(n for n, *_ in valid if not is_secret_path(queryset.model, n))
            problem = f"Sort by one of: {names}. Start with - to reverse."
            raise ValidationError({backend.ordering_param: problem})


def _check_filterset(backend: Any, view: Any, queryset: Any) -> None:
    filterset = backend.get_filterset(view.request, queryset, view)
    errors = filterset.errors if filterset else {}
    if sent := {name: [*errors[name]] for name in errors if name in view.request.query_params}:
        raise ValidationError(sent)
