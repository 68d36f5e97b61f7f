"""What an action takes and gives, as far as that can be known without running it."""

import inspect
from functools import cached_property
from typing import Any

from drf_spectacular.utils import OpenApiRequest, OpenApiResponse
from rest_framework import generics, mixins, pagination, renderers, views
from rest_framework.parsers import FileUploadParser, JSONParser, MultiPartParser

from mcp_tools.drf.actions import WRITES, Action
from mcp_tools.drf.fake_views import model_of
from mcp_tools.drf.openapi import UNDECLARED
from mcp_tools.drf.parameters import Parameters, listed
from mcp_tools.drf.sources import VIEWS_OWN, usage_of
from mcp_tools.protocol import JSON
from mcp_tools.schemas.arguments import FILE_SCHEMA

_FORM_TYPES = ("string", "number", "boolean", "array")


class Description:
    """Raises ValueError, with the fix, for an action that cannot be described."""

    def __init__(self, action: Action, view: Any, inspector: Any) -> None:
        self.action, self.view, self.inspector = action, view, inspector
        self.is_stock = inspect.unwrap(getattr(view, action.name)).__module__ == mixins.__name__
        helpers = [*getattr(view, "filter_backends", ()), *view.permission_classes]
        self._usage = usage_of(action.viewset, action.name, helpers)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.action, self.inspector, model_of(self.view), self._usage)

    @property
    def has_open_query(self) -> bool:
        """Whether the action may read query parameters other than those described."""
        return self.action.method == "get" and "query" in self._usage.opaque

    @property
    def needs_form(self) -> bool:
        """DRF leaves request.POST empty for JSON."""
        return self._usage.attributes & {"POST", "data", "body"} == {"POST"}

    @cached_property
    def body(self) -> JSON | None:
        """None if the action reads no body. An open object if it may read more than is known."""
        if self.action.method == "get":
            return None
        declared = self.inspector.declared_by("get_request_serializer")
        if isinstance(declared, dict) and declared and all("/" in key for key in declared):
            declared = declared.get("application/json", next(iter(declared.values())))
        if isinstance(declared, OpenApiRequest):
            declared = declared.request
        if self.action.serializer or declared is UNDECLARED:
            schema = self._body_in_code()
        else:
            schema = None if declared is None else self.inspector.describe(declared, "request")
        if schema and self.action.method == "patch":
            schema.pop("required", None)
            for field in schema.get("properties", {}).values():
                field.pop("default", None)  # What is left out stays as it is.
        return schema

    def serializer(self, **options: Any) -> Any:
        view = self.view
        try:
            if hasattr(view, "get_serializer"):
                serializer = view.get_serializer(**options)
            else:
                serializer = (self.action.serializer or view.serializer_class)(**options)
            _ = getattr(serializer, "fields", None)
        except Exception as error:
            raise ValueError(
                f"its serializer cannot be built without a real request ({error!r}). Set "
                "serializer_class, check the view's swagger_fake_view before using the request, or "
                f"pass actions={{{self.action.name!r}: {{'serializer': ...}}}}."
            ) from error
        return serializer

    def _body_in_code(self) -> JSON | None:
        """The viewset's serializer is not every action's, so this goes by what the code uses."""
        action, usage = self.action, self._usage
        validators, is_open = usage.validators, "body" in usage.opaque
        has_own = hasattr(self.view, "get_serializer") or hasattr(self.view, "serializer_class")
        if action.serializer or "serializer_class" in action.own_initkwargs:
            validators, is_open = {(VIEWS_OWN, (VIEWS_OWN, True) in validators)}, False
        elif has_own and is_open and not validators and action.name in WRITES:
            validators = {(VIEWS_OWN, False)}
        lists = [kind for kind, many in validators if many and kind is not VIEWS_OWN]
        if len(lists) == 1 and validators - {(VIEWS_OWN, False)} == {(lists[0], True)}:
            return self._rows(lists[0], has_own_fields=len(validators) > 1, is_open=is_open)
        schema: JSON = {"type": "object", "properties": {}}
        if len(validators) == 1:
            schema = self._validated_by(*next(iter(validators))) or schema
        if schema.get("type") != "object":
            return schema
        for part, kind in (("files", FILE_SCHEMA), ("body", self._untyped())):
            for name, many in usage.keys[part].items():
                schema["properties"].setdefault(name, listed(kind, many))
        if is_open or len(validators) > 1:
            schema["additionalProperties"] = True
            schema.pop("required", None)  # The code may well fill those in itself.
        return schema if schema["properties"] or "additionalProperties" in schema else None

    def _untyped(self) -> JSON:
        """For a key that is read by hand. A view that takes only forms or files may want a file."""
        parsers = self.view.get_parsers()
        if any(isinstance(each, JSONParser) for each in parsers):
            return {}
        if not any(isinstance(each, MultiPartParser | FileUploadParser) for each in parsers):
            return {}
        return {"anyOf": [FILE_SCHEMA, *({"type": name} for name in _FORM_TYPES)]}

    def _rows(self, kind: Any, has_own_fields: bool, is_open: bool) -> JSON | None:
        """The body of a bulk change, which may validate the ids, and then each row."""
        schema = self._validated_by(kind, many=True)
        row = (schema or {}).get("items", {})
        own = self._validated_by(VIEWS_OWN, many=False) if has_own_fields else None
        if own and "$defs" not in own and "properties" in row:
            for name, field in own.get("properties", {}).items():
                row["properties"].setdefault(name, {k: field[k] for k in field if k != "default"})
        if is_open or has_own_fields:
            row["additionalProperties"] = True
        return schema

    def _validated_by(self, kind: Any, many: bool) -> JSON | None:
        options = {"many": True} if many else {}
        context = {"request": self.view.request, "view": self.view}
        made = self.serializer(**options) if kind is VIEWS_OWN else kind(context=context, **options)
        schema: JSON | None = self.inspector.describe(made, "request")
        return schema


def output_schema(described: Description) -> JSON | None:
    action, view = described.action, described.view
    is_plain_json = type(view.request.accepted_renderer) is renderers.JSONRenderer
    if not is_plain_json or _overrides(action.viewset, views.APIView, "finalize_response"):
        return None
    serializer = described.inspector.declared_by("get_response_serializers")
    if isinstance(serializer, dict):
        successes = [each for code, each in serializer.items() if _is_success(code)]
        serializer = successes[0] if len(successes) == 1 else None
    if isinstance(serializer, OpenApiResponse):
        serializer = serializer.response
    if serializer is UNDECLARED or (described.is_stock and action.serializer):
        # A custom action may return anything: its serializer_class is only for its input.
        known = described.is_stock and action.name != "destroy" and _has_one_serializer(described)
        serializer = described.serializer() if known else None
    if serializer is None:
        return None
    schema: JSON | None = described.inspector.describe(serializer, "response")
    if schema and action.name == "list":
        has_own_list = hasattr(getattr(serializer, "Meta", None), "list_serializer_class")
        is_paged = described.is_stock and not has_own_list and _pages_as_stock(described)
        schema = _page_of(schema.get("items", schema), view.paginator) if is_paged else None
    return schema if schema and schema.get("type") == "object" else None


def _has_one_serializer(described: Description) -> bool:
    """Whether every caller gets the serializer that was described."""
    viewset = described.action.viewset
    if _overrides(viewset, generics.GenericAPIView, "get_serializer"):
        return False
    # Choosing by action alone is the common case, and the same for everyone.
    used = usage_of(viewset, "get_serializer_class", []).calls - {"action", "__class__"}
    return bool(described.action.serializer) or all("serializer" in name for name in used)


def _pages_as_stock(described: Description) -> bool:
    paginator, hooks = described.view.paginator, ("paginate_queryset", "get_paginated_response")
    if paginator is None or _overrides(described.action.viewset, generics.GenericAPIView, *hooks):
        return False
    methods = inspect.getmembers(type(paginator), inspect.isfunction)
    # With no default size, a paginator stands aside and the result is a bare list.
    size = getattr(paginator, "page_size", None) or getattr(paginator, "default_limit", None)
    return bool(size) and all(method.__module__ == pagination.__name__ for _, method in methods)


def _page_of(row: JSON, paginator: Any) -> JSON | None:
    link = {"type": ["object", "null"], "properties": {}, "additionalProperties": True}
    fields = {
        "next": {**link, "description": "The arguments that fetch the next page."},
        "previous": {**link, "description": "The arguments that fetch the previous page."},
        "results": {"type": "array", "items": row},
    }
    if not isinstance(paginator, pagination.CursorPagination):
        fields = {"count": {"type": "integer"}, **fields}
    return None if "$defs" in row else {"type": "object", "properties": fields}


def _overrides(viewset: type, stock: type, *names: str) -> bool:
    return any(getattr(viewset, name) is not getattr(stock, name) for name in names)


def _is_success(code: Any) -> bool:
    return str(code[0] if isinstance(code, tuple) else code).startswith("2")
