"""What an action takes and gives, as far as that can be known without running it."""

import inspect
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.plumbing import get_doc
from drf_spectacular.utils import OpenApiRequest, OpenApiResponse
from rest_framework import generics, mixins, pagination, renderers, serializers, views

from mcp_tools.declarations.docstrings import split_docstring
from mcp_tools.drf.actions import STANDARD_ACTIONS, Action
from mcp_tools.protocol import JSON

_SUMMARIES = {
    "list": "List {many}.",
    "retrieve": "Get one {one}.",
    "create": "Create one {one}.",
    "update": "Replace one {one}. Send every required field.",
    "partial_update": "Change one {one}. Send only the fields to change.",
    "destroy": "Delete one {one}.",
}
_STOCK_PAGES = {
    kind.get_paginated_response
    for kind in (
        pagination.PageNumberPagination,
        pagination.LimitOffsetPagination,
        pagination.CursorPagination,
    )
}
_UNDECLARED: Any = object()


@dataclass(frozen=True)
class Parameter:
    name: str
    in_url: bool
    schema: JSON
    required: bool
    is_comma_separated: bool = False


class Description:
    """Raises ValueError, with the fix, for an action that cannot be described."""

    def __init__(self, action: Action, view: Any, inspector: Any) -> None:
        self._action, self._view, self._inspector = action, view, inspector
        self._handler = inspect.unwrap(getattr(view, action.name))
        self._is_stock = self._handler.__module__ == mixins.__name__

    @cached_property
    def text(self) -> str:
        action = self._action
        own, general = get_doc(getattr(self._view, action.name)), get_doc(action.viewset)
        declared = self._inspector.get_description()
        if declared and declared not in (own, general):
            return str(declared)
        summary = self._inspector.get_summary()
        if own:
            return "\n\n".join(filter(None, (summary, split_docstring(own)[0])))
        one = self._model._meta.verbose_name if self._model else action.basename.replace("_", " ")
        many = self._model._meta.verbose_name_plural if self._model else f"{one} records"
        fallback = f"{action.name.replace('_', ' ').capitalize()} ({{one}})."
        summary = summary or _SUMMARIES.get(action.name, fallback).format(one=one, many=many)
        return f"{summary}\n\n{general}".strip()

    @cached_property
    def parameters(self) -> list[Parameter]:
        view, inspector, action = self._view, self._inspector, self._action
        filters = getattr(view, "filter_backends", ()) if self._lists("filter_queryset") else ()
        filterset = any(getattr(view, f"filterset_{kind}", None) for kind in ("class", "fields"))
        if filters and filterset and self._model is None:
            raise ValueError(
                "its filters cannot be described without the model. Add "
                "'queryset = Model.objects.none()' to the viewset."
            )
        if self._model:
            # Or spectacular calls get_queryset(), and drops the filters if that needs a user.
            view.queryset = self._model._default_manager.none()
        if action.name != "list" and filters:
            inspector.get_filter_backends = lambda: filters
        inspector._is_list_view = lambda serializer=None: self._lists("paginate_queryset")
        inspector._get_format_parameters = list
        found = inspector._get_parameters()
        return [
            Parameter(
                each["name"],
                each["in"] == "path",
                inspector.json_schema({**each["schema"], **_note_of(each)}),
                each.get("required", False),
                each.get("explode") is False,
            )
            for each in found
            if each["in"] == "query" or (each["in"] == "path" and each["name"] in self._variables)
        ]

    @cached_property
    def body(self) -> JSON | None:
        """None if the action reads no body. An open object if it reads one of unknown shape."""
        declared = self._declared("get_request_serializer")
        if isinstance(declared, dict) and declared and all("/" in key for key in declared):
            declared = declared.get("application/json", next(iter(declared.values())))
        if isinstance(declared, OpenApiRequest):
            declared = declared.request
        if self._action.serializer or declared is _UNDECLARED:
            declared = self._input_serializer()
        if declared is None or self._action.method == "get":
            return None
        if declared is _UNDECLARED:
            return {"type": "object", "properties": {}, "additionalProperties": True}
        schema: JSON | None = self._inspector.describe(declared, "request")
        if schema and self._action.method == "patch":
            schema.pop("required", None)
            for field in schema.get("properties", {}).values():
                field.pop("default", None)  # What is left out stays as it is.
        return schema

    @cached_property
    def output(self) -> JSON | None:
        """A schema only where it is known to hold."""
        action, viewset = self._action, self._action.viewset
        if (
            type(self._view.request.accepted_renderer) is not renderers.JSONRenderer
            or viewset.finalize_response is not views.APIView.finalize_response
        ):
            return None
        serializer = self._declared("get_response_serializers")
        if isinstance(serializer, dict):
            successes = [each for code, each in serializer.items() if _is_success(code)]
            serializer = successes[0] if len(successes) == 1 else None
        if isinstance(serializer, OpenApiResponse):
            serializer = serializer.response
        if serializer is _UNDECLARED or (self._is_stock and action.serializer):
            # A custom action may return anything: its serializer_class is only for its input.
            known = self._is_stock and action.name != "destroy" and self._has_one_serializer()
            serializer = self._serializer() if known else None
        if serializer is None:
            return None
        schema: JSON | None = self._inspector.describe(serializer, "response")
        if schema and action.name == "list":
            schema = self._page_of(schema.get("items", schema))
        return schema if schema and schema.get("type") == "object" else None

    @property
    def _variables(self) -> list[str]:
        return [
            name for name in self._action.route.variables if name not in self._action.fixed_kwargs
        ]

    @cached_property
    def _model(self) -> Any:
        view = self._view
        if isinstance(getattr(view, "queryset", None), QuerySet):
            return view.queryset.model
        with suppress(Exception):
            return view.get_queryset().model
        with suppress(Exception):
            return view.filterset_class._meta.model or view.get_serializer_class().Meta.model
        with suppress(Exception):
            return view.get_serializer_class().Meta.model
        return None

    @cached_property
    def _source(self) -> str:
        return _source_of(self._handler)

    def _lists(self, step: str) -> bool:
        """Whether the action filters or pages, as its own code shows."""
        return self._action.name == "list" or (
            self._action.method == "get" and not self._is_stock and step in self._source
        )

    def _declared(self, getter: str) -> Any:
        """What @extend_schema says, if anything."""
        self._inspector._get_serializer = lambda: _UNDECLARED
        try:
            return getattr(self._inspector, getter)()
        finally:
            del self._inspector._get_serializer

    def _serializer(self) -> Any:
        view = self._view
        try:
            if hasattr(view, "get_serializer"):
                serializer = view.get_serializer()
            else:
                serializer = (self._action.serializer or view.serializer_class)()
            _ = getattr(serializer, "fields", None)
        except Exception as error:
            raise ValueError(
                f"its serializer cannot be had without a real request ({error!r}). Set "
                "serializer_class, check for self.swagger_fake_view in get_serializer_class(), or "
                f"pass actions={{{self._action.name!r}: {{'serializer': ...}}}}."
            ) from error
        return serializer

    def _input_serializer(self) -> Any:
        action = self._action
        if action.serializer or "serializer_class" in action.own_initkwargs:
            return self._serializer()
        if action.method == "get" or (self._is_stock and action.method == "delete"):
            return None
        # The viewset's serializer is not every action's, so see which one the code validates with.
        made = re.search(r"(\w+)\([^()]*\bdata=(?:self\.)?request\.data", self._source)
        named = self._handler.__globals__.get(made[1]) if made else None
        if isinstance(named, type) and issubclass(named, serializers.BaseSerializer):
            return named(context={"request": self._view.request, "view": self._view})
        has_own = hasattr(self._view, "get_serializer") or hasattr(self._view, "serializer_class")
        is_standard = action.name in STANDARD_ACTIONS and action.method != "delete"
        if has_own and (is_standard or (made and "serializer" in made[1])):
            return self._serializer()
        # It may read the body itself, or hand the request to something that does.
        code = self._source.partition("def ")[2].partition(":\n")[2]
        reads = not code or re.search(r"\brequest(\.(data|FILES|POST)\b|\s*[,)])", code)
        return _UNDECLARED if reads and action.name != "destroy" else None

    def _has_one_serializer(self) -> bool:
        """Whether every caller gets the serializer that was described."""
        viewset, stock = self._action.viewset, generics.GenericAPIView
        if viewset.get_serializer is not stock.get_serializer:
            return False
        chooser = viewset.get_serializer_class
        if self._action.serializer or chooser is stock.get_serializer_class:
            return True
        # Choosing by action alone is the common case, and the same for everyone.
        used = set(
            re.findall(
                r"\bself\.(\w+)|\b(super|self(?=\s*[,)]))", _source_of(chooser).partition(":\n")[2]
            )
        )
        return bool(used) and all(name == "action" or "serializer" in name for name, _ in used)

    def _page_of(self, row: JSON) -> JSON | None:
        paginator = self._view.paginator
        if (
            type(paginator).__dict__.get("paginate_queryset")
            and type(paginator).__module__ != pagination.__name__
        ):
            return None
        is_stock = getattr(type(paginator), "get_paginated_response", None) in _STOCK_PAGES
        # With no default size, a paginator stands aside and the result is a bare list.
        size = getattr(paginator, "page_size", None) or getattr(paginator, "default_limit", None)
        if not (is_stock and size) or "$defs" in row:
            return None
        link = {"type": ["object", "null"], "properties": {}, "additionalProperties": True}
        fields = {
            "next": {**link, "description": "The arguments that fetch the next page."},
            "previous": {**link, "description": "The arguments that fetch the previous page."},
            "results": {"type": "array", "items": row},
        }
        if not isinstance(paginator, pagination.CursorPagination):
            fields = {"count": {"type": "integer"}, **fields}
        return {"type": "object", "properties": fields}


def _source_of(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def _note_of(parameter: JSON) -> JSON:
    return {"description": str(parameter["description"])} if parameter.get("description") else {}


def _is_success(code: Any) -> bool:
    return str(code[0] if isinstance(code, tuple) else code).startswith("2")
