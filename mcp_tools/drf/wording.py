"""What a tool says that it does. Search needs this of every tool, so no schema is built for it."""

import inspect
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.plumbing import get_doc

from mcp_tools.drf.actions import Action
from mcp_tools.drf.fake_views import fake_views, model_of
from mcp_tools.drf.sources import api_view_function

_SUMMARIES = {
    "list": "List {many}.",
    "retrieve": "Get one {one}.",
    "create": "Create one {one}.",
    "update": "Replace one {one}. Send every required field.",
    "partial_update": "Change one {one}. Send only the fields to change.",
    "destroy": "Delete one {one}.",
}


def description_of(action: Action) -> str:
    handler = getattr(action.viewset, action.name)
    summary, declared = _declared(action)
    if declared and declared not in (get_doc(handler), get_doc(action.viewset)):
        return str(declared)
    own, general = _docs_of(action.viewset, action.name)
    if own:
        return "\n\n".join(filter(None, (summary, own)))
    if not summary and action.name == action.method:  # Only its docstring says what it is about.
        return f"{action.method.capitalize()} {_in_words(action.basename)}. {general}".strip()
    return f"{summary or _summary(action)}\n\n{general}".strip()


def _declared(action: Action) -> tuple[str | None, str | None]:
    """The summary and the description from @extend_schema, or from the view's own AutoSchema."""
    handler = getattr(action.viewset, action.name if action.is_of_viewset else action.method)
    schema = inspect.getattr_static(action.viewset, "schema", None)
    if "schema" not in getattr(handler, "kwargs", {}) and not hasattr(schema, "get_summary"):
        return None, None
    from mcp_tools.drf.openapi import inspecting

    with inspecting(next(fake_views(action)), action.method) as inspector:
        return inspector.get_summary(), inspector.get_description()


def _summary(action: Action) -> str:
    queryset = action.setting("queryset")
    model = queryset.model if isinstance(queryset, QuerySet) else model_of(next(fake_views(action)))
    one = model._meta.verbose_name if model else _in_words(action.basename)
    many = model._meta.verbose_name_plural if model else f"{one} records"
    fallback = f"{_in_words(action.name).capitalize()} ({{one}})."
    return _SUMMARIES.get(action.name, fallback).format(one=one, many=many)


def _docs_of(viewset: Any, name: str) -> tuple[str, str]:
    """The action's docstring and the viewset's, unless they come from a class for general use.

    That of a mixin or a base class tells a programmer about the class, and not about these rows.
    """
    shared = [
        base
        for base in viewset.__mro__[1:]
        if all(getattr(base, each, None) is None for each in ("queryset", "serializer_class"))
    ]
    handler = getattr(viewset, name)
    own = "" if api_view_function(handler) else get_doc(handler)
    general = get_doc(viewset)
    if name in _SUMMARIES and any(own == get_doc(vars(base).get(name)) for base in shared):
        own = ""
    if not viewset.__doc__ and any(general == get_doc(base) for base in shared):
        general = ""
    return own, general


def _in_words(name: str) -> str:
    return name.replace("_", " ")
