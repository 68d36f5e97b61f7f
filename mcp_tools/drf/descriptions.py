"""What an action is for and what it takes, as far as that can be known without running it."""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.plumbing import get_doc
from drf_spectacular.utils import OpenApiRequest
from rest_framework import mixins

from mcp_tools.drf.actions import Action
from mcp_tools.drf.files import FILE_SCHEMA
from mcp_tools.drf.sources import VIEWS_OWN, usage_of
from mcp_tools.protocol import JSON

UNDECLARED: Any = object()

_WRITES = ("create", "update", "partial_update")
_SUMMARIES = {
    "list": "List {many}.",
    "retrieve": "Get one {one}.",
    "create": "Create one {one}.",
    "update": "Replace one {one}. Send every required field.",
    "partial_update": "Change one {one}. Send only the fields to change.",
    "destroy": "Delete one {one}.",
}


@dataclass(frozen=True)
class Parameter:
    name: str
    in_url: bool
    schema: JSON
    required: bool = False
    is_comma_separated: bool = False


class Description:
    """Raises ValueError, with the fix, for an action that cannot be described."""

    def __init__(self, action: Action, view: Any, inspector: Any) -> None:
        self.action, self.view, self.inspector = action, view, inspector
        self.is_stock = inspect.unwrap(getattr(view, action.name)).__module__ == mixins.__name__
        helpers = [*getattr(view, "filter_backends", ()), *view.permission_classes]
        self._usage = usage_of(action.viewset, action.name, helpers)

    @cached_property
    def text(self) -> str:
        action = self.action
        own, general = get_doc(getattr(self.view, action.name)), get_doc(action.viewset)
        declared = self.inspector.get_description()
        if declared and declared not in (own, general):
            return str(declared)
        summary = self.inspector.get_summary()
        if own:
            return "\n\n".join(filter(None, (summary, own)))
        one = self._model._meta.verbose_name if self._model else action.basename.replace("_", " ")
        many = self._model._meta.verbose_name_plural if self._model else f"{one} records"
        fallback = f"{action.name.replace('_', ' ').capitalize()} ({{one}})."
        summary = summary or _SUMMARIES.get(action.name, fallback).format(one=one, many=many)
        return f"{summary}\n\n{general}".strip()

    @cached_property
    def parameters(self) -> list[Parameter]:
        view, inspector, calls = self.view, self.inspector, self._usage.calls
        lists = "filter_queryset" in calls and "get_object" not in calls
        filters = getattr(view, "filter_backends", ()) if lists else ()
        filterset = any(getattr(view, f"filterset_{kind}", None) for kind in ("class", "fields"))
        if filters and filterset and self._model is None:
            raise ValueError(
                "its filters cannot be described without the model. Add "
                "'queryset = Model.objects.none()' to the viewset."
            )
        if self._model:
            # Or spectacular calls get_queryset(), and drops the filters if that needs a user.
            view.queryset = self._model._default_manager.none()
        if filters and self.action.name != "list":
            inspector.get_filter_backends = lambda: filters
        pages = bool({"paginate_queryset", "paginator"} & calls)
        inspector._is_list_view = lambda serializer=None: self.action.name == "list"
        if not pages or self.action.name != "list":
            paginator = inspector._get_paginator() if pages else None
            paging = paginator.get_schema_operation_parameters(view) if paginator else []
            inspector._get_pagination_parameters = lambda: paging
        inspector._get_format_parameters = list
        declared = {
            (each["in"], each["name"]): Parameter(
                each["name"],
                each["in"] == "path",
                inspector.json_schema({**each["schema"], "description": each.get("description")}),
                each.get("required", False),
                each.get("explode") is False,
            )
            for each in inspector._get_parameters()
            if each["in"] == "query" or each["name"] in self.action.variables
        }
        by_hand = [
            Parameter(name, False, _listed({"type": "string"}, many))
            for name, many in self._usage.keys["query"].items()
            if ("query", name) not in declared
        ]
        return [*declared.values(), *by_hand]

    @property
    def has_open_query(self) -> bool:
        """Whether the action may read query parameters other than those described."""
        return self.action.method == "get" and "query" in self._usage.opaque

    @cached_property
    def body(self) -> JSON | None:
        """None if the action reads no body. An open object if it may read more than is known."""
        if self.action.method == "get":
            return None
        declared = self.declared("get_request_serializer")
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

    def declared(self, getter: str) -> Any:
        """What @extend_schema says, if anything."""
        self.inspector._get_serializer = lambda: UNDECLARED
        try:
            return getattr(self.inspector, getter)()
        finally:
            del self.inspector._get_serializer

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
        elif has_own and is_open and not validators and action.name in _WRITES:
            validators = {(VIEWS_OWN, False)}
        schema: JSON = {"type": "object", "properties": {}}
        if len(validators) == 1:
            ((kind, many),) = validators
            options = {"many": True} if many else {}
            context = {"request": self.view.request, "view": self.view}
            made = (
                self.serializer(**options)
                if kind is VIEWS_OWN
                else kind(context=context, **options)
            )
            schema = self.inspector.describe(made, "request") or schema
        if schema.get("type") != "object":
            return schema
        for part, kind in (("body", {}), ("files", FILE_SCHEMA)):
            for name, many in usage.keys[part].items():
                schema["properties"].setdefault(name, _listed(kind, many))
        if is_open or len(validators) > 1:
            schema["additionalProperties"] = True
            schema.pop("required", None)  # The code may well fill those in itself.
        return schema if schema["properties"] or "additionalProperties" in schema else None

    @cached_property
    def _model(self) -> Any:
        view = self.view
        if isinstance(getattr(view, "queryset", None), QuerySet):
            return view.queryset.model
        with suppress(Exception):
            return view.get_queryset().model
        with suppress(Exception):
            return view.filterset_class._meta.model or view.get_serializer_class().Meta.model
        with suppress(Exception):
            return view.get_serializer_class().Meta.model
        return None


def _listed(schema: JSON, many: bool) -> JSON:
    return {"type": "array", "items": schema} if many else dict(schema)
