"""An action's output schema, in the cases where it is known to hold."""

import inspect
from typing import Any

from drf_spectacular.utils import OpenApiResponse
from rest_framework import generics, pagination, renderers, views

from mcp_tools.drf.descriptions import Description
from mcp_tools.drf.openapi import UNDECLARED
from mcp_tools.drf.sources import usage_of
from mcp_tools.protocol import JSON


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
